// How long init and split take, from a barrier until the slowest rank has its communicator.
#include <algorithm>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "benchmarks/life_cycle/holdings.h"
#include "benchmarks/life_cycle/parts.h"

namespace rccl::life_cycle {
namespace {

constexpr double kMostInitMs = 100;
constexpr double kMostSplitMs = 30;

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The first use is timed too, since a library may put off its work until then.
absl::Status TimeMaking(Rank& rank, Lane& lane, Report& report, std::string_view name, int repeats,
                        double most_ms, absl::FunctionRef<absl::StatusOr<ncclComm_t>()> make) {
  perf::Team& team = rank.team();
  std::vector<double> making_ms;
  std::vector<double> use_ms;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    rank.BeginStep(std::string(name));
    // The last communicator should be gone, or this one might inherit from it.
    RETURN_IF_ERROR(SettledHoldings(team, rank.driver(), std::chrono::milliseconds(50)).status());
    const Stopwatch making;
    ASSIGN_OR_RETURN(ncclComm_t comm, make());
    making_ms.push_back(Worst(team, making.ElapsedMs()));
    const Stopwatch use;
    RETURN_IF_ERROR(lane.Exercise(comm));
    use_ms.push_back(Worst(team, use.ElapsedMs()));
    RETURN_IF_ERROR(rank.Destroy(comm));
  }
  report.Figure(repeats == 1 ? std::string(name) : absl::StrCat(name, ", median of ", repeats),
                Median(making_ms), "ms", most_ms);
  report.Figure("  its first use", Median(use_ms), "ms");
  return absl::OkStatus();
}

}  // namespace

absl::Status MeasureInit(const Options& options, Rank& rank, Report& report) {
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane());
  const auto time_init = [&](std::string_view name, int repeats) {
    return TimeMaking(rank, *lane, report, name, repeats, kMostInitMs,
                      [&] { return rank.Connect(); });
  };
  RETURN_IF_ERROR(time_init("first init of the process", 1));
  RETURN_IF_ERROR(time_init("init with no other communicator", options.repeats));
  ASSIGN_OR_RETURN(ncclComm_t parent, rank.ConnectAndUse(*lane));
  RETURN_IF_ERROR(time_init("init beside another communicator", options.repeats));

  const auto time_split = [&](std::string_view name, int color) {
    const auto split = [&]() -> absl::StatusOr<ncclComm_t> {
      const Library& library = rank.library();
      ncclComm_t child = nullptr;
      RETURN_IF_ERROR(
          library.Check(library.split(parent, color, 0, &child, nullptr), "ncclCommSplit"));
      return child;
    };
    return TimeMaking(rank, *lane, report, name, options.repeats, kMostSplitMs, split);
  };
  RETURN_IF_ERROR(time_split("split into halves", rank.team().rank() % 2));
  RETURN_IF_ERROR(time_split("split that keeps all ranks", 0));
  return rank.Destroy(parent);
}

}  // namespace rccl::life_cycle
