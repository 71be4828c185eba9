#include "tools/perf/json_report.h"

#include "absl/strings/str_cat.h"
#include "tools/json/json.h"

namespace rccl::perf {
namespace {

using json::Array;
using json::Boolean;
using json::Integer;
using json::kNull;
using json::Member;
using json::Members;
using json::Number;
using json::Object;
using json::String;

std::string CellObject(const Cell& cell, int ranks) {
  const auto result = [&](const Outcome& outcome) -> std::string {
    if (!outcome.ran()) return kNull;
    return Object({{"time_us", Number(outcome.TimeUs())},
                   {"algbw_gb_s", Number(cell.AlgorithmBandwidth(outcome))},
                   {"busbw_gb_s", Number(cell.BusBandwidth(outcome, ranks))},
                   {"wrong", outcome.wrong ? absl::StrCat(*outcome.wrong) : kNull},
                   {"turns_us", Array(outcome.turns_us, Number)}});
  };
  return Object({{"collective", String(Label(cell.call.collective))},
                 {"mode", String(Label(cell.mode))},
                 {"size_bytes", absl::StrCat(cell.size_bytes)},
                 {"count", absl::StrCat(cell.call.count)},
                 {"type", String(Label(cell.call.type))},
                 {"op", String(Label(cell.call.op))},
                 {"root", Integer(cell.call.root)},
                 {"in_place", Boolean(cell.call.in_place)},
                 {"iterations", Integer(cell.iterations)},
                 {"ratio", Number(cell.Ratio())},
                 {"results", Array(cell.outcomes, result)}});
}

std::string RankObject(const RankInfo& rank) {
  return Object({{"host", String(rank.host)},
                 {"process", Integer(rank.process)},
                 {"cpu_model", String(rank.cpu_model)},
                 {"cpus", String(rank.cpus)},
                 {"gpu", rank.device < 0 ? kNull
                                         : Object({{"ordinal", Integer(rank.device)},
                                                   {"name", String(rank.device_name)},
                                                   {"pci_bus_id", String(rank.pci_bus_id)}})}});
}

std::string ContenderObject(const ContenderInfo& contender) {
  return Object({{"path", String(contender.path)},
                 {"version", String(contender.version)},
                 {"settings", String(contender.settings)}});
}

std::string MeanObject(const MeanRatio& mean) {
  return Object({{"collective", String(mean.collective)},
                 {"mode", String(mean.mode)},
                 {"geometric_mean", Number(mean.ratio)},
                 {"cells", Integer(mean.cells)}});
}

}  // namespace

std::string JsonReport(const Options& options, const Setup& setup, std::span<const Cell> cells) {
  constexpr std::string_view kNewLine = "\n    ";
  const int ranks = setup.rank_count();
  const Summary summary = Summarize(cells, ranks);
  std::vector<Member> environment;
  environment.reserve(setup.environment.size());
  for (const auto& [name, value] : setup.environment) {
    environment.emplace_back(name, String(value));
  }
  const Member members[] = {
      {"command", Array(options.command, String)},
      {"environment", "{" + Members(environment, ", ") + "}"},
      {"backend", String(Name(setup.backend))},
      {"launcher", String(setup.launcher)},
      {"ranks_share_gpu", Boolean(setup.shares_gpu)},
      {"ranks", Array(setup.ranks, RankObject, kNewLine)},
      {"contenders", Array(setup.contenders, ContenderObject, kNewLine)},
      {"buffers", String(Label(options.buffer_kind))},
      {"allocators", Array(setup.allocators, [](size_t index) { return absl::StrCat(index); })},
      {"cta_policy", options.cta_policy ? String(Label(*options.cta_policy)) : kNull},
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
