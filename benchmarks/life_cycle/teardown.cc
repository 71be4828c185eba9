// How long abort, revoke and destroy take when something is stuck. The last rank is the cause: it
// stays out of the operation or the init, and calls nothing until the others have been timed.
#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "benchmarks/life_cycle/parts.h"

namespace rccl::life_cycle {
namespace {

constexpr double kMostMs = 1000;
constexpr std::chrono::milliseconds kTimeToGetStuck(50);
constexpr std::chrono::microseconds kPollInterval(100);

struct Ending {
  std::string_view name;
  ncclResult_t (*call)(const Library&, ncclComm_t);
  bool stops_work;
  bool frees;
};

constexpr Ending kAbort = {
    "abort", [](const Library& library, ncclComm_t comm) { return library.abort(comm); },
    /*stops_work=*/true, /*frees=*/true};
constexpr Ending kRevoke = {"revoke",
                            [](const Library& library, ncclComm_t comm) {
                              ncclResult_t state = library.revoke(comm, NCCL_REVOKE_DEFAULT);
                              if (state != ncclInProgress) return state;
                              // What the communicator's state becomes is not the call's result: its
                              // init may have failed.
                              ncclResult_t result = ncclSuccess;
                              while (result == ncclSuccess && state == ncclInProgress) {
                                std::this_thread::sleep_for(kPollInterval);
                                result = library.get_async_error(comm, &state);
                              }
                              return result;
                            },
                            /*stops_work=*/true, /*frees=*/false};
constexpr Ending kDestroy = {
    "destroy", [](const Library& library, ncclComm_t comm) { return library.destroy(comm); },
    /*stops_work=*/false, /*frees=*/true};

// One ending in one situation. Each function returns this rank's milliseconds.
class Trial {
 public:
  Trial(Rank& rank, Lane& lane, const Ending& ending)
      : rank_(rank), lane_(lane), ending_(ending), library_(rank.library()) {}

  // Where the ending stops work, the time runs until the stream has drained.
  absl::StatusOr<double> DuringOperation() {
    ASSIGN_OR_RETURN(ncclComm_t comm, ConnectAndGetStuck());
    const Stopwatch watch;
    if (!is_late()) {
      RETURN_IF_ERROR(End(comm));
      if (ending_.stops_work) RETURN_IF_ERROR(Drain());
    }
    const double elapsed_ms = watch.ElapsedMs();
    RETURN_IF_ERROR(Discard(is_late() || !ending_.frees ? comm : nullptr));
    RETURN_IF_ERROR(Drain());
    return elapsed_ms;
  }

  absl::StatusOr<double> DuringInit() {
    perf::Team& team = rank_.team();
    ASSIGN_OR_RETURN(const ncclUniqueId id, rank_.ShareId());
    ncclComm_t comm = nullptr;
    if (!is_late()) {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      ncclResult_t state = library_.init(&comm, team.size(), id, team.rank(), &config);
      if (state != ncclInProgress) RETURN_IF_ERROR(library_.Check(state, "ncclCommInitRankConfig"));
      std::this_thread::sleep_for(kTimeToGetStuck);
      RETURN_IF_ERROR(
          library_.Check(library_.get_async_error(comm, &state), "ncclCommGetAsyncError"));
      if (state != ncclInProgress) return absl::UnknownError("an init ended without its last rank");
    }
    team.Barrier();
    const Stopwatch watch;
    if (!is_late()) RETURN_IF_ERROR(End(comm));
    const double elapsed_ms = watch.ElapsedMs();
    RETURN_IF_ERROR(Discard(ending_.frees ? nullptr : comm));
    return elapsed_ms;
  }

  // All ranks end a communicator that is idle.
  absl::StatusOr<double> BesideStuckOperation() {
    ASSIGN_OR_RETURN(ncclComm_t comm, rank_.ConnectAndUse(lane_));
    ASSIGN_OR_RETURN(ncclComm_t stuck, ConnectAndGetStuck());
    const Stopwatch watch;
    RETURN_IF_ERROR(End(comm));
    const double elapsed_ms = watch.ElapsedMs();
    RETURN_IF_ERROR(CheckStuck());
    RETURN_IF_ERROR(Discard(stuck));
    RETURN_IF_ERROR(Drain());
    RETURN_IF_ERROR(Discard(ending_.frees ? nullptr : comm));
    return elapsed_ms;
  }

 private:
  bool is_late() const { return rank_.team().rank() == rank_.team().size() - 1; }

  // Used first, since in some libraries a first enqueue waits for the peers.
  absl::StatusOr<ncclComm_t> ConnectAndGetStuck() {
    ASSIGN_OR_RETURN(ncclComm_t comm, rank_.ConnectAndUse(lane_));
    if (!is_late()) RETURN_IF_ERROR(lane_.StartAllReduce(comm));
    std::this_thread::sleep_for(kTimeToGetStuck);
    RETURN_IF_ERROR(CheckStuck());
    rank_.team().Barrier();
    return comm;
  }

  absl::Status CheckStuck() {
    ASSIGN_OR_RETURN(const bool idle, lane_.Idle());
    if (idle && !is_late()) return absl::UnknownError("an all-reduce ended without its last rank");
    return absl::OkStatus();
  }

  absl::Status End(ncclComm_t comm) {
    return library_.Check(ending_.call(library_, comm), ending_.name);
  }

  absl::Status Drain() {
    while (true) {
      ASSIGN_OR_RETURN(const bool idle, lane_.Idle());
      if (idle) return absl::OkStatus();
      std::this_thread::sleep_for(kPollInterval);
    }
  }

  // Once all ranks are here. `comm` may be null.
  absl::Status Discard(ncclComm_t comm) {
    rank_.team().Barrier();
    return library_.Check(library_.abort(comm), "ncclCommAbort");
  }

  Rank& rank_;
  Lane& lane_;
  const Ending& ending_;
  const Library& library_;
};

struct Situation {
  std::string_view name;
  absl::StatusOr<double> (Trial::*run)();
};

constexpr Situation kSituations[] = {
    {"during a stuck operation", &Trial::DuringOperation},
    {"during init", &Trial::DuringInit},
    {"while another communicator is stuck", &Trial::BesideStuckOperation}};

}  // namespace

absl::Status MeasureTeardown(const Options& options, Rank& rank, Report& report) {
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane({.asynchronous = true}));
  // Destroy is last, since in some libraries it waits for ever.
  for (const Ending* ending : {&kAbort, &kRevoke, &kDestroy}) {
    for (const Situation& situation : kSituations) {
      const std::string name = absl::StrCat(ending->name, " ", situation.name);
      if (ending == &kRevoke && rank.library().revoke == nullptr) {
        report.Note(name + ": the library lacks ncclCommRevoke");
        continue;
      }
      double worst_ms = 0;
      for (int repeat = 0; repeat < options.repeats; ++repeat) {
        rank.BeginStep(name);
        ASSIGN_OR_RETURN(const double elapsed_ms, (Trial(rank, *lane, *ending).*situation.run)());
        worst_ms = std::max(worst_ms, elapsed_ms);
      }
      report.Figure(absl::StrCat(name, ", worst of ", options.repeats), worst_ms, "ms", kMostMs);
    }
  }
  return absl::OkStatus();
}

}  // namespace rccl::life_cycle
