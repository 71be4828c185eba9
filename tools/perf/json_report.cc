#include "tools/perf/json_report.h"

#include <bit>
#include <cmath>
#include <initializer_list>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace rccl::perf {
namespace {

constexpr char kNull[] = "null";

// The length of the well-formed multi-byte character that begins `text`, or 0.
size_t Utf8Length(std::string_view text) {
  constexpr uint32_t kLeastCode[] = {0, 0, 0x80, 0x800, 0x10000};
  const size_t length = std::countl_one(static_cast<uint8_t>(text[0]));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = text[0] & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLeastCode[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

std::string Number(std::optional<double> value) {
  return value && std::isfinite(*value) ? absl::StrCat(*value) : kNull;
}

std::string Integer(int64_t value) { return absl::StrCat(value); }

std::string Boolean(bool value) { return value ? "true" : "false"; }

using Member = std::pair<std::string_view, std::string>;

std::string Members(std::span<const Member> members, std::string_view separator) {
  return absl::StrJoin(members, separator, [](std::string* text, const Member& member) {
    absl::StrAppend(text, JsonString(member.first), ": ", member.second);
  });
}

std::string Object(std::initializer_list<Member> members) {
  return "{" + Members(members, ", ") + "}";
}

template <typename Range, typename Format>
std::string Array(const Range& items, Format format, std::string_view before_item = "") {
  std::string text = "[";
  for (const auto& item : items) {
    const bool first = text.size() == 1;
    absl::StrAppend(&text,
                    first                 ? ""
                    : before_item.empty() ? ", "
                                          : ",",
                    before_item, format(item));
  }
  return text + "]";
}

std::string CellObject(const Cell& cell, int ranks) {
  const auto result = [&](const Outcome& outcome) -> std::string {
    if (!outcome.ran()) return kNull;
    return Object({{"time_us", Number(outcome.TimeUs())},
                   {"algbw_gb_s", Number(cell.AlgorithmBandwidth(outcome))},
                   {"busbw_gb_s", Number(cell.BusBandwidth(outcome, ranks))},
                   {"wrong", outcome.wrong ? absl::StrCat(*outcome.wrong) : kNull},
                   {"turns_us", Array(outcome.turns_us, Number)}});
  };
  return Object({{"collective", JsonString(Label(cell.call.collective))},
                 {"mode", JsonString(Label(cell.mode))},
                 {"size_bytes", absl::StrCat(cell.size_bytes)},
                 {"count", absl::StrCat(cell.call.count)},
                 {"type", JsonString(Label(cell.call.type))},
                 {"op", JsonString(Label(cell.call.op))},
                 {"root", Integer(cell.call.root)},
                 {"in_place", Boolean(cell.call.in_place)},
                 {"iterations", Integer(cell.iterations)},
                 {"ratio", Number(cell.Ratio())},
                 {"results", Array(cell.outcomes, result)}});
}

std::string RankObject(const RankInfo& rank) {
  return Object({{"host", JsonString(rank.host)},
                 {"process", Integer(rank.process)},
                 {"cpu_model", JsonString(rank.cpu_model)},
                 {"cpus", JsonString(rank.cpus)},
                 {"gpu", rank.device < 0 ? kNull
                                         : Object({{"ordinal", Integer(rank.device)},
                                                   {"name", JsonString(rank.device_name)},
                                                   {"pci_bus_id", JsonString(rank.pci_bus_id)}})}});
}

std::string ContenderObject(const ContenderInfo& contender) {
  return Object({{"path", JsonString(contender.path)},
                 {"version", JsonString(contender.version)},
                 {"settings", JsonString(contender.settings)}});
}

std::string MeanObject(const MeanRatio& mean) {
  return Object({{"collective", JsonString(mean.collective)},
                 {"mode", JsonString(mean.mode)},
                 {"geometric_mean", Number(mean.ratio)},
                 {"cells", Integer(mean.cells)}});
}

}  // namespace

std::string JsonString(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    const size_t length = first < 0x80 ? 1 : Utf8Length(text);
    if (length == 0) {
      json += "\\ufffd";
    } else if (first < 0x20) {
      absl::StrAppendFormat(&json, "\\u%04x", first);
    } else {
      absl::StrAppend(&json, first == '"' || first == '\\' ? "\\" : "", text.substr(0, length));
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return json + "\"";
}

std::string JsonReport(const Options& options, const Setup& setup, std::span<const Cell> cells) {
  constexpr std::string_view kNewLine = "\n    ";
  const int ranks = setup.rank_count();
  const Summary summary = Summarize(cells, ranks);
  std::vector<Member> environment;
  environment.reserve(setup.environment.size());
  for (const auto& [name, value] : setup.environment) {
    environment.emplace_back(name, JsonString(value));
  }
  const Member members[] = {
      {"command", Array(options.command, JsonString)},
      {"environment", "{" + Members(environment, ", ") + "}"},
      {"backend", JsonString(Name(setup.backend))},
      {"launcher", JsonString(setup.launcher)},
      {"ranks_share_gpu", Boolean(setup.shares_gpu)},
      {"ranks", Array(setup.ranks, RankObject, kNewLine)},
      {"contenders", Array(setup.contenders, ContenderObject, kNewLine)},
      {"buffers", JsonString(Label(options.buffer_kind))},
      {"allocators", Array(setup.allocators, [](size_t index) { return absl::StrCat(index); })},
      {"cta_policy", options.cta_policy ? JsonString(Label(*options.cta_policy)) : kNull},
      {"method", Object({{"turns", Integer(options.turns)},
                         {"warmup_iterations", Integer(options.warmup_iterations)},
                         {"calls_per_group", Integer(options.calls_per_group)},
                         {"graph_replays", Integer(options.graph_replays)},
                         {"checks", Integer(options.checks)},
                         {"blocking", Boolean(options.blocking)},
                         {"average", Integer(static_cast<int>(options.average))}})},
      {"cells", Array(
                    cells, [&](const Cell& cell) { return CellObject(cell, ranks); }, kNewLine)},
      {"wrong", summary.checked ? absl::StrCat(summary.wrong) : kNull},
      {"mean_busbw_gb_s", Number(summary.mean_bus_bandwidth)},
      {"means", Array(summary.means, MeanObject, kNewLine)},
      {"worst_cell", summary.worst != nullptr ? Integer(summary.worst - cells.data()) : kNull}};
  return "{\n  " + Members(members, ",\n  ") + "\n}\n";
}

}  // namespace rccl::perf
