// Ranks that disagree, never come, or leave.
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

constexpr int kRanks = 3;

// A communicator that has done some work, so that its failing call is not its first.
ncclComm_t UsedCommunicator(Rank& rank) {
  const Member member = rank.Join();
  const reference::Call call = {.count = 100, .seed = rank.seed()};
  RunCalls(rank, member, {&call, 1});
  rank.Barrier();
  return member.comm;
}

// In each case one rank is odd. Sizes are of bytes, so that counts and sizes read the same.
void CheckMismatches(Rank& rank) {
  void* send = rank.device().memory();
  void* receive = rank.device().memory() + rank.max_bytes();
  const gpu::Stream stream = rank.device().stream();
  ncclComm_t comm = nullptr;
  bool odd = false;
  const auto begin = [&](std::string_view name, int odd_rank, bool first_call = false) {
    comm = first_call ? rank.Join().comm : UsedCommunicator(rank);
    odd = rank.index() == odd_rank;
    Step(absl::StrCat("ranks disagree about ", name));
  };
  const auto expect = [&](ncclResult_t returned, std::initializer_list<std::string_view> phrases,
                          bool may_finish = false, Where where = Where::current()) {
    ExpectFailure(rank, comm, returned, ncclInvalidUsage, phrases, may_finish, where);
  };

  begin("the count", 2, /*first_call=*/true);
  expect(ncclAllReduce(send, receive, odd ? 1235 : 1234, ncclUint8, ncclSum, comm, stream),
         {"AllReduce", "1234", "1235"});
  begin("the count, by far", 0);
  expect(ncclAllReduce(send, receive, odd ? 987 : 3'456'789, ncclUint8, ncclSum, comm, stream),
         {"987", "3456789"});
  begin("the type", 1);
  expect(
      ncclAllReduce(send, receive, 200'000, odd ? ncclUint32 : ncclFloat32, ncclSum, comm, stream),
      {"uint32", "float32"});
  begin("the operator", 2);
  expect(ncclReduceScatter(send, receive, 64, ncclFloat32, odd ? ncclMax : ncclSum, comm, stream),
         {"ReduceScatter", "max", "sum"});
  begin("the root", 1);
  expect(ncclBroadcast(send, receive, 64, ncclUint8, odd ? 1 : 2, comm, stream),
         {"Broadcast", "root 1", "root 2"});
  begin("the collective", 0);
  expect(odd ? ncclAllGather(send, receive, 64, ncclUint8, comm, stream)
             : ncclAlltoAll(send, receive, 64, ncclUint8, comm, stream),
         {"AllGather", "AlltoAll"});

  begin("what rank 0 sends to rank 2", 2);
  const size_t offsets[kRanks] = {0, 2000, 4000};
  const size_t sent[kRanks] = {1234, 1234, 1234};
  const size_t wanted[kRanks] = {odd ? size_t{1235} : 1234, 1234, 1234};
  expect(ncclAlltoAllv(send, sent, offsets, receive, wanted, offsets, ncclUint8, comm, stream),
         {"AlltoAllv", "1234", "1235", "rank 0", "rank 2"}, /*may_finish=*/!odd);

  if (rank.options().has_streams()) {
    begin("the most blocks", 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.maxCTAs = odd ? 1 : 2;
    expect(ncclAllReduceConfig(send, receive, 3'000'000, ncclUint8, ncclSum, comm, stream, &config),
           {"AllReduce"});
  }

  // Nothing of all this is left over.
  Require(ncclCommDestroy(UsedCommunicator(rank)));
}

// A rank that only sends may be done before anybody knows.
void CheckRootMismatchAcrossHosts(Rank& rank) {
  std::byte* memory = rank.device().memory();
  for (int odd = 0; odd < rank.count(); ++odd) {
    ncclComm_t comm = UsedCommunicator(rank);
    Step(absl::StrCat("rank ", odd, " alone takes itself for the root"));
    const int other = (odd + 1) % rank.count();
    const ncclResult_t returned =
        ncclBroadcast(memory, memory, 64, ncclUint8, rank.index() == odd ? odd : other, comm,
                      rank.device().stream());
    ExpectFailure(rank, comm, returned, ncclInvalidUsage,
                  {absl::StrCat("root ", odd), absl::StrCat("root ", other)}, /*may_finish=*/true);
  }
}

// The first rank sends to the last, which expects another size. The sender may be done before
// anybody knows.
void CheckMessageMismatches(Rank& rank) {
  constexpr std::pair<size_t, size_t> kSizes[] = {
      {1234, 1235},       {1235, 1234},       {1234, 234'567}, {234'567, 1234},
      {234'567, 345'678}, {345'678, 234'567}, {0, 1234},       {1234, 0}};
  constexpr size_t kRoomBytes = 400'000;
  const Device& device = rank.device();
  std::byte* mirror = device.mirror().data();
  const int last = rank.count() - 1;
  const auto mine = static_cast<std::byte>(rank.index() + 1);
  for (const auto& [sent, wanted] : kSizes) {
    ncclComm_t comm = UsedCommunicator(rank);
    std::fill_n(mirror, kRoomBytes, mine);
    device.Upload(kRoomBytes);
    device.Synchronize();
    rank.Barrier();
    Step(absl::StrCat("a send of ", sent, " bytes meets a receive of ", wanted));
    ncclResult_t returned = ncclSuccess;
    if (rank.index() == 0) {
      returned = ncclSend(device.memory(), sent, ncclUint8, last, comm, device.stream());
    } else if (rank.index() == last) {
      returned = ncclRecv(device.memory(), wanted, ncclUint8, 0, comm, device.stream());
    }
    ExpectFailure(rank, comm, returned, ncclInvalidUsage,
                  {absl::StrCat(sent), absl::StrCat(wanted), "rank 0", absl::StrCat("rank ", last)},
                  /*may_finish=*/rank.index() != last);
    device.Download(kRoomBytes);
    Expect(std::all_of(mirror + wanted, mirror + kRoomBytes,
                       [&](std::byte byte) { return byte == mine; }),
           "nothing was written past the receive's buffer");
  }
}

// Returns once this process's thread `id` has been seen asleep several times running.
void AwaitSleep(int64_t id) {
  for (int seen = 0; seen < 10;) {
    absl::SleepFor(absl::Milliseconds(5));
    std::string status;
    std::getline(std::ifstream(absl::StrCat("/proc/self/task/", id, "/stat")), status);
    seen = status.find(") S ") == std::string::npos ? 0 : seen + 1;
  }
}

void CheckAbort(Rank& rank) {
  const Device& device = rank.device();
  for (const size_t size_bytes : {size_t{8}, rank.max_bytes()}) {
    ncclComm_t comm = UsedCommunicator(rank);
    if (rank.index() == 0) {
      Step(absl::StrCat("aborting an all-reduce of ", size_bytes, " bytes that no peer joins"));
      const auto call = [&] {
        return ncclAllReduce(device.memory(), device.memory(), size_bytes, ncclUint8, ncclSum, comm,
                             device.stream());
      };
      const bool on_gpu = rank.options().has_streams();
      if (on_gpu) Require(call());
      ncclResult_t aborted = ncclInternalError;
      std::thread watchdog([&, caller = syscall(SYS_gettid)] {
        // The abort frees the communicator, so a CPU rank must be inside its call by then.
        if (on_gpu) {
          absl::SleepFor(absl::Milliseconds(50));
        } else {
          AwaitSleep(caller);
        }
        aborted = ncclCommAbort(comm);
      });
      if (!on_gpu) Expect(call() != ncclSuccess, "an aborted call fails");
      device.Synchronize();
      watchdog.join();
      ExpectResult(aborted, ncclSuccess);
    }
    rank.Barrier();
    if (rank.index() != 0) Require(ncclCommAbort(comm));
    rank.Barrier();
  }
}

// Rank 0 aborts with two calls on its stream, and only then does rank 1 make them. The second must
// not pass with whatever the first left behind.
void CheckAbortBeforeLatePeer(Rank& rank) {
  const Device& device = rank.device();
  for (const bool large : {false, true}) {
    ncclComm_t comm = UsedCommunicator(rank);
    const auto call = [&] {
      return large ? ncclAllGather(device.memory(), device.memory() + rank.max_bytes(),
                                   rank.max_bytes() / 2, ncclUint8, comm, device.stream())
                   : ncclAllReduce(device.memory(), device.memory(), 8, ncclUint8, ncclSum, comm,
                                   device.stream());
    };
    Step(absl::StrCat("two ", large ? "large" : "small", " calls, of which rank 0 gives up"));
    if (rank.index() == 0) {
      Require(call());
      Require(call());
      Require(ncclCommAbort(comm));
      device.Synchronize();
    }
    rank.Barrier();
    if (rank.index() == 1) {
      Require(call());
      call();  // May know of the failure already.
      ExpectResult(AwaitAsyncError(comm), ncclRemoteError);
      Require(ncclCommAbort(comm));
      device.Synchronize();
    }
    rank.Barrier();
  }
}

// `leaver` does its part on one communicator and exits, owing a call on another.
void CheckDeparture(Rank& rank, int leaver, bool destroys) {
  const Member finished = rank.Join();
  ncclComm_t needed = UsedCommunicator(rank);
  CallMaker maker = MakerFor(rank);
  CallMaker::Calls calls = maker.EachCollective(20'000);
  // The leaver may well be gone before the others have read this.
  calls.push_back({.collective = reference::Collective::kBroadcast, .count = 999, .root = leaver});
  RunCalls(rank, finished, calls, /*delays=*/true);
  if (rank.index() == leaver) {
    if (!destroys) rank.Leave();
    Require(ncclCommDestroy(finished.comm));
    Require(ncclCommDestroy(needed));
    rank.Leave();
  }

  rank.Barrier();
  Step(absl::StrCat("an all-reduce after rank ", leaver, " has exited"));
  const Device& device = rank.device();
  ExpectFailure(rank, needed,
                ncclAllReduce(device.memory(), device.memory(), destroys ? 200'000 : 8, ncclUint8,
                              ncclSum, needed, device.stream()),
                ncclRemoteError, {absl::StrCat("rank ", leaver)});
  // The news has spread by now, and must not have harmed this one.
  rank.Destroy(finished);
}

// The last rank sends a message and exits.
void CheckDepartureOfAPeer(Rank& rank) {
  constexpr int kLeaver = kRanks - 1;
  const Device& device = rank.device();
  const Member healthy = rank.Join();
  ncclComm_t receiving = UsedCommunicator(rank);
  ncclComm_t sending = UsedCommunicator(rank);
  Script farewell(rank, device);
  farewell.AddMessage(healthy, kLeaver, 0, 100'000);
  farewell.AddMessage(healthy, kLeaver, 1, 100);
  farewell.Run(Grouping::kNone);
  if (rank.index() == kLeaver) rank.Leave();

  rank.Barrier();
  const std::string name = absl::StrCat("rank ", kLeaver);
  Step("a receive from a rank that has exited");
  ExpectFailure(rank, receiving,
                ncclRecv(device.memory(), rank.index() == 0 ? 8 : 200'000, ncclUint8, kLeaver,
                         receiving, device.stream()),
                ncclRemoteError, {name});
  Step("a long send to a rank that has exited");
  ExpectFailure(
      rank, sending,
      ncclSend(device.memory(), 2 * rank.max_bytes(), ncclUint8, kLeaver, sending, device.stream()),
      ncclRemoteError, {name});

  // The news has spread by now, and those who are left do not need the rank.
  Script among_the_rest(rank, device);
  for (const size_t size_bytes : {100, 100'000}) {
    among_the_rest.AddMessage(healthy, 0, 1, size_bytes);
    among_the_rest.AddMessage(healthy, 1, 0, size_bytes);
  }
  among_the_rest.Run(Grouping::kSections);
  rank.Destroy(healthy);
}

}  // namespace

void ExpectFailure(Rank& rank, ncclComm_t comm, ncclResult_t returned, ncclResult_t expected,
                   std::initializer_list<std::string_view> phrases, bool may_finish, Where where) {
  const bool on_gpu = rank.options().has_streams();
  // A GPU rank may know of the failure already, and refuse the call.
  if (returned != ncclSuccess || (!on_gpu && !may_finish)) ExpectResult(returned, expected, where);
  ExpectResult(AwaitAsyncError(comm), expected, where);
  ExpectMentions(ncclGetLastError(comm), phrases, where);
  rank.Barrier();
  ExpectResult(AsyncError(comm), expected, where);
  if (on_gpu && returned == ncclSuccess && !may_finish) {
    Expect(!rank.device().Idle(), "the stream is held until the abort", where);
  }
  rank.Barrier();
  Require(ncclCommAbort(comm), where);
  rank.device().Synchronize();
  rank.Barrier();
}

void AddFailureJobs(const Options& options, std::vector<Job>& jobs) {
  for (const Launch launch : options.launches) {
    jobs.push_back(
        MakeJob("Failure.MismatchIsSpelledOutOnEveryRank", CheckMismatches, kRanks, launch));
    jobs.back().max_bytes = 4 << 20;
    jobs.push_back(MakeJob("Failure.AbortEndsAStuckCall", CheckAbort, 2, launch));
    if (!options.has_streams()) continue;
    jobs.push_back(
        MakeJob("Failure.AbortGivesALatePeerNoResult", CheckAbortBeforeLatePeer, 2, launch));
    jobs.back().max_bytes = 4 << 20;
  }
  jobs.push_back(MakeJob("Failure.MessageOfAnotherSizeIsSpelledOut", CheckMessageMismatches, kRanks,
                         options.launches.back()));
  if (!LaunchesProcesses(options)) return;
  jobs.push_back(MakeHostsJob("Failure.MessageOfAnotherSizeIsSpelledOutAcrossHosts",
                              CheckMessageMismatches, {0, 1}));
  jobs.push_back(MakeHostsJob("Failure.AnotherRootIsSpelledOutAcrossHosts",
                              CheckRootMismatchAcrossHosts, {0, 1, 2}));
  jobs.push_back(MakeHostsJob("Failure.ExitHarmsOnlyMessagesThatNeedTheRank", CheckDepartureOfAPeer,
                              {0, 1, 0}));
  jobs.back().max_bytes = 16 << 20;
  // Rank 0 makes the first communicator's id, and rank 2 the second's.
  jobs.push_back(MakeJob(
      "Failure.ExitHarmsOnlyThoseWhoNeedTheRank",
      [](Rank& rank) { CheckDeparture(rank, 0, /*destroys=*/false); }, kRanks, Launch::kProcesses));
  jobs.push_back(MakeJob(
      "Failure.DestroyHarmsOnlyThoseWhoNeedTheRank",
      [](Rank& rank) { CheckDeparture(rank, 2, /*destroys=*/true); }, kRanks, Launch::kProcesses));
}

}  // namespace rccl::test
