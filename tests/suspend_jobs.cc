// Suspend and resume, the memory statistics, and running out of memory.
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/fake_gpu.h"
#include "tests/harness/holdings.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"
#include "tests/windows.h"

namespace rccl::test {
namespace {

using reference::Collective;

constexpr int kRanks = 3;

struct Stats {
  int64_t suspend = 0;
  int64_t persist = 0;
  int64_t suspended = 0;

  int64_t total() const { return suspend + persist; }
  bool operator==(const Stats&) const = default;
};

Stats StatsOf(ncclComm_t comm, Where where = Where::current()) {
  const auto read = [&](ncclCommMemStat_t stat) {
    uint64_t value = UINT64_MAX;
    Require(ncclCommMemStats(comm, stat, &value), where);
    return static_cast<int64_t>(value);
  };
  const Stats stats = {read(ncclStatGpuMemSuspend), read(ncclStatGpuMemPersist),
                       read(ncclStatGpuMemSuspended)};
  Expect(read(ncclStatGpuMemTotal) == stats.total(), "Total = Persist + Suspend", where);
  return stats;
}

void ExpectBytes(std::string_view what, int64_t actual, int64_t expected, int64_t slack = 0,
                 Where where = Where::current()) {
  if (std::abs(actual - expected) <= slack) return;
  Fail(absl::StrCat(what, ": ", actual, " bytes instead of ", expected), where);
}

// The memory in use, as others than the library see it.
struct Use {
  int64_t on_device = 0;  // By the driver's figure, give or take a constant.
  // What this process keeps alive, its peers' too. The CPU's and the fake GPU's memory is memfds.
  int64_t in_process = 0;
};

// Collective.
Use Measure(Rank& rank) {
  const Device& device = rank.device();
  rank.Barrier();
  device.MakeCurrent();
  Use use = {.in_process = SharedBytes(device.driver() == nullptr ? "rccl" : "fake-gpu")};
  if (device.driver() != nullptr) {
    use.on_device = -static_cast<int64_t>(Require(device.driver()->FreeBytes()));
  }
  rank.Barrier();
  return use;
}

// A real driver has tables of its own.
int64_t Slack(const Rank& rank) {
  return rank.options().platform == Platform::kGpu ? int64_t{rank.count()} * (4 << 20) : 0;
}

// Collective. Each rank has given back `bytes`.
void ExpectGivenBack(Rank& rank, const Member& member, const Use& before, const Use& after,
                     int64_t bytes, Where where = Where::current()) {
  const std::vector<int64_t> ordinals = rank.Share(rank.device().ordinal());
  const std::vector<int64_t> given = rank.Share(bytes);
  int64_t on_device = 0;
  int64_t on_host = 0;
  for (int peer = 0; peer < rank.count(); ++peer) {
    if (ordinals[peer] == rank.device().ordinal()) on_device += given[peer];
    on_host += given[peer];
  }
  if (rank.options().has_streams()) {
    ExpectBytes("the driver got back", before.on_device - after.on_device, on_device, Slack(rank),
                where);
  }
  if (rank.options().platform == Platform::kGpu) return;
  const int64_t let_go = before.in_process - after.in_process;
  if (member.world.hosts.size() == 1) {
    ExpectBytes("the process let go of", let_go, on_host, 0, where);
  } else {
    Expect(let_go >= bytes, "the process let go of the rank's own memory at least", where);
  }
}

void Suspend(const Member& member, Where where = Where::current()) {
  Step("suspending");
  Require(ncclCommSuspend(member.comm, NCCL_SUSPEND_MEM), where);
}

void Resume(const Member& member, Where where = Where::current()) {
  Step("resuming");
  Require(ncclCommResume(member.comm), where);
}

// Small and large, so that each kind of buffer is used. Two collectives and a receive run in
// place whatever the slots.
void AddWork(const Rank& rank, const Member& member, Script& script) {
  script.AddCall(member, {.count = 100, .seed = rank.seed()});
  script.AddCall(member, {.collective = Collective::kAllGather, .count = 900, .seed = rank.seed()});
  script.AddCall(
      member, {.count = 300'000, .placement = reference::Placement::kInPlace, .seed = rank.seed()});
  script.AddCall(member, LargeCall(rank, Collective::kAlltoAllv));
  script.AddRing(member, 100);
  script.AddRing(member, 100'000);
}

void RunWork(const Rank& rank, const Member& member, Where where = Where::current()) {
  Script script(rank, rank.device());
  AddWork(rank, member, script);
  script.Run(Grouping::kSections, Streams::kFirst, where);
}

void NothingCommunicatesWhileSuspended(const Rank& rank, const Member& member,
                                       ncclWindow_t window) {
  Step("calls while suspended");
  ncclComm_t comm = member.comm;
  std::byte* memory = rank.device().memory();
  const gpu::Stream stream = rank.device().stream();
  const int self = rank.index();
  const int next = (self + 1) % rank.count();
  const auto refuse = [](ncclResult_t result, Where where = Where::current()) {
    ExpectResult(result, ncclInvalidUsage, where);
  };
  refuse(ncclAllReduce(memory, memory, 1, ncclInt8, ncclSum, comm, stream));
  refuse(ncclBcast(memory, kLargeBytes, ncclInt8, 0, comm, stream));
  refuse(ncclSend(memory, 1, ncclInt8, next, comm, stream));
  refuse(ncclRecv(memory, 1, ncclInt8, next, comm, stream));
  refuse(ncclSignal(self, 0, 0, 0, comm, stream));
  ncclWaitSignalDesc_t wait = {.opCnt = 1, .peer = self, .sigIdx = 0, .ctx = 0};
  refuse(ncclWaitSignal(1, &wait, comm, stream));
  if (window != nullptr) {
    refuse(ncclPutSignal(memory, 1, ncclInt8, self, window, 8, 0, 0, 0, comm, stream));
  }
  Require(ncclGroupStart());
  ncclBcast(memory, 1, ncclInt8, 0, comm, stream);  // Whether the call reports it too is open.
  refuse(ncclGroupEnd());
  refuse(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
  ExpectResult(AsyncError(comm), ncclSuccess);
}

// Returns how often the work has run.
int Cycle(Rank& rank, const Member& member, ncclWindow_t window, bool gives_back) {
  const Device& device = rank.device();
  Script script(rank, device);
  AddWork(rank, member, script);
  script.Run(Grouping::kSections);
  rank.Barrier();
  std::optional<Graph> graph;
  if (rank.options().has_streams()) {
    graph.emplace(device, [&] { script.Issue(Grouping::kSections); });
  }
  const Stats active = StatsOf(member.comm);
  Expect(active.suspended == 0, "the communicator is not suspended");
  if (!gives_back) {
    ExpectBytes("Suspend is", active.suspend, 0);
  } else if (rank.count() > 1 && member.world.hosts.size() == 1) {
    Expect(active.suspend > active.persist, "most of the memory can be given back");
  }

  for (int cycle = 0; cycle < 2; ++cycle) {
    const Use before = Measure(rank);
    script.Upload();
    // The others are in the suspend before this rank has issued the work that they wait for.
    if (rank.index() == cycle) absl::SleepFor(absl::Milliseconds(20));
    script.Issue(Grouping::kSections);
    Suspend(member);
    script.Verify();
    Expect(StatsOf(member.comm) == Stats{active.suspend, active.persist, 1},
           "suspending changes only the flag");
    ExpectGivenBack(rank, member, before, Measure(rank), active.suspend);
    NothingCommunicatesWhileSuspended(rank, member, window);

    Resume(member);
    ExpectResult(ncclCommResume(member.comm), ncclInvalidUsage);
    Expect(StatsOf(member.comm) == active, "resuming restores the statistics");
    ExpectGivenBack(rank, member, before, Measure(rank), 0);
    script.Upload();
    graph ? graph->Replay() : script.Issue(Grouping::kSections);
    script.Verify();
  }
  rank.Barrier();
  return 5;
}

// Each rank leaves two signals and a message for the next.
void WhatIsUnconsumedSurvives(Rank& rank, const Member& member) {
  constexpr size_t kMailBytes = 5000;  // Between CPU ranks it lies in a shuttle.
  const Device& device = rank.device();
  const int next = (rank.index() + 1) % rank.count();
  const int previous = (rank.index() + rank.count() - 1) % rank.count();
  Batch batch(device);
  batch.AddSend(member, {rank.index(), next, kMailBytes, rank.seed()});
  batch.AddReceive(member, {previous, rank.index(), kMailBytes, rank.seed()});
  batch.Upload();
  for (int signal = 0; signal < 3; ++signal) {
    Require(ncclSignal(next, 0, 0, 0, member.comm, device.stream()));
  }
  ncclWaitSignalDesc_t wait = {.opCnt = 1, .peer = previous, .sigIdx = 0, .ctx = 0};
  Require(ncclWaitSignal(1, &wait, member.comm, device.stream()));
  batch.Issue(0);
  Suspend(member);
  Resume(member);
  wait.opCnt = 2;
  Require(ncclWaitSignal(1, &wait, member.comm, device.stream()));
  batch.Issue(1);
  batch.Verify();

  Step("a wait for one signal more than was sent before the suspend");
  wait.opCnt = 1;
  if (rank.index() == 0) {
    Require(ncclWaitSignal(1, &wait, member.comm, device.stream()));
    absl::SleepFor(absl::Milliseconds(30));
    Expect(!device.Idle(), "the wait holds its stream");
  }
  rank.Barrier();
  if (next == 0) Require(ncclSignal(0, 0, 0, 0, member.comm, device.stream()));
  device.Synchronize();
}

void CheckCycles(Rank& rank) {
  Device& device = rank.device();
  device.Reallocate(Source::kMemAlloc);
  device.MakeAsynchronous();
  const Use before = Measure(rank);
  const Member member = rank.Join();
  const bool one_host = member.world.hosts.size() == 1;
  const int64_t total = StatsOf(member.comm).total();
  const Use after = Measure(rank);
  // Only here is a figure both exact and this rank's alone.
  if (rank.options().is_fake()) {
    ExpectBytes("Total is", total, after.on_device - before.on_device, 16 << 10);
  } else if (!rank.options().has_streams() && !rank.has_own_process()) {
    ExpectGivenBack(rank, member, after, before, total);
  }

  const bool gives_back = device.driver() == nullptr ||
                          Require(device.driver()->Properties(device.ordinal())).virtual_memory;
  Cycle(rank, member, nullptr, gives_back);
  const int runs = Cycle(rank, member, RegisterWindow(member, device), gives_back);
  const bool neighbours = one_host && rank.count() > 1;
  if (neighbours) WhatIsUnconsumedSurvives(rank, member);
  const Tally tally = DestroyAndCount(rank, member);
  if (neighbours) ExpectTally(tally, {.collectives = int64_t{2} * runs, .receives = runs});
}

void CheckWithoutVirtualMemory(Rank& rank) {
  const Member member = rank.Join();
  Expect(StatsOf(member.comm).persist > 0, "the memory counts as persistent");
  Cycle(rank, member, nullptr, /*gives_back=*/false);
  rank.Destroy(member);
}

void CheckGraphWhileSuspended(Rank& rank) {
  const Member member = rank.Join();
  Script script(rank, rank.device());
  AddWork(rank, member, script);
  script.Upload();
  rank.Barrier();
  const Graph graph(rank.device(), [&] { script.Issue(Grouping::kSections); });
  Suspend(member);
  rank.Barrier();
  Step("launching a graph while suspended");
  graph.Replay();
  ExpectResult(AwaitAsyncError(member.comm), ncclInvalidUsage);
  rank.Barrier();
  Require(ncclCommAbort(member.comm));
  script.VerifyUntouched();
  rank.Barrier();
}

// Collective. The library may still be freeing in the background.
void ExpectNoLeak(Rank& rank, const std::function<void()>& work) {
  // A real runtime keeps memory, descriptors and threads from the first use of each feature.
  if (rank.options().platform == Platform::kGpu) work();
  const bool watches = rank.has_own_process() || rank.index() == 0;
  const Use before = Measure(rank);
  std::optional<Holdings> holdings;
  if (watches) holdings.emplace();
  rank.Barrier();
  work();
  rank.Barrier();
  if (holdings) ExpectReturnTo(*holdings);
  const Use after = Measure(rank);
  Expect(after.on_device <= before.on_device + Slack(rank), "the driver has all its memory back");
  Expect(after.in_process <= before.in_process, "the process keeps no shared memory");
}

void CheckEndWhileSuspended(Rank& rank) {
  for (const auto end : {ncclCommDestroy, ncclCommAbort}) {
    ExpectNoLeak(rank, [&] {
      const Device& device = rank.device();
      const Buffer buffer(device.driver(), device.ordinal(), 1 << 20, Source::kMemAlloc);
      const Member member = rank.Join();
      RegisterWindow(member, buffer.bytes());
      RunWork(rank, member);
      Suspend(member);
      rank.Barrier();
      Step("ending a suspended communicator");
      Require(end(member.comm));
      rank.Barrier();
    });
  }
}

// For a process of its own.
void Starve(const Rank& rank, bool starve) {
  if (rank.options().is_fake()) return FailFakeAllocations(*rank.device().driver(), starve);
  // The limit holds for the log too.
  std::signal(SIGXFSZ, SIG_IGN);
  rlimit limit = {};
  if (getrlimit(RLIMIT_FSIZE, &limit) != 0) GiveUp("cannot read the file size limit");
  limit.rlim_cur = starve ? 16 << 10 : limit.rlim_max;
  if (setrlimit(RLIMIT_FSIZE, &limit) != 0) GiveUp("cannot set the file size limit");
}

// The message has a size that is not Starve's limit.
void ExpectOutOfMemory(ncclResult_t result, Where where = Where::current()) {
  ExpectResult(result, ncclSystemError, where);
  const std::string message = ncclGetLastError(nullptr);
  bool has_size = false;
  for (size_t at = 1; (at = message.find(" bytes", at)) != std::string::npos; ++at) {
    has_size |= absl::ascii_isdigit(message[at - 1]) && !message.substr(0, at).ends_with(" 16384");
  }
  if (!has_size) Fail(absl::StrCat("the size is missing from \"", message, "\""), where);
}

void CheckOutOfMemory(Rank& rank) {
  ExpectNoLeak(rank, [&] {
    Step("an init for which rank 1 has no memory");
    const ncclUniqueId id = rank.ShareId();
    Starve(rank, rank.index() == 1);
    ncclComm_t comm = nullptr;
    ExpectOutOfMemory(ncclCommInitRank(&comm, rank.count(), id, rank.index()));
    Expect(comm == nullptr, "a failed init gives no communicator");
    Starve(rank, false);
  });

  ExpectNoLeak(rank, [&] {
    const Member member = rank.Join();
    RunWork(rank, member);
    Suspend(member);
    const Stats suspended = StatsOf(member.comm);
    const Use before = Measure(rank);
    for (const int starved : {2, 0}) {
      Step(absl::StrCat("a resume for which rank ", starved, " has no memory"));
      Starve(rank, rank.index() == starved);
      ExpectOutOfMemory(ncclCommResume(member.comm));
      Starve(rank, false);
      Expect(StatsOf(member.comm) == suspended, "the communicator stays suspended");
      ExpectGivenBack(rank, member, before, Measure(rank), 0);
      NothingCommunicatesWhileSuspended(rank, member, nullptr);
    }
    Resume(member);
    RunWork(rank, member);
    rank.Destroy(member);
  });
}

void CheckDeadPeer(Rank& rank) {
  const Member active = rank.Join();
  const Member suspended = rank.Join();
  Suspend(suspended);
  rank.Barrier();
  if (rank.index() == 1) rank.Leave();
  Step("suspending and resuming without rank 1");
  ExpectResult(ncclCommSuspend(active.comm, NCCL_SUSPEND_MEM), ncclRemoteError);
  ExpectMentions(ncclGetLastError(nullptr), {"rank 1"});
  ExpectResult(ncclCommResume(suspended.comm), ncclRemoteError);
  rank.Barrier();
  Require(ncclCommAbort(active.comm));
  Require(ncclCommDestroy(suspended.comm));
}

// Of ranks 0 and 1. Rank 2 gets none.
Member MakeChild(const Rank& rank, const Member& parent, bool shrinks) {
  Member child = {nullptr, rank.index(), {2, {{0, 1}}, parent.world.fnuz}};
  int excluded = 2;
  const bool stays = rank.index() != excluded;
  if (!shrinks) {
    Require(ncclCommSplit(parent.comm, stays ? 0 : NCCL_SPLIT_NOCOLOR, 0, &child.comm, nullptr));
  } else if (stays) {
    Require(ncclCommShrink(parent.comm, &excluded, 1, &child.comm, nullptr, NCCL_SHRINK_DEFAULT));
  }
  return child;
}

// The library may still be freeing in the background.
void AwaitTotal(ncclComm_t comm, int64_t expected, Where where = Where::current()) {
  if (comm == nullptr) return;
  const absl::Time deadline = absl::Now() + absl::Seconds(15);
  for (uint64_t total = 0; absl::Now() < deadline; absl::SleepFor(absl::Milliseconds(1))) {
    Require(ncclCommMemStats(comm, ncclStatGpuMemTotal, &total), where);
    if (static_cast<int64_t>(total) == expected) break;
  }
  ExpectBytes("Total is", StatsOf(comm, where).total(), expected, 0, where);
}

void SuspendAndGoOn(Rank& rank, const Member& member, Where where = Where::current()) {
  rank.Barrier();
  if (member.comm != nullptr) {
    Suspend(member, where);
    Resume(member, where);
    RunCalls(rank, member, CallMaker::Calls{{.count = 100}}, /*delays=*/false, where);
  }
  rank.Barrier();
}

void CheckSharing(Rank& rank) {
  for (const bool shrinks : {false, true}) {
    // The other flag makes no difference.
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    (shrinks ? config.splitShare : config.shrinkShare) = 1;
    Member parent = rank.Join(&config);
    const int64_t parent_bytes = StatsOf(parent.comm).total();
    Member child = MakeChild(rank, parent, shrinks);
    const int64_t child_bytes = child.comm == nullptr ? 0 : StatsOf(child.comm).total();
    ExpectBytes("an unshared parent has", StatsOf(parent.comm).total(), parent_bytes);
    SuspendAndGoOn(rank, parent);
    rank.Destroy(parent);
    Require(ncclCommDestroy(child.comm));

    std::swap(config.splitShare, config.shrinkShare);
    parent = rank.Join(&config);
    Member first = MakeChild(rank, parent, shrinks);
    Member second = MakeChild(rank, parent, shrinks);
    Step("a parent and two children with one ledger");
    for (const Member* each : {&parent, &first, &second}) {
      if (each->comm == nullptr) continue;
      ExpectBytes("Total is", StatsOf(each->comm).total(), parent_bytes + 2 * child_bytes);
      ExpectResult(ncclCommSuspend(each->comm, NCCL_SUSPEND_MEM), ncclInvalidUsage);
      Expect(StatsOf(each->comm).suspended == 0, "the communicator is not suspended");
      RunCalls(rank, *each, CallMaker::Calls{{.count = 100}});
    }
    rank.Barrier();

    // The parent is the last to go, or the first.
    const Member& last = shrinks ? second : parent;
    Require(ncclCommDestroy((shrinks ? parent : second).comm));
    AwaitTotal(last.comm, (shrinks ? child_bytes : parent_bytes) + child_bytes);
    Require(ncclCommDestroy(first.comm));
    AwaitTotal(last.comm, shrinks ? child_bytes : parent_bytes);
    SuspendAndGoOn(rank, last);
    Require(ncclCommDestroy(last.comm));
    rank.Barrier();
  }
}

}  // namespace

void AddSuspendJobs(const Options& options, std::vector<Job>& jobs) {
  const auto add = [&](std::string_view name, void (*body)(Rank&), int rank_count, Launch launch,
                       bool small_slots = true) -> Job& {
    return jobs.emplace_back(
        OnWindows(MakeJob(absl::StrCat("Suspend.", name), body, rank_count, launch), small_slots));
  };
  const Launch first = options.launches.front();
  const Launch last = options.launches.back();
  for (const Launch launch : options.launches) {
    add("GivesMemoryBack", CheckCycles, kRanks, launch, /*small_slots=*/false);
    add("ThenEndingLeaksNothing", CheckEndWhileSuspended, 2, launch);
  }
  add("GivesMemoryBack", CheckCycles, 1, first);
  add("IsRefusedWhileALedgerIsShared", CheckSharing, kRanks, first);
  if (options.has_streams()) {
    add("SucceedsWithCumemDisabled", CheckWithoutVirtualMemory, 2, last)
        .environment.emplace_back("NCCL_CUMEM_ENABLE", "0");
    add("RefusesGraphs", CheckGraphWhileSuspended, 2, first);
  }
  if (options.is_fake()) {
    add("KeepsMemoryThatIsNotVirtual", CheckCycles, kRanks, first, /*small_slots=*/false).fake = {
        .virtual_memory = false};
  }
  if (!LaunchesProcesses(options)) return;
  jobs.push_back(
      OnWindows(MakeHostsJob("Suspend.GivesMemoryBackAcrossHosts", CheckCycles, {0, 1, 0}),
                /*small_slots=*/false));
  add("NoticesADeadPeer", CheckDeadPeer, kRanks, Launch::kProcesses);
  // A real GPU would have to be filled, at its other users' expense.
  if (options.platform != Platform::kGpu) {
    add("AndInitSurviveALackOfMemory", CheckOutOfMemory, kRanks, Launch::kProcesses);
  }
}

}  // namespace rccl::test
