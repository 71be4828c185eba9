#include "tools/perf/results.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"

namespace rccl::perf {
namespace {

constexpr std::string_view kAll = "all";

void AddMean(std::span<const Cell> cells, std::string_view collective, std::string_view mode,
             std::vector<MeanRatio>& means) {
  double log_sum = 0;
  int count = 0;
  for (const Cell& cell : cells) {
    if (collective != kAll && collective != Label(cell.call.collective)) continue;
    if (mode != kAll && mode != Label(cell.mode)) continue;
    if (const std::optional<double> ratio = cell.Ratio()) {
      log_sum += std::log(*ratio);
      ++count;
    }
  }
  if (count == 0) return;
  means.push_back({std::string(collective), std::string(mode), std::exp(log_sum / count), count});
}

}  // namespace

double Outcome::TimeUs() const {
  std::vector<double> sorted = turns_us;
  std::ranges::sort(sorted);
  return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
}

double Cell::AlgorithmBandwidth(const Outcome& outcome) const {
  return static_cast<double>(size_bytes) / outcome.TimeUs() / 1e3;
}

double Cell::BusBandwidth(const Outcome& outcome, int ranks) const {
  return AlgorithmBandwidth(outcome) * BusFactor(call.collective, ranks);
}

std::optional<double> Cell::Ratio() const {
  const Outcome& own = outcomes.front();
  if (!own.ran() || own.is_wrong()) return std::nullopt;
  std::optional<double> lowest;
  for (const Outcome& peer : std::span(outcomes).subspan(1)) {
    if (!peer.ran() || peer.is_wrong()) continue;
    const double ratio = peer.TimeUs() / own.TimeUs();
    lowest = std::min(ratio, lowest.value_or(ratio));
  }
  return lowest;
}

std::string Cell::Describe() const {
  std::string text =
      absl::StrCat(Label(call.collective), ", ", size_bytes, " B of ", Label(call.type));
  if (call.op != Op::kNone) absl::StrAppend(&text, ", ", Label(call.op));
  if (call.root >= 0) absl::StrAppend(&text, ", root ", call.root);
  return absl::StrCat(text, call.in_place ? ", in place, " : ", out of place, ", Label(mode));
}

Summary Summarize(std::span<const Cell> cells, int ranks) {
  Summary summary;
  int timed = 0;
  for (const Cell& cell : cells) {
    for (const Outcome& outcome : cell.outcomes) summary.wrong += outcome.wrong.value_or(0);
    summary.checked |= cell.outcomes.front().wrong.has_value();
    if (cell.outcomes.front().ran()) {
      summary.mean_bus_bandwidth += cell.BusBandwidth(cell.outcomes.front(), ranks);
      ++timed;
    }
    const std::optional<double> ratio = cell.Ratio();
    if (ratio && (summary.worst == nullptr || *ratio < summary.worst_ratio)) {
      summary.worst = &cell;
      summary.worst_ratio = *ratio;
    }
  }
  summary.mean_bus_bandwidth /= std::max(timed, 1);
  for (const std::string_view mode : kModeNames) {
    for (const std::string_view name : kCollectiveNames) AddMean(cells, name, mode, summary.means);
    AddMean(cells, kAll, mode, summary.means);
  }
  AddMean(cells, kAll, kAll, summary.means);
  return summary;
}

}  // namespace rccl::perf
