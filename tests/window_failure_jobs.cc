// A peer may write registered buffers, so here it must not: after a revoke, and in a mismatch.
#include <algorithm>
#include <functional>
#include <initializer_list>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/suites.h"
#include "tests/windows.h"

namespace rccl::test {
namespace {

using reference::Collective;

// The communicator has run a call in place, so each rank has the others' buffers mapped.
Member JoinAndWarmUp(Rank& rank, ncclWindow_t* window = nullptr) {
  const Member member = rank.Join();
  ncclWindow_t made = RegisterWindow(member, rank.device());
  if (window != nullptr) *window = made;
  const reference::Call call = LargeCall(rank, Collective::kAllReduce);
  RunCalls(rank, member, {&call, 1});
  rank.Barrier();
  return member;
}

// Rank 0 gives up a call and puts its buffers to another use. Only then does rank 1 make the call.
void OutliveLatePeer(Rank& rank, bool revokes,
                     const std::function<void(const Member&, Batch&)>& add_call) {
  const Device& device = rank.device();
  const Member member = JoinAndWarmUp(rank);
  Batch batch(device);
  add_call(member, batch);
  if (rank.index() == 0) {
    batch.Issue(0);
    // Long enough for the call to have told its peer where the buffers are, nearly always.
    absl::SleepFor(absl::Milliseconds(30));
    Expect(!device.Idle(), "the call waits for its peer");
    Require(revokes ? ncclCommRevoke(member.comm, NCCL_REVOKE_DEFAULT)
                    : ncclCommAbort(member.comm));
    device.Synchronize();
  }
  batch.Upload();
  device.Synchronize();
  rank.Barrier();
  if (rank.index() == 1) {
    const ncclResult_t returned = batch.TryIssue(0);
    if (returned != ncclSuccess) ExpectResult(returned, ncclRemoteError);
    ExpectResult(AwaitAsyncError(member.comm), ncclRemoteError);
    Require(ncclCommAbort(member.comm));
    device.Synchronize();
  }
  rank.Barrier();
  if (rank.index() == 0) {
    batch.VerifyUntouched();
    if (revokes) Require(ncclCommDestroy(member.comm));
  }
  rank.Barrier();
}

void CheckLatePeer(Rank& rank) {
  rank.device().Reallocate(Source::kMemAlloc);
  if (rank.index() == 0) rank.device().MakeAsynchronous();
  for (const bool revokes : {true, false}) {
    for (const Collective collective :
         {Collective::kAllReduce, revokes ? Collective::kBroadcast : Collective::kAllGather}) {
      OutliveLatePeer(rank, revokes, [&](const Member& member, Batch& batch) {
        batch.Add(member, LargeCall(rank, collective, /*root=*/1));
      });
    }
    OutliveLatePeer(rank, revokes, [&](const Member& member, Batch& batch) {
      const Message message = {.from = 1, .to = 0, .size_bytes = kLargeBytes, .seed = rank.seed()};
      rank.index() == 0 ? batch.AddReceive(member, message) : batch.AddSend(member, message);
    });
  }
}

// Each rank's memory is full of a byte of its own, which its own copies leave as it is.
void CheckMismatches(Rank& rank) {
  Device& device = rank.device();
  device.Reallocate(Source::kMemAlloc);
  constexpr size_t kRoomBytes = 6 * kLargeBytes;
  std::byte* send = device.memory();
  std::byte* receive = send + kRoomBytes / 2;
  std::byte* mirror = device.mirror().data();
  const gpu::Stream stream = device.stream();
  const bool odd = rank.index() == 1;
  const auto mine = static_cast<std::byte>(rank.index() + 1);
  const auto disagree = [&](std::string_view name, std::initializer_list<std::string_view> phrases,
                            const std::function<ncclResult_t(ncclComm_t)>& call,
                            bool may_finish = false, Where where = Where::current()) {
    ncclComm_t comm = JoinAndWarmUp(rank).comm;
    std::fill_n(mirror, kRoomBytes, mine);
    device.Upload(kRoomBytes);
    device.Synchronize();
    rank.Barrier();
    Step(absl::StrCat("ranks disagree about ", name));
    ExpectFailure(rank, comm, call(comm), ncclInvalidUsage, phrases, may_finish, where);
    device.Download(kRoomBytes);
    Expect(std::count(mirror, mirror + kRoomBytes, mine) == kRoomBytes,
           "nothing of the peer's has reached this rank's buffers", where);
  };

  disagree("the count", {"AllReduce", "300000", "300001"}, [&](ncclComm_t comm) {
    return ncclAllReduce(send, receive, odd ? 300'001 : 300'000, ncclUint8, ncclSum, comm, stream);
  });
  disagree("the count, by far", {"987", "300000"}, [&](ncclComm_t comm) {
    return ncclAllGather(send, receive, odd ? 987 : 300'000, ncclUint8, comm, stream);
  });
  disagree("the collective", {"AllGather", "AlltoAll"}, [&](ncclComm_t comm) {
    return odd ? ncclAllGather(send, receive, 300'000, ncclUint8, comm, stream)
               : ncclAlltoAll(send, receive, 300'000, ncclUint8, comm, stream);
  });
  disagree("the root", {"root 0", "root 1"}, [&](ncclComm_t comm) {
    return ncclBroadcast(send, receive, 300'000, ncclUint8, rank.index(), comm, stream);
  });
  disagree("what each sends to the other", {"AlltoAllv", "200000", "200001"}, [&](ncclComm_t comm) {
    const size_t offsets[] = {0, 300'000};
    const size_t sent[] = {odd ? size_t{200'001} : 8, odd ? size_t{8} : 200'001};
    const size_t wanted[] = {odd ? size_t{200'000} : 8, odd ? size_t{8} : 200'000};
    return ncclAlltoAllv(send, sent, offsets, receive, wanted, offsets, ncclUint8, comm, stream);
  });
  for (const size_t room : {size_t{200'000}, size_t{0}}) {
    // Rank 1 alone can see it, and comes first.
    disagree("what only one sends to the other", {"AlltoAllv", "200001"}, [&](ncclComm_t comm) {
      const size_t offsets[] = {0, 300'000};
      const size_t sent[] = {0, odd ? 0 : size_t{200'001}};
      const size_t wanted[] = {odd ? room : 0, 0};
      if (!odd) absl::SleepFor(absl::Milliseconds(20));
      return ncclAlltoAllv(send, sent, offsets, receive, wanted, offsets, ncclUint8, comm, stream);
    });
  }
  disagree(
      "a message's size", {"200000", "200001"},
      [&](ncclComm_t comm) {
        return odd ? ncclSend(send, 200'001, ncclUint8, 0, comm, stream)
                   : ncclRecv(receive, 200'000, ncclUint8, 1, comm, stream);
      },
      /*may_finish=*/odd);
}

// As a framework does it: deregister, and only then abort.
void CheckDeadPeer(Rank& rank) {
  constexpr int kLeaver = 2;
  Device& device = rank.device();
  device.Reallocate(Source::kMemAlloc);
  ncclComm_t idle = rank.Join().comm;
  ncclWindow_t window = nullptr;
  const Member member = JoinAndWarmUp(rank, &window);
  void* handle = Register(member, device);
  rank.Barrier();
  if (rank.index() == kLeaver) rank.Leave();

  rank.Barrier();
  Step("a window that needs a rank that has exited");
  ncclWindow_t unmade = nullptr;
  ExpectResult(ncclCommWindowRegister(idle, device.memory(), 4096, &unmade, 0), ncclRemoteError);
  Expect(unmade == nullptr, "a failed registration gives no window");
  rank.Barrier();
  Require(ncclCommAbort(idle));

  Batch batch(device);
  batch.Add(member, LargeCall(rank, Collective::kAllReduce));
  const ncclResult_t returned = batch.TryIssue(0);
  ExpectResult(AwaitAsyncError(member.comm), ncclRemoteError);
  Step("deregistering on a failed communicator");
  const absl::Time start = absl::Now();
  Require(ncclCommDeregister(member.comm, handle));
  Require(ncclCommWindowDeregister(member.comm, window));
  // Far more than the library's second for each, yet less than any of its timeouts.
  Expect(absl::Now() - start < absl::Seconds(4), "the deregistrations wait for nobody");
  ExpectFailure(rank, member.comm, returned, ncclRemoteError, {absl::StrCat("rank ", kLeaver)});
}

}  // namespace

void AddWindowFailureJobs(const Options& options, std::vector<Job>& jobs) {
  for (const Launch launch : options.launches) {
    jobs.push_back(OnWindows(MakeJob("Windows.AreSafeFromALatePeer", CheckLatePeer, 2, launch)));
  }
  jobs.push_back(OnWindows(
      MakeJob("Windows.AreUntouchedInAMismatch", CheckMismatches, 2, options.launches.back())));
  if (!LaunchesProcesses(options)) return;
  jobs.push_back(OnWindows(
      MakeJob("Windows.AreDeregisteredWithoutPeers", CheckDeadPeer, 3, Launch::kProcesses)));
}

}  // namespace rccl::test
