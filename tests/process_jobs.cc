// What an application may do to its own process while it has a communicator.
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

constexpr size_t kJobBytes = 256 << 10;

void Work(Rank& rank, const Member& member) {
  RunCalls(rank, member, MakerFor(rank).EachCollective(rank.max_bytes()));
}

// As under a sampling profiler whose handler lacks SA_RESTART.
void CheckInterruptions(Rank& rank) {
  static std::atomic<int> signals = 0;
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { ++signals; };
  const itimerval often = {{0, 300}, {0, 300}};
  Expect(sigaction(SIGALRM, &action, nullptr) == 0 && setitimer(ITIMER_REAL, &often, nullptr) == 0,
         "a timer can be set");
  const Member member = rank.Join();
  Work(rank, member);
  rank.Destroy(member);
  const itimerval never = {};
  setitimer(ITIMER_REAL, &never, nullptr);
  Expect(signals > 0, "signals came");
}

// As a data loader's worker does: it runs the exit handlers and destructors that it inherited.
void CheckChildsExit(Rank& rank) {
  const Member member = rank.Join();
  Work(rank, member);
  Step("waiting for a child that exits");
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::exit(0);
  }
  int status = -1;
  Expect(child > 0 && waitpid(child, &status, 0) == child && status == 0, "the child ends well");
  rank.Barrier();
  Work(rank, member);
  rank.Destroy(member);
}

}  // namespace

void AddProcessJobs(const Options& options, std::vector<Job>& jobs) {
  if (!LaunchesProcesses(options) || options.fabric != Fabric::kTcp) return;
  jobs.push_back(MakeHostsJob("Process.MayBeInterrupted", CheckInterruptions, {0, 0, 1}));
  jobs.back().max_bytes = kJobBytes;
  // In a child, the leak checker takes what the parent's other threads hold for lost.
  if (__has_feature(address_sanitizer)) return;
  jobs.push_back(MakeHostsJob("Process.MayForkAChildThatExits", CheckChildsExit, {0, 0, 1}));
  jobs.back().max_bytes = kJobBytes;
}

}  // namespace rccl::test
