// Groups: when their calls start, what a failure does to them, and one thread with several ranks.
#include <array>
#include <deque>
#include <memory>
#include <string_view>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Collective;

constexpr int kRanks = 3;

void OnlyTheOutermostEndLaunches(Rank& rank, const Member& member, CallMaker& maker) {
  Batch batch(rank.device());
  const int previous = (member.rank + kRanks - 1) % kRanks;
  batch.AddSend(member, {member.rank, (member.rank + 1) % kRanks, 70'000, rank.seed()});
  for (const Call& call : maker.EachCollective(30'000)) batch.Add(member, call);
  batch.AddReceive(member, {previous, member.rank, 70'000, rank.seed()});
  batch.Upload();
  Require(ncclGroupStart());
  batch.Issue(0);
  Require(ncclGroupStart());
  for (size_t index = 1; index < batch.size(); ++index) batch.Issue(index);
  Require(ncclGroupEnd());
  batch.VerifyUntouched();
  Require(ncclGroupEnd());
  batch.Verify();
}

// On one communicator, grouping is each rank's own affair.
void RanksMayGroupDifferently(Rank& rank, const Member& member, CallMaker& maker) {
  Batch batch(rank.device());
  for (int repeat = 0; repeat < 3; ++repeat) {
    for (const Call& call : maker.EachCollective(3000)) batch.Add(member, call);
  }
  batch.Upload();
  const size_t group_size = 1 + 13 * rank.index();
  for (size_t index = 0; index < batch.size(); ++index) {
    if (index % group_size == 0) Require(ncclGroupStart());
    batch.Issue(index);
    if ((index + 1) % group_size == 0 || index + 1 == batch.size()) Require(ncclGroupEnd());
  }
  batch.Verify();
}

void CommunicatorsMayComeInAnyOrder(Rank& rank, const Member& member, CallMaker& maker) {
  rank.Barrier();
  const Member second = rank.Join();
  rank.Barrier();
  const std::array members = {member, second, rank.Join()};
  constexpr size_t kCallsEach = 3;
  Batch batch(rank.device());
  for (const Member& each : members) {
    batch.Add(each, maker.Make(Collective::kAllReduce, 100));
    batch.Add(each, maker.Make(Collective::kAlltoAll, 70'000));
    batch.Add(each, maker.Make(Collective::kReduceScatter, 20'000));
  }
  for (size_t round = 0; round < 3; ++round, batch.NextRound()) {
    batch.Upload();
    Require(ncclGroupStart());
    for (size_t call = 0; call < kCallsEach; ++call) {
      for (size_t i = 0; i < members.size(); ++i) {
        batch.Issue((i + round + rank.index()) % members.size() * kCallsEach + call);
      }
    }
    Require(ncclGroupEnd());
    batch.Verify();
  }

  Script script(rank, rank.device());
  for (int section = 0; section < 3; ++section) {
    for (const Member& each : members) script.AddRandom(each, 12, rank.max_bytes() / 12);
    script.EndSection();
  }
  script.Run(Grouping::kSections);
  script.Run(Grouping::kSections, Streams::kAny);
  rank.Destroy(members[1]);
  rank.Destroy(members[2]);
}

// The inputs come on one stream, and the results are read behind only one: each way round.
void StreamsWaitForEachOther(Rank& rank, const Member& member, CallMaker& maker) {
  Batch batch(rank.device());
  batch.Add(member, maker.Make(Collective::kAllGather, rank.max_bytes() / 2));
  batch.Add(member, maker.Make(Collective::kAllReduce, rank.max_bytes() / 2));
  for (int round = 0; round < 4; ++round, batch.NextRound()) {
    batch.Upload(round % 2);
    Require(ncclGroupStart());
    batch.Issue(0, 0);
    batch.Issue(1, 1);
    Require(ncclGroupEnd());
    batch.Verify(round / 2);
    rank.device().SynchronizeAll();
  }
}

// Only one rank has the failed group: the calls that follow show that none of it was counted.
void AFailedCallDropsItsGroup(Rank& rank, const Member& member, CallMaker& maker) {
  Batch batch(rank.device());
  batch.Add(member, {.count = 100, .seed = rank.seed()});
  batch.Upload();
  if (rank.index() == 1) {
    Require(ncclGroupStart());
    batch.Issue(0);
    Require(ncclGroupStart());
    Step("a bad root in a nested group");
    ExpectResult(ncclBcast(rank.device().memory(), 1, ncclInt8, rank.count(), member.comm,
                           rank.device().stream()),
                 ncclInvalidArgument);
    ncclGroupEnd();  // Whether an inner end reports the failure is open.
    ExpectResult(ncclGroupEnd(), ncclInvalidArgument);
  }
  batch.VerifyUntouched();
  OnlyTheOutermostEndLaunches(rank, member, maker);
}

// Rank 1 has each of these groups, with a good send and a good receive in it. Were either counted,
// the messages that follow would not meet their own receives.
void ABadMessageDropsItsGroup(Rank& rank, const Member& member) {
  const Device& device = rank.device();
  std::byte* spare = device.memory() + rank.max_bytes();
  const auto send = [&](size_t count, int peer) {
    return ncclSend(spare, count, ncclUint8, peer, member.comm, device.stream());
  };
  const auto receive = [&](size_t count, int peer) {
    return ncclRecv(spare + 256, count, ncclUint8, peer, member.comm, device.stream());
  };
  const auto drop = [&](std::string_view name, ncclResult_t expected, const auto& mistake) {
    if (rank.index() == 1) {
      Batch batch(device);
      batch.AddSend(member, {1, 2, 100, rank.seed()});
      batch.AddReceive(member, {0, 1, 100, rank.seed()});
      batch.AddSend(member, {1, 1, 100, rank.seed()});
      batch.AddReceive(member, {1, 1, 100, rank.seed()});
      batch.Upload();
      Require(ncclGroupStart());
      batch.IssueAll();
      Step(name);
      mistake();
      ExpectResult(ncclGroupEnd(), expected);
      batch.VerifyUntouched();
    }
    Script script(rank, device);
    script.AddRing(member, 200);
    script.AddRing(member, 300, /*distance=*/0);
    script.Run(Grouping::kSections);
  };
  drop("a bad peer", ncclInvalidArgument,
       [&] { ExpectResult(send(1, kRanks), ncclInvalidArgument); });
  // Whether the call or only the end reports these is open.
  drop("a send to itself with no receive", ncclInvalidUsage, [&] { send(1, 1); });
  drop("a receive from itself with no send", ncclInvalidUsage, [&] { receive(0, 1); });
  drop("a send to itself of another size than its receive", ncclInvalidUsage, [&] {
    send(8, 1);
    receive(9, 1);
  });

  Step("a message to itself outside a group");
  ExpectResult(send(1, rank.index()), ncclInvalidUsage);
  ExpectResult(receive(1, rank.index()), ncclInvalidUsage);
}

void FinalizeAndDestroyFollowTheGroupsCalls(Rank& rank) {
  rank.Barrier();
  const Member member = rank.Join();
  Batch batch(rank.device());
  batch.Add(member, {.count = 100, .seed = rank.seed()});
  batch.Upload();
  Require(ncclGroupStart());
  batch.Issue(0);
  Require(ncclCommFinalize(member.comm));
  Require(ncclCommDestroy(member.comm));
  Require(ncclGroupEnd());
  batch.Verify();
  int count = 0;
  ExpectResult(ncclCommCount(member.comm, &count), ncclInvalidArgument);
  rank.Barrier();
}

void CheckGroups(Rank& rank) {
  Step("empty and unbalanced groups");
  ExpectResult(ncclGroupEnd(), ncclInvalidUsage);
  Require(ncclGroupStart());
  Require(ncclGroupEnd());
  ExpectResult(ncclGroupEnd(), ncclInvalidUsage);

  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  OnlyTheOutermostEndLaunches(rank, member, maker);
  RanksMayGroupDifferently(rank, member, maker);
  CommunicatorsMayComeInAnyOrder(rank, member, maker);
  FinalizeAndDestroyFollowTheGroupsCalls(rank);
  ABadMessageDropsItsGroup(rank, member);
  AFailedCallDropsItsGroup(rank, member, maker);
  rank.device().MakeAsynchronous();
  StreamsWaitForEachOther(rank, member, maker);
  if (!rank.options().has_streams()) {
    CommunicatorsMayComeInAnyOrder(rank, member, maker);
    FinalizeAndDestroyFollowTheGroupsCalls(rank);
    ABadMessageDropsItsGroup(rank, member);
  }
  rank.Destroy(member);
}

using Devices = std::array<std::unique_ptr<Device>, kRanks>;
using Comms = std::array<ncclComm_t, kRanks>;

// Runs calls on all ranks from this thread, then destroys them one after another.
void DriveAll(const Rank& self, const Devices& devices, const Comms& comms, CallMaker& maker,
              size_t size_bytes) {
  std::array<Member, kRanks> members;
  std::deque<Batch> batches;
  const CallMaker::Calls calls = maker.EachCollective(size_bytes);
  for (int rank = 0; rank < kRanks; ++rank) {
    int reported = -1;
    Require(ncclCommUserRank(comms[rank], &reported));
    Expect(reported == rank, "comms[i] is rank i");
    Require(ncclCommCuDevice(comms[rank], &reported));
    Expect(devices[rank]->driver() == nullptr || reported == devices[rank]->ordinal(),
           "the rank is on its device");
    members[rank] = {comms[rank], rank, {kRanks, {{0, 1, 2}}, devices[rank]->fnuz()}};
    Batch& batch = batches.emplace_back(*devices[rank]);
    for (const Call& call : calls) batch.Add(members[rank], call);
  }

  // A group for each call.
  for (Batch& batch : batches) batch.Upload();
  for (size_t index = 0; index < calls.size(); ++index) {
    Require(ncclGroupStart());
    for (size_t i = 0; i < kRanks; ++i) batches[(i + index) % kRanks].Issue(index);
    Require(ncclGroupEnd());
  }
  for (Batch& batch : batches) batch.Verify();

  // One group, rank by rank.
  for (Batch& batch : batches) batch.NextRound();
  for (Batch& batch : batches) batch.Upload();
  Require(ncclGroupStart());
  for (Batch& batch : batches) batch.IssueAll();
  Require(ncclGroupEnd());
  for (Batch& batch : batches) batch.Verify();

  // Messages among collectives, in one group.
  std::deque<Script> scripts;
  for (int rank = 0; rank < kRanks; ++rank) {
    Script& script = scripts.emplace_back(self, *devices[rank]);
    script.AddRing(members[rank], 2 * size_bytes);
    script.AddRandom(members[rank], 30, size_bytes);
    script.Upload();
  }
  Require(ncclGroupStart());
  for (const int rank : {1, 2, 0}) scripts[rank].Issue(Grouping::kSections);
  Require(ncclGroupEnd());
  for (Script& script : scripts) script.Verify();

  Step("destroying the ranks in turn");
  for (ncclComm_t comm : comms) Require(ncclCommDestroy(comm));
}

void CheckOneThread(Rank& self) {
  Devices devices;
  std::array<int, kRanks> ordinals = {};
  for (int rank = 0; rank < kRanks; ++rank) {
    devices[rank] = self.MakeDevice(rank);
    ordinals[rank] = devices[rank]->ordinal();
  }
  CallMaker maker(self.seed(), kRanks, self.max_bytes(), 1);
  Comms comms = {};

  Step("ncclCommInitAll");
  const bool default_devices = self.options().platform != Platform::kGpu;
  Require(ncclCommInitAll(comms.data(), kRanks, default_devices ? nullptr : ordinals.data()));
  DriveAll(self, devices, comms, maker, self.max_bytes() / 9);

  std::swap(devices[0], devices[2]);
  std::swap(ordinals[0], ordinals[2]);
  if (self.options().has_streams()) {
    Step("ncclCommInitAll with a list of devices");
    Require(ncclCommInitAll(comms.data(), kRanks, ordinals.data()));
    DriveAll(self, devices, comms, maker, 100);
  }

  Step("ncclCommInitRank in a group");
  const ncclUniqueId id = self.ShareId();
  Require(ncclGroupStart());
  for (const int rank : {2, 0, 1}) {
    devices[rank]->MakeCurrent();
    Require(ncclCommInitRank(&comms[rank], kRanks, id, rank));
  }
  Require(ncclGroupEnd());
  for (const std::unique_ptr<Device>& device : devices) device->MakeAsynchronous();
  DriveAll(self, devices, comms, maker, 5000);
}

}  // namespace

void AddGroupJobs(const Options& options, std::vector<Job>& jobs) {
  for (const Launch launch : options.launches) {
    jobs.push_back(MakeJob("Groups.LaunchTogether", CheckGroups, kRanks, launch));
  }
  jobs.push_back({"Groups.LetOneThreadDriveAllRanks", CheckOneThread});
  jobs.push_back({.name = "Groups.LetOneThreadDriveAllRanksSmallSlots",
                  .body = CheckOneThread,
                  .environment = {{"NCCL_BUFFSIZE", "4096"}},
                  .max_bytes = 256 << 10});
}

}  // namespace rccl::test
