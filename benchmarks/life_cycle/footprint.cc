// What live communicators hold.
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "benchmarks/life_cycle/holdings.h"
#include "benchmarks/life_cycle/parts.h"

namespace rccl::life_cycle {
namespace {

constexpr double kMostLoneMib = 2;
constexpr double kMostSharedMib = 32;
constexpr rlim_t kMostDescriptors = 1024;
constexpr double kMostThreads = 5;

// Communicators that stay alive together, so that none can reuse another's memory.
class Stock {
 public:
  Stock(Rank& rank, Lane& lane) : rank_(rank), lane_(lane) {}

  // Makes and uses `count` more, of the first `ranks` ranks. Returns what that took; of a GPU's
  // memory, an equal share for each of those ranks on it. Nothing on the other ranks.
  absl::StatusOr<Holdings> Add(int count, int ranks) {
    ASSIGN_OR_RETURN(const Holdings before, SettledHoldings(rank_.team(), rank_.driver()));
    for (int i = 1; i <= count; ++i) {
      rank_.BeginStep(absl::StrCat("making communicator ", i, " of ", ranks, " ranks"));
      ASSIGN_OR_RETURN(comms_.emplace_back(), rank_.ConnectAndUse(lane_, ranks));
    }
    ASSIGN_OR_RETURN(const Holdings after, SettledHoldings(rank_.team(), rank_.driver()));
    if (rank_.team().rank() >= ranks) return Holdings();
    Holdings added = after - before;
    added.device_mib /= rank_.SharersAmong(ranks);
    return added;
  }

  absl::Status DestroyAll() {
    for (; !comms_.empty(); comms_.pop_back()) {
      rank_.BeginStep("destroying the communicators");
      RETURN_IF_ERROR(rank_.Destroy(comms_.back()));
    }
    return absl::OkStatus();
  }

 private:
  Rank& rank_;
  Lane& lane_;
  std::vector<ncclComm_t> comms_;
};

// The hard limit too, or a library could raise the soft one again.
absl::Status LimitDescriptors() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return SystemError(errno, "getrlimit");
  limit.rlim_cur = limit.rlim_max = std::min(limit.rlim_max, kMostDescriptors);
  return setrlimit(RLIMIT_NOFILE, &limit) == 0 ? absl::OkStatus() : SystemError(errno, "setrlimit");
}

}  // namespace

absl::Status MeasureMemory(const Options& /*options*/, Rank& rank, Report& report) {
  // Drivers take memory in steps, which a mean evens out.
  constexpr int kEach = 4;
  // Large messages, since a library may allocate for them only when they come.
  constexpr size_t kElements = size_t{4} << 20;
  const int all = rank.team().size();
  const bool on_gpu = rank.driver() != nullptr;
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane({.block_count = kElements / all}));
  Stock stock(rank, *lane);
  ASSIGN_OR_RETURN(const Holdings first, stock.Add(1, all));
  if (!on_gpu) report.Note("CPU ranks hold no device memory");

  Holdings added;
  for (int power = 1; power < 2 * all; power *= 2) {
    const int ranks = std::min(power, all);
    ASSIGN_OR_RETURN(added, stock.Add(kEach, ranks));
    const std::string name = absl::StrCat("a communicator of ", ranks, ", for each rank: ");
    if (on_gpu) {
      report.Figure(name + "device memory", added.device_mib / kEach, "MiB",
                    ranks == 1 ? kMostLoneMib : kMostSharedMib);
    }
    report.Figure(name + "resident memory", added.resident_mib / kEach, "MiB");
  }
  // What the first communicator took beyond a later one of its size.
  if (on_gpu) {
    report.Figure("once for a process: device memory", first.device_mib - added.device_mib / kEach,
                  "MiB");
  }
  report.Figure("once for a process: resident memory",
                first.resident_mib - added.resident_mib / kEach, "MiB");
  return stock.DestroyAll();
}

absl::Status MeasureLive(const Options& options, Rank& rank, Report& report) {
  RETURN_IF_ERROR(LimitDescriptors());
  ASSIGN_OR_RETURN(Lane * lane, rank.AddLane());
  Stock stock(rank, *lane);
  ASSIGN_OR_RETURN(const Holdings added, stock.Add(options.live, rank.team().size()));
  ASSIGN_OR_RETURN(const Holdings total, ReadHoldings(rank.driver()));
  const std::string name = absl::StrCat(options.live, " live communicators: ");
  report.Figure(name + "the process's descriptors", total.descriptors, "", kMostDescriptors);
  report.Figure(name + "descriptors added", added.descriptors, "");
  report.Figure(name + "threads added", added.threads, "", kMostThreads);
  report.Figure(name + "mappings added", added.mappings, "");
  report.Figure(name + "resident memory added", added.resident_mib, "MiB");
  if (rank.driver() != nullptr) {
    report.Figure(name + "device memory added", added.device_mib, "MiB");
  }
  return stock.DestroyAll();
}

}  // namespace rccl::life_cycle
