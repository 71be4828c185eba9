#include "tools/perf/text_report.h"

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace rccl::perf {
namespace {

constexpr std::string_view kAbsent = "N/A";

std::string Column(std::string_view text) { return absl::StrFormat(" %9s", text); }

std::string Figure(double value) { return Column(absl::StrFormat("%.2f", value)); }

std::string ContenderName(size_t index) {
  return index == 0 ? "library" : absl::StrCat("peer", index);
}

// Keeps outside text on its line.
std::string Shown(std::string_view text) { return absl::Utf8SafeCEscape(text); }

}  // namespace

std::string Preamble(const Options& options, const Setup& setup) {
  constexpr const char* kAverages[] = {"rank 0", "mean of the ranks", "fastest rank",
                                       "slowest rank"};
  std::string text =
      absl::StrFormat("# rccl-perf: %d %s rank%s (%s)%s; median of %d turns, %s\n",
                      setup.rank_count(), Name(setup.backend), setup.rank_count() == 1 ? "" : "s",
                      setup.launcher, setup.shares_gpu ? " sharing a GPU" : "", options.turns,
                      kAverages[static_cast<int>(options.average)]);
  for (size_t i = 0; i < setup.contenders.size(); ++i) {
    const ContenderInfo& info = setup.contenders[i];
    absl::StrAppendFormat(&text, "# %-7s %s (%s)%s%s\n", ContenderName(i), Shown(info.path),
                          Shown(info.version), info.settings.empty() ? "" : " ", info.settings);
  }
  absl::StrAppend(&text, "# Buffers: ", Label(options.buffer_kind));
  for (size_t i = 0; i < setup.allocators.size(); ++i) {
    absl::StrAppend(&text, i == 0 ? "; ncclMemAlloc of " : ", of ",
                    ContenderName(setup.allocators[i]), " for ", ContenderName(i));
  }
  absl::StrAppend(
      &text, "\n# CTA policy: ", options.cta_policy ? Label(*options.cta_policy) : "not set", "\n");
  for (const auto& [name, value] : setup.environment) {
    absl::StrAppend(&text, "# ", Shown(name), "=", Shown(value), "\n");
  }
  text += "#\n# Using devices\n";
  for (int rank = 0; rank < setup.rank_count(); ++rank) {
    const RankInfo& info = setup.ranks[rank];
    absl::StrAppendFormat(&text, "#  Rank %2d Pid %6d on %s ", rank, info.process,
                          Shown(info.host));
    text += setup.backend == Backend::kCpu
                ? absl::StrFormat("CPUs %s %s\n", info.cpus, Shown(info.cpu_model))
                : absl::StrFormat("device %2d [%s] %s\n", info.device, Shown(info.pci_bus_id),
                                  Shown(info.device_name));
  }
  return text;
}

std::string TableHeading(std::span<const Cell> row) {
  std::string groups = absl::StrFormat(
      "# %-48s", absl::StrCat(Label(row.front().call.collective), ", ", Label(row.front().mode)));
  std::string names =
      absl::StrFormat("#%11s %13s %9s %7s %6s", "size", "count", "type", "redop", "root");
  std::string units = absl::StrFormat("#%11s %13s %24s", "(B)", "(elements)", "");
  const auto add = [&](std::string_view name, std::string_view unit) {
    names += Column(name);
    units += Column(unit);
  };
  const auto end_group = [&](const Cell& cell) {
    const std::string_view label = cell.call.in_place ? "in-place" : "out-of-place";
    const size_t spare = names.size() - groups.size() - label.size();
    groups += std::string(spare / 2 + 2, ' ') + std::string(label);
    groups.resize(names.size(), ' ');
  };
  for (const Cell& cell : row) {
    add("time", "(us)");
    add("algbw", "(GB/s)");
    add("busbw", "(GB/s)");
    add("#wrong", "");
    end_group(cell);
  }
  for (const Cell& cell : row) {
    if (cell.outcomes.size() == 1) continue;
    for (size_t i = 1; i < cell.outcomes.size(); ++i) add(ContenderName(i), "(us)");
    add("ratio", "");
    end_group(cell);
  }
  return absl::StrCat("#\n", absl::StripTrailingAsciiWhitespace(groups), "\n", names, "\n",
                      absl::StripTrailingAsciiWhitespace(units), "\n");
}

std::string TableRow(std::span<const Cell> row, int ranks) {
  const Call& call = row.front().call;
  std::string text = absl::StrFormat("%12d %13d %9s %7s %6d", row.front().size_bytes, call.count,
                                     Label(call.type), Label(call.op), call.root);
  for (const Cell& cell : row) {
    const Outcome& own = cell.outcomes.front();
    text += own.ran() ? Figure(own.TimeUs()) + Figure(cell.AlgorithmBandwidth(own)) +
                            Figure(cell.BusBandwidth(own, ranks))
                      : Column(kAbsent) + Column(kAbsent) + Column(kAbsent);
    text += own.wrong ? Column(absl::StrCat(*own.wrong)) : Column(kAbsent);
  }
  for (const Cell& cell : row) {
    if (cell.outcomes.size() == 1) continue;
    for (const Outcome& peer : std::span(cell.outcomes).subspan(1)) {
      text += peer.is_wrong() ? Column("WRONG")
              : peer.ran()    ? Figure(peer.TimeUs())
                              : Column(kAbsent);
    }
    const std::optional<double> ratio = cell.Ratio();
    text += ratio ? Figure(*ratio) : Column(kAbsent);
  }
  return text + "\n";
}

std::string Footer(const Setup& setup, const Summary& summary) {
  std::string text = absl::StrFormat(
      "# Out of bounds values : %s\n# Avg bus bandwidth    : %g\n#\n",
      !summary.checked ? "not checked"
                       : absl::StrCat(summary.wrong, summary.wrong == 0 ? " OK" : " FAILED"),
      summary.mean_bus_bandwidth);
  if (summary.worst == nullptr) return text;
  absl::StrAppend(&text, "# Geometric means of the fastest peer's time over the library's",
                  setup.shares_gpu ? ", with ranks sharing a GPU" : "", "\n");
  for (const MeanRatio& mean : summary.means) {
    absl::StrAppendFormat(&text, "#   %-14s %-5s %7.3f  (%d cells)\n", mean.collective, mean.mode,
                          mean.ratio, mean.cells);
  }
  absl::StrAppendFormat(&text, "# Worst cell: %.3f  (%s)\n", summary.worst_ratio,
                        summary.worst->Describe());
  return text;
}

}  // namespace rccl::perf
