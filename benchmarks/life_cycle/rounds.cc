// What rounds of create, use, and destroy or abort leave behind.
#include <algorithm>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "benchmarks/life_cycle/holdings.h"
#include "benchmarks/life_cycle/parts.h"

namespace rccl::life_cycle {
namespace {

struct Resource {
  std::string_view name;
  double Holdings::* amount;
  std::string_view unit;
  // The growth that still counts as flat, however many the rounds: room for the caches of malloc,
  // of thread stacks and of the GPU's driver.
  double most;
};

constexpr Resource kResources[] = {{"descriptors", &Holdings::descriptors, "", 0},
                                   {"threads", &Holdings::threads, "", 0},
                                   {"mappings", &Holdings::mappings, "", 8},
                                   {"resident memory", &Holdings::resident_mib, "MiB", 2},
                                   {"heap", &Holdings::heap_kib, "KiB", 64},
                                   {"device memory", &Holdings::device_mib, "MiB", 2}};

absl::Status RunRounds(Rank& rank, Lane& lane, std::string_view name, int rounds) {
  const Library& library = rank.library();
  for (int round = 1; round <= rounds; ++round) {
    rank.BeginStep(absl::StrCat(name, " ", round));
    ASSIGN_OR_RETURN(ncclComm_t comm, rank.ConnectAndUse(lane));
    RETURN_IF_ERROR(round % 2 == 0 ? library.Check(library.abort(comm), "ncclCommAbort")
                                   : rank.Destroy(comm));
  }
  return absl::OkStatus();
}

absl::Status MeasureGrowth(const Options& options, Rank& rank, Lane& lane, Report& report) {
  const int rounds = options.rounds;
  perf::Team& team = rank.team();
  const auto resources =
      std::span(kResources).first(std::size(kResources) - (rank.driver() == nullptr ? 1 : 0));
  RETURN_IF_ERROR(RunRounds(rank, lane, "warm-up round", options.warm_up_rounds));
  ASSIGN_OR_RETURN(const Holdings before, SettledHoldings(team, rank.driver()));
  const Stopwatch all_rounds;
  RETURN_IF_ERROR(RunRounds(rank, lane, "round", rounds));
  report.Figure("a round, mean", all_rounds.ElapsedMs() / rounds, "ms");

  // A pause in the freeing can look like its end, so growth gets time to go away.
  constexpr double kPatienceMs = 3000;
  rank.BeginStep("settling");
  const Stopwatch waited;
  Holdings growth;
  for (bool again = true; again;) {
    ASSIGN_OR_RETURN(const Holdings after, SettledHoldings(team, rank.driver()));
    growth = after - before;
    growth.device_mib /= rank.SharersAmong(team.size());
    const bool grew = std::ranges::any_of(resources, [&](const Resource& resource) {
      return growth.*resource.amount > resource.most;
    });
    again = Worst(team, grew && waited.ElapsedMs() < kPatienceMs ? 1 : 0) != 0;
  }

  for (const Resource& resource : resources) {
    std::string name = absl::StrCat("growth in ", rounds, " rounds: ", resource.name);
    if (resource.amount != &Holdings::device_mib) {
      absl::StrAppendFormat(&name, ", from %.0f", Worst(team, before.*resource.amount));
    }
    report.Figure(name, growth.*resource.amount, resource.unit, resource.most);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status MeasureRounds(const Options& options, Rank& rank, Report& report) {
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane());
  return MeasureGrowth(options, rank, *lane, report);
}

// What communicators share may go with the last of them, and take a leak along.
absl::Status MeasureRoundsBeside(const Options& options, Rank& rank, Report& report) {
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane());
  ASSIGN_OR_RETURN(ncclComm_t other, rank.ConnectAndUse(*lane));
  RETURN_IF_ERROR(MeasureGrowth(options, rank, *lane, report));
  RETURN_IF_ERROR(lane->Exercise(other));
  return rank.Destroy(other);
}

}  // namespace rccl::life_cycle
