// A rank whose descriptors run out at each allocation in turn.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/board.h"
#include "tests/harness/holdings.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

constexpr int kShort = 1;  // Not the id's maker.
constexpr int kEnough = 64;

// While it lives, the process can open only `spare` more descriptors.
class Shortage {
 public:
  explicit Shortage(int spare) {
    getrlimit(RLIMIT_NOFILE, &before_);
    rlimit limit = {0, before_.rlim_max};
    while (spare > 0 || fcntl(static_cast<int>(limit.rlim_cur), F_GETFD) >= 0) {
      if (fcntl(static_cast<int>(limit.rlim_cur++), F_GETFD) < 0) --spare;
    }
    Expect(setrlimit(RLIMIT_NOFILE, &limit) == 0, "the limit can be lowered");
  }
  Shortage(const Shortage&) = delete;
  Shortage& operator=(const Shortage&) = delete;
  ~Shortage() { setrlimit(RLIMIT_NOFILE, &before_); }

 private:
  rlimit before_ = {};
};

// An init, and a first call, which makes connections.
ncclResult_t TryToWork(const Rank& rank, const ncclUniqueId& id, Member& member) {
  const ncclResult_t made = ncclCommInitRank(&member.comm, rank.count(), id, rank.index());
  if (made != ncclSuccess) return made;
  Batch batch(rank.device());
  batch.Add(member, {.count = 1000, .seed = rank.seed()});
  batch.Upload();
  const ncclResult_t called = batch.TryIssue(0);
  if (called == ncclSuccess) batch.Verify();
  return called;
}

void CheckShortages(Rank& rank) {
  const Holdings before;
  const bool is_short = rank.index() == kShort;
  for (int spare = 0; spare < kEnough; ++spare) {
    if (rank.index() == 0) Require(ncclGetUniqueId(&CurrentBoard().id));
    rank.Barrier();
    Step(absl::StrCat("working with ", spare, " descriptors to spare"));
    Member member = rank.Candidate();
    ncclResult_t result = ncclSuccess;
    {
      const Shortage shortage(is_short ? spare : 4 * kEnough);
      result = TryToWork(rank, CurrentBoard().id, member);
    }
    // A rank that cannot accept a call says so only after longer than this job waits.
    if (is_short && result != ncclSuccess &&
        !absl::StrContains(ncclGetLastError(nullptr), "timed out")) {
      ExpectMentions(ncclGetLastError(nullptr), {"too many open files"});
    }
    const std::vector<int64_t> results = rank.Share(result);
    if (member.comm != nullptr) Require(ncclCommAbort(member.comm));
    if (is_short) ExpectReturnTo(before);
    if (std::ranges::count(results, ncclSuccess) == rank.count()) {
      return Expect(spare > 0, "a communicator needs descriptors");
    }
  }
  Fail("no number of descriptors was enough");
}

}  // namespace

void AddShortageJobs(const Options& options, std::vector<Job>& jobs) {
  // GPU runtimes open descriptors of their own, and so does UBSan to check a pointer.
  if (options.has_streams() || !LaunchesProcesses(options) || options.fabric != Fabric::kTcp ||
      options.network != Network::kPretended || __has_feature(address_sanitizer)) {
    return;
  }
  jobs.push_back(
      MakeHostsJob("Shortage.OfDescriptorsIsNamedAndLeavesNothing", CheckShortages, {0, 0, 1}));
  // A rank that cannot even call is only missing.
  jobs.back().environment = {{"RCCL_INIT_TIMEOUT", "1"}};
}

}  // namespace rccl::test
