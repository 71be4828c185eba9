// Collectives and messages on registered memory: the same bits as ever, and in place where
// promised.
#include <algorithm>
#include <array>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"
#include "tests/windows.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Collective;
using reference::Placement;
using Calls = CallMaker::Calls;

constexpr int kRanks = 3;

// ThreadSanitizer sees the order between two mappings only of what ncclMemAlloc gave.
constexpr bool kOnlyMemAlloc = __has_feature(thread_sanitizer);

// Each collective out of place, and a ring of messages, all large.
constexpr Tally kOneOfEach = {reference::kCollectiveCount, 1};
void RunOneOfEach(Rank& rank, const Member& member, Where where = Where::current()) {
  CallMaker maker = MakerFor(rank);
  Calls calls = maker.Enlarged(maker.EachCollective(1), InPlaceBytes(rank.options()));
  for (Call& call : calls) call.placement = Placement::kApart;
  RunCalls(rank, member, calls, /*delays=*/false, where);
  Script ring(rank, rank.device());
  ring.AddRing(member, kLargeBytes);
  ring.Run(Grouping::kSections, Streams::kFirst, where);
}

// The tally counts the replays.
void ReplayInPlace(Rank& rank, const Member& member, CallMaker& maker, Tally& tally) {
  const Calls calls = maker.Enlarged(maker.EachCollective(1), InPlaceBytes(rank.options()));
  Script script(rank, rank.device());
  for (size_t index = 0; index < calls.size(); ++index) {
    script.AddCall(member, calls[index]);
    if (index < 2) script.EndSection();
  }
  script.AddRing(member, 100'000);
  script.Upload();
  rank.Barrier();
  const Graph graph(rank.device(), [&] { script.Issue(Grouping::kSections); });
  script.VerifyUntouched();
  rank.Barrier();
  for (int round = 0; round < 3; ++round) {
    script.Upload();
    round == 1 ? script.Issue(Grouping::kSections) : graph.Replay(round / 2);
    script.Verify();
    tally.collectives += CountInPlace(rank.options(), member, calls);
    ++tally.receives;
  }
  rank.Barrier();
}

// With default slots, in whose packets the first call fits. In the second, a peer that had unmapped
// rank 0's buffer would fault.
void CheckDeregistrationAfterACall(Rank& rank) {
  Device& device = rank.device();
  device.Reallocate(Source::kMemAlloc);
  const Member member = rank.Join();
  void* handle = Register(member, device);
  // Peers map in order, and a window waits for them.
  RegisterWindow(member, {device.memory() + device.memory_bytes() - 4096, 4096});
  RunCalls(
      rank, member,
      Calls{{.count = InPlaceBytes(rank.options()), .datatype = ncclUint8, .seed = rank.seed()}});

  Batch batch(device);
  batch.Add(member, {.count = rank.max_bytes(), .datatype = ncclUint8, .seed = rank.seed()});
  batch.Upload();
  if (rank.index() == 0) {
    batch.Issue(0);
    Require(ncclCommDeregister(member.comm, handle));
  }
  rank.Barrier();
  if (rank.index() != 0) batch.Issue(0);
  batch.Verify();
  DestroyAndExpect(rank, member, {.collectives = 1});
}

// With default slots and two blocks, calls that fit in packets but are faster in place.
void CheckFallingBackToPackets(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  const Member member = rank.Join();
  ncclWindow_t window = RegisterWindow(member, rank.device(), NCCL_WIN_DEFAULT);
  const auto run = [&] {
    Script script(rank, rank.device());
    for (const Collective collective : {Collective::kAllGather, Collective::kReduceScatter}) {
      script.AddCall(member, {.collective = collective,
                              .count = InPlaceBytes(rank.options()) / 2,
                              .datatype = ncclUint8,
                              .seed = rank.seed()});
    }
    script.Run(Grouping::kNone);
    script.Run(Grouping::kSections);
  };
  run();
  if (rank.index() == 1) Require(ncclCommWindowDeregister(member.comm, window));
  run();
  DestroyAndExpect(rank, member, {.collectives = 4});
}

void CheckInPlace(Rank& rank) {
  const Options& options = rank.options();
  const size_t least_bytes = InPlaceBytes(options);
  rank.device().Reallocate(Source::kMemAlloc);
  const Member member = rank.Join();
  ncclWindow_t window = RegisterWindow(member, rank.device(), NCCL_WIN_DEFAULT);
  const int thinning = options.thinning * (options.is_fake() ? rank.count() : 1);
  CallMaker maker(rank.seed(), rank.count(), rank.max_bytes(), thinning);
  Tally tally;
  const auto run = [&](const Calls& calls, bool delays = false, Where where = Where::current()) {
    RunCalls(rank, member, calls, delays, where);
    tally.collectives += CountInPlace(options, member, calls);
  };

  for (const Placement placement : {Placement::kApart, Placement::kInPlace, Placement::kMixed}) {
    Calls calls = maker.Enlarged(maker.EachCollective(1), least_bytes);
    for (Call& call : calls) call.placement = placement;
    run(calls, /*delays=*/true);
  }
  Calls reductions = maker.Enlarged(maker.TypesAndOperators(), least_bytes);
  for (Call& call : reductions) {
    call.biased = call.collective == Collective::kAllReduce && call.seed % 2 == 0;
  }
  run(reductions);
  run({{.count = least_bytes - 1, .datatype = ncclUint8, .seed = rank.seed()},
       {.count = least_bytes, .datatype = ncclUint8, .seed = rank.seed()},
       {.count = least_bytes, .datatype = ncclBfloat16, .seed = rank.seed(), .biased = true}});
  run(maker.EachCollective(2000));
  if (thinning == 1) run(maker.EachCollective(rank.max_bytes()), /*delays=*/true);

  Script messages(rank, rank.device());
  for (const size_t size_bytes :
       {size_t{100}, kLargestStagedMessage, kLargestStagedMessage + 1, kLargeBytes}) {
    messages.AddRing(member, size_bytes);
  }
  messages.AddRing(member, 77'777, rank.count() - 1);
  for (const Grouping grouping : {Grouping::kSections, Grouping::kNone, Grouping::kRandom}) {
    messages.Run(grouping);
    tally.receives += 3;
  }
  if (options.has_streams()) ReplayInPlace(rank, member, maker, tally);
  rank.device().MakeAsynchronous();
  run(maker.Enlarged(maker.EachCollective(1), least_bytes));

  Step("calls after the window is gone");
  Require(ncclCommWindowDeregister(member.comm, window));
  RunCalls(rank, member, Calls{LargeCall(rank, Collective::kAllReduce)});
  messages.Run(Grouping::kSections);
  DestroyAndExpect(rank, member, tally);
}

// Calls in place among staged ones, in groups of each rank's own choosing.
void CheckRandomScripts(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  const Member member = rank.Join();
  RegisterWindow(member, rank.device());
  rank.device().MakeAsynchronous();
  CallMaker maker = MakerFor(rank);
  for (int variant = 0; variant < std::max(8 / rank.options().thinning, 1); ++variant) {
    Script script(rank, rank.device(), variant);
    for (int part = 0; part < 3; ++part) {
      const int collective = (3 * variant + 4 * part) % reference::kCollectiveCount;
      script.AddCall(member, maker.Make(static_cast<Collective>(collective), kLargeBytes));
      script.AddRandom(member, 12, kLargeBytes);
    }
    script.Run(Grouping::kRandom, Streams::kAny);
  }
  rank.Destroy(member);
}

void RunInAWindow(Rank& rank, const Tally& expected, Where where = Where::current()) {
  const Member member = rank.Join();
  RegisterWindow(member, rank.device());
  RunOneOfEach(rank, member, where);
  DestroyAndExpect(rank, member, expected, where);
}

void CheckKindsOfMemory(Rank& rank) {
  Device& device = rank.device();
  if (!rank.options().has_streams()) {
    RunInAWindow(rank, {});
    return;
  }
  RunInAWindow(rank, kOneOfEach);
  rank.Barrier();
  constexpr Source kSources[kRanks] = {Source::kPieces, Source::kPlain, Source::kMemAlloc};
  device.Reallocate(kSources[rank.index()]);
  RunInAWindow(rank, kOneOfEach);

  // Rank 0 has as many pieces as can be shared, then one more.
  const size_t piece_bytes = Require(device.driver()->Granularity(device.ordinal()));
  for (const size_t pieces : {64, 65}) {
    if (rank.index() == 0) {
      device.Reallocate(Source::kPieces, kFirstPieceBytes + (pieces - 1) * piece_bytes);
    }
    const Member member = rank.Join();
    RegisterWindow(member, device);
    RunCalls(rank, member, Calls{LargeCall(rank, Collective::kAllReduce)});
    DestroyAndExpect(rank, member, {.collectives = pieces == 64 ? 1 : 0});
  }
}

// Peers map a plain registration in the background, so a slow one costs an attempt.
void RegistrationsServeInPlace(Rank& rank) {
  const Device& device = rank.device();
  for (int attempt = 0;; ++attempt) {
    const Member member = rank.Join();
    // They overlap, and the one that is left is neither the first nor the last.
    void* before = Register(member, device);
    void* left = nullptr;
    Require(ncclCommRegister(member.comm, device.memory() + 1 + rank.index(),
                             device.memory_bytes() - 100, &left));
    void* after = Register(member, device);
    Require(ncclCommDeregister(member.comm, before));
    Require(ncclCommDeregister(member.comm, after));
    absl::SleepFor(attempt * attempt * absl::Milliseconds(100));
    rank.Barrier();
    RunOneOfEach(rank, member);
    Require(ncclCommDeregister(member.comm, left));
    RunCalls(rank, member, Calls{LargeCall(rank, Collective::kAllReduce)});
    const Tally tally = DestroyAndCount(rank, member);
    if (std::ranges::count(rank.Share(tally == kOneOfEach ? 1 : 0), 0) == 0) return;
    if (attempt == 5) return ExpectTally(tally, kOneOfEach);
  }
}

void RanksMayDifferInWhatTheyRegister(Rank& rank) {
  const Device& device = rank.device();
  const Member member = rank.Join();
  for (int odd = 0; odd < kRanks; ++odd) {
    // Rank 1 is the only one that registers; the others take turns as the only one that does not.
    const bool registers = (rank.index() == odd) == (odd == 1);
    void* handle = registers ? Register(member, device) : nullptr;
    rank.Barrier();
    RunOneOfEach(rank, member);
    Require(ncclCommDeregister(member.comm, handle));
    rank.Barrier();
  }
  rank.Destroy(member);
}

// Rank 1's window ends inside the batch's second call, and before its message.
void WindowsMayDifferInSize(Rank& rank) {
  const Device& device = rank.device();
  const Member member = rank.Join();
  const size_t size_bytes = rank.index() == 1 ? 7 * kLargeBytes / 2 : device.memory_bytes();
  RegisterWindow(member, {device.memory(), size_bytes}, NCCL_WIN_STRICT_ORDERING);
  Script script(rank, device);
  script.AddCall(member, LargeCall(rank, Collective::kAllReduce));
  script.AddCall(member, LargeCall(rank, Collective::kAllReduce));
  script.AddRing(member, kLargeBytes);
  script.Run(Grouping::kSections);
  DestroyAndExpect(rank, member, {.collectives = 1, .receives = rank.index() == 1 ? 0 : 1});
}

// One buffer serves two communicators, and outlasts one of them.
void CommunicatorsMayShareABuffer(Rank& rank) {
  const Member first = rank.Join();
  const Member second = rank.Join();
  Script script(rank, rank.device());
  for (const Member* member : {&first, &second}) {
    RegisterWindow(*member, rank.device());
    script.AddCall(*member, LargeCall(rank, Collective::kAllGather));
  }
  script.Run(Grouping::kSections);
  DestroyAndExpect(rank, first, {.collectives = 1});
  RunCalls(rank, second, Calls{LargeCall(rank, Collective::kReduceScatter)});
  DestroyAndExpect(rank, second, {.collectives = 2});
}

void CheckRegistrations(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  RegistrationsServeInPlace(rank);
  RanksMayDifferInWhatTheyRegister(rank);
  WindowsMayDifferInSize(rank);
  CommunicatorsMayShareABuffer(rank);
}

enum class Change : uint8_t { kDeregister, kDeregisterAndRenew, kRenew };

// Rank 1 changes its memory under a graph and under eager calls, and says nothing to the others.
// False if the new memory is at another address, so that nothing was shown.
bool SurviveChange(Rank& rank, Change change) {
  Device& device = rank.device();
  const Member member = rank.Join();
  ncclWindow_t window = RegisterWindow(member, device);
  Script script(rank, device);
  script.AddCall(member, LargeCall(rank, Collective::kAllReduce));
  script.EndSection();  // A graph's later launches learn of a change from its first.
  script.AddCall(member, LargeCall(rank, Collective::kAlltoAll));
  script.AddRing(member, 100'000);
  script.Run(Grouping::kSections);
  rank.Barrier();
  std::optional<Graph> graph;
  if (rank.options().has_streams() && change != Change::kRenew) {
    graph.emplace(device, [&] { script.Issue(Grouping::kSections); });
    // What this replay learns of the guards must not outlast it.
    rank.Barrier();
    script.Upload();
    graph->Replay();
    script.Verify();
  }
  rank.Barrier();

  Step(absl::StrCat("a change of kind ", change));
  if (rank.index() == 1 && change != Change::kRenew) {
    Require(ncclCommWindowDeregister(member.comm, window));
  }
  const bool same_address = rank.index() != 1 || change == Change::kDeregister || device.Renew();
  if (rank.Share(same_address ? 1 : 0)[1] == 0) {
    rank.Destroy(member);
    return false;
  }
  // Whatever stood for the old window may now stand for this one.
  const Buffer spare(device.driver(), device.ordinal(), device.memory_bytes(), Source::kMemAlloc);
  RegisterWindow(member, spare.bytes());
  if (graph) {
    script.Upload();
    graph->Replay();
    script.Verify();
  }
  script.Run(Grouping::kSections);
  rank.Barrier();

  RegisterWindow(member, device);
  script.Run(Grouping::kSections);
  // The rounds before the change and the last were in place. Rank 0's receives always were.
  const int64_t in_place = graph ? 3 : 2;
  const int64_t rounds = graph ? 5 : 3;
  DestroyAndExpect(
      rank, member,
      {.collectives = 2 * in_place, .receives = rank.index() == 1 ? in_place : rounds});
  return true;
}

void CheckStaleMemory(Rank& rank) {
  for (const Source source : {Source::kMemAlloc, Source::kPlain, Source::kPieces}) {
    if (source != Source::kMemAlloc && (kOnlyMemAlloc || !rank.options().has_streams())) continue;
    rank.device().Reallocate(source);
    for (const Change change : {Change::kDeregister, Change::kDeregisterAndRenew, Change::kRenew}) {
      if (change == Change::kDeregister && source != Source::kMemAlloc) continue;
      for (int attempts = 1; !SurviveChange(rank, change); ++attempts) {
        if (attempts == 20) GiveUp("the allocator never gave the same address again");
      }
    }
  }
}

void CheckStaged(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  const Member member = rank.Join();
  ncclWindow_t window = RegisterWindow(member, rank.device());
  void* handle = Register(member, rank.device());
  RunOneOfEach(rank, member);
  Require(ncclCommDeregister(member.comm, handle));
  Require(ncclCommWindowDeregister(member.comm, window));
  Expect(DestroyAndCount(rank, member).collectives == 0, "all collectives were staged");
}

void CheckWithoutVirtualMemory(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  RunInAWindow(rank, kOneOfEach);
}

void CheckOneThread(Rank& self) {
  std::array<std::unique_ptr<Device>, kRanks> devices;
  std::array<Member, kRanks> members;
  std::array<ncclWindow_t, kRanks> windows = {};
  const auto in_a_group = [&](const auto& call) {
    Require(ncclGroupStart());
    for (const int rank : {2, 0, 1}) call(rank);
    Require(ncclGroupEnd());
  };
  const auto register_window = [&](int rank) {
    Require(ncclCommWindowRegister(members[rank].comm, devices[rank]->memory(),
                                   devices[rank]->memory_bytes(), &windows[rank],
                                   NCCL_WIN_COLL_SYMMETRIC));
  };
  std::deque<Script> scripts;
  const auto run = [&] {
    for (Script& script : scripts) script.Upload();
    in_a_group([&](int rank) { scripts[rank].Issue(Grouping::kSections); });
    for (Script& script : scripts) script.Verify();
  };
  for (int rank = 0; rank < kRanks; ++rank) {
    devices[rank] = self.MakeDevice(rank);
    devices[rank]->Reallocate(Source::kMemAlloc);
    members[rank] = {nullptr, rank, {kRanks, {{0, 1, 2}}, devices[rank]->fnuz()}};
  }

  Step("windows in the group that makes the communicator");
  const ncclUniqueId id = self.ShareId();
  in_a_group([&](int rank) {
    devices[rank]->MakeCurrent();
    Require(ncclCommInitRank(&members[rank].comm, kRanks, id, rank));
    register_window(rank);
  });
  for (int rank = 0; rank < kRanks; ++rank) {
    Script& script = scripts.emplace_back(self, *devices[rank]);
    script.AddCall(members[rank], LargeCall(self, Collective::kAllReduce));
    script.AddRing(members[rank], kLargeBytes);
  }
  run();

  Step("windows in a group of their own");
  for (int rank = 0; rank < kRanks; ++rank) {
    Expect(windows[rank] != nullptr, "the group's end has set the window");
    Require(ncclCommWindowDeregister(members[rank].comm, windows[rank]));
  }
  run();
  in_a_group(register_window);
  run();

  Step("suspending and resuming in groups");
  in_a_group([&](int rank) { Require(ncclCommSuspend(members[rank].comm, NCCL_SUSPEND_MEM)); });
  for (const Member& member : members) {
    uint64_t suspended = 0;
    Require(ncclCommMemStats(member.comm, ncclStatGpuMemSuspended, &suspended));
    Expect(suspended == 1, "the group's end has suspended the rank");
  }
  in_a_group([&](int rank) { Require(ncclCommResume(members[rank].comm)); });
  run();

  Step("signals around a ring, in a group that lists each wait first");
  in_a_group([&](int rank) {
    ncclWaitSignalDesc_t wait = {.opCnt = 1, .peer = (rank + 1) % kRanks, .sigIdx = 0, .ctx = 0};
    Require(ncclWaitSignal(1, &wait, members[rank].comm, devices[rank]->stream()));
    Require(ncclSignal((rank + 2) % kRanks, 0, 0, 0, members[rank].comm, devices[rank]->stream()));
  });
  for (const std::unique_ptr<Device>& device : devices) device->Synchronize();

  const size_t log_bytes = LogBytes();
  for (const Member& member : members) Require(ncclCommDestroy(member.comm));
  for (const Member& member : members) ExpectTally(AwaitTally(member.rank, log_bytes), {3, 3});
}

}  // namespace

void AddWindowJobs(const Options& options, std::vector<Job>& jobs) {
  const auto add = [&](std::string_view name, void (*body)(Rank&), int rank_count,
                       Launch launch) -> Job& {
    return jobs.emplace_back(
        OnWindows(MakeJob(absl::StrCat("Windows.", name), body, rank_count, launch)));
  };
  const Launch last = options.launches.back();
  // These take turns with the launches.
  size_t turn = 0;
  for (const int rank_count : options.rank_counts) {
    if (rank_count == 1 || rank_count > 8) continue;
    const Launch launch = options.launches[++turn % options.launches.size()];
    jobs.push_back(OnWindows(MakeJob("Windows.RunInPlace", CheckInPlace, rank_count, launch),
                             /*small_slots=*/options.has_streams()));
  }
  for (const Launch launch : options.launches) {
    add("AreNeverStale", CheckStaleMemory, 2, launch);
    if (!kOnlyMemAlloc) add("TakeAnyMemory", CheckKindsOfMemory, kRanks, launch);
  }
  if (options.has_streams()) {
    jobs.push_back(OnWindows(MakeJob("Windows.ServeACallThatWasIssuedBeforeTheirEnd",
                                     CheckDeregistrationAfterACall, 2, last),
                             /*small_slots=*/false));
    jobs.push_back(
        OnWindows(MakeJob("Windows.FallBackToPackets", CheckFallingBackToPackets, 2, last),
                  /*small_slots=*/false));
    jobs.back().environment.emplace_back("NCCL_MAX_CTAS", "2");
  }
  add("AndRegistrationsMayDiffer", CheckRegistrations, kRanks, last);
  add("MixWithStagedCalls", CheckRandomScripts, kRanks, options.launches.front());
  jobs.push_back(OnWindows({"Windows.LetOneThreadDriveAllRanks", CheckOneThread}));
  add("AreStagedAlone", CheckStaged, 1, last);
  if (!options.has_streams()) add("AreStagedAmongMany", CheckStaged, 9, last);
  if (options.has_streams()) {
    add("AreStagedWithP2pDisabled", CheckStaged, 2, last)
        .environment.emplace_back("NCCL_P2P_DISABLE", "1");
  }
  if (options.is_fake()) {
    add("AreStagedWithoutPeerAccess", CheckStaged, 2, last).fake = {.peer_access = false};
  }
  if (options.has_streams() && !kOnlyMemAlloc) {
    add("RunInPlaceWithCumemDisabled", CheckWithoutVirtualMemory, 2, last)
        .environment.emplace_back("NCCL_CUMEM_ENABLE", "0");
  }
  if (LaunchesProcesses(options)) {
    jobs.push_back(OnWindows(MakeHostsJob("Windows.AreStagedAcrossHosts", CheckStaged, {0, 1, 0})));
  }
}

}  // namespace rccl::test
