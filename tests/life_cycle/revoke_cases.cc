// Recovery as a framework does it, under Open MPI: revoke, then split, shrink or free.
#include <cstdint>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/life_cycle/cases.h"
#include "tests/life_cycle/making.h"

namespace rccl::test {
namespace {

ncclResult_t Revoke(const Comm& comm) { return ncclCommRevoke(comm.handle, NCCL_REVOKE_DEFAULT); }

void CheckRefusals(Participant& me, bool blocking) {
  Step(absl::StrCat("bad revokes; blocking: ", blocking));
  Comm comm = Join(me, blocking);
  ExpectResult(ncclCommRevoke(nullptr, NCCL_REVOKE_DEFAULT), ncclInvalidArgument);
  for (const int flags : {1, -1}) {
    ExpectResult(ncclCommRevoke(nullptr, flags), ncclInvalidArgument);
    ExpectResult(ncclCommRevoke(comm.handle, flags), ncclInvalidArgument);
  }
  me.Use(comm);
  me.Barrier();

  Step("using a revoked communicator");
  End(comm, Ending::kRevoke);
  ExpectResult(State(comm), ncclSuccess);
  me.Barrier();
  me.lane().Prepare(1);
  for (const Work work : {Work::kAllReduce, Work::kSend, Work::kReceive, Work::kRing}) {
    ExpectResult(me.lane().Enqueue(comm, work), ncclInvalidUsage);
  }
  ExpectResult(Revoke(comm), ncclInvalidArgument);
  ExpectResult(ncclCommFinalize(comm.handle), ncclInvalidUsage);
  ExpectResult(State(comm), ncclSuccess);
  Destroy(comm);
}

void CheckSplitOfRevoked(Participant& me) {
  Step("splitting a revoked communicator, in a group");
  Comm parent = Join(me);
  End(parent, Ending::kRevoke);
  me.Barrier();
  Making split = Making::Split(me, parent, std::vector<int>(me.count()), me.Everyone());
  Require(ncclGroupStart());
  Require(split.Start());
  Comm child = split.Finish(ncclGroupEnd());
  me.Use(child, 1);
  Destroy(child);
  Destroy(parent);
}

// What the ranks are doing when they stop: always the communicator's first work.
enum class Busy : uint8_t { kIdle, kAllReducing, kAllReducingButOne, kSendingInPairs };

void GetBusy(Participant& me, const Comm& comm, Busy busy) {
  Lane& lane = me.lane();
  lane.Prepare(me.large());
  if (busy == Busy::kSendingInPairs) {
    Require(ncclGroupStart());
    Require(lane.Enqueue(comm, me.index() % 2 == 0 ? Work::kSend : Work::kReceive));
    Require(ncclGroupEnd());
  } else if (busy == Busy::kAllReducing) {
    Require(lane.Enqueue(comm, Work::kAllReduce));
  } else if (busy == Busy::kAllReducingButOne) {
    if (me.index() != me.count() - 1) {
      Require(lane.Enqueue(comm, Work::kAllReduce));
      lane.ExpectStuck();
    }
    me.Barrier();
  }
}

// The child's first call goes on the stream of the parent's last, with the same buffers, and
// nobody has waited for that stream unless the caller did.
void CheckChild(Participant& me, Making shrink) {
  Comm child = shrink.Make();
  me.Barrier();
  if (child.handle != nullptr) {
    Require(me.lane().Enqueue(child, Work::kAllReduce));
    me.lane().Verify(child, Work::kAllReduce);
  }
  me.Use(child);
  Destroy(child);
}

void CheckRecovery(Participant& me, Busy busy, bool drains, const Ranks& excluded) {
  Step(absl::StrCat("revoking amid work of kind ", busy, ", then dropping ranks ",
                    absl::StrJoin(excluded, ",")));
  Comm parent = Join(me);
  GetBusy(me, parent, busy);
  End(parent, Ending::kRevoke);
  if (drains) Require(me.lane().Drain());
  me.Barrier();
  ExpectResult(State(parent), ncclSuccess);
  if (!excluded.empty()) CheckChild(me, Making::Shrink(me, parent, excluded));
  Destroy(parent);
}

// The excluded ranks neither revoke nor abort, and yet their streams drain.
void CheckAbortingShrink(Participant& me, Busy busy, const Ranks& excluded) {
  Step(absl::StrCat("an aborting shrink amid work of kind ", busy));
  Comm parent = Join(me);
  GetBusy(me, parent, busy);
  me.Barrier();
  CheckChild(me, Making::Shrink(me, parent, excluded, NCCL_SHRINK_ABORT));
  Require(me.lane().Drain());
  Destroy(parent);
}

void CheckGenerations(Participant& me) {
  std::vector<Comm> line = {Join(me)};
  for (;;) {
    Comm& newest = line.back();
    Step(absl::StrCat("revoking a generation of ", newest.size()));
    me.Use(newest);
    me.Barrier();
    if (newest.handle != nullptr) me.lane().Start(newest, Work::kAllReduce, 1 << 16);
    me.Barrier();
    End(newest, Ending::kRevoke);
    Require(me.lane().Drain());
    if (newest.size() == 1) break;
    line.push_back(Making::Shrink(me, newest, {newest.size() / 2}).Make());
  }
  for (Comm& comm : line) Destroy(comm);
}

void CheckPeersRevoke(Participant& me, bool enqueued_first) {
  Step(absl::StrCat("only rank 0 revokes; the others have enqueued: ", enqueued_first));
  Comm comm = Join(me);
  if (me.index() != 0 && enqueued_first) me.lane().Start(comm, Work::kAllReduce, me.large());
  me.Barrier();
  if (me.index() == 0) End(comm, Ending::kRevoke);
  me.Barrier();
  if (me.index() != 0) {
    if (!enqueued_first) me.lane().Start(comm, Work::kAllReduce, Participant::kSmall);
    Require(me.lane().Drain());
    ExpectResult(StateAfter(ncclSuccess, comm), ncclRemoteError);
    End(comm, Ending::kRevoke);
  }
  me.Barrier();
  ExpectResult(State(comm), ncclSuccess);
  Destroy(comm);
}

// The last rank waits for one that leaves without revoking.
void CheckLeavingAfterARevoke(Participant& me) {
  Step("rank 0 revokes, and then the others leave");
  Comm comm = Join(me);
  if (me.index() == 0) End(comm, Ending::kRevoke);
  // Once this is made, all have heard of the revoke.
  Comm child = Making::Split(me, comm, std::vector<int>(me.count()), me.Everyone()).Make();
  Destroy(child);
  const bool waits = me.index() == me.count() - 1;
  if (waits) me.lane().Start(comm, Work::kReceive, me.large());
  me.Barrier();
  if (waits) {
    Require(me.lane().Drain());
    ExpectResult(StateAfter(ncclSuccess, comm), ncclRemoteError);
  }
  Destroy(comm);
}

// Revokes a new non-blocking communicator, and does not ask how that went.
Comm RevokedUnpolled(Participant& me) {
  Making init = Making::Init(me, me.Everyone(), 0);
  ncclConfig_t config = Config(false);
  Require(ncclGroupStart());
  if (const ncclResult_t result = init.Start(&config); result != ncclInProgress) Require(result);
  Comm comm = init.Finish(ncclGroupEnd());
  me.Barrier();
  if (const ncclResult_t result = Revoke(comm); result != ncclInProgress) Require(result);
  return comm;
}

void CheckUnpolledRevokes(Participant& me, const Ranks& excluded) {
  for (int round = 0; round < 10; ++round) {
    Step(absl::StrCat("shrinking right after a non-blocking revoke, round ", round));
    Comm parent = RevokedUnpolled(me);
    if (round % 2 == 0) me.Barrier();
    Comm child = Making::Shrink(me, parent, excluded).Make();
    if (round < 2) me.Use(child);
    Destroy(child);
    Destroy(parent);
  }
  Step("aborting right after a non-blocking revoke");
  Comm comm = RevokedUnpolled(me);
  End(comm, Ending::kAbort);
}

// Hosts have equal numbers of consecutive ranks.
void CheckAll(Participant& me, int hosts) {
  Ranks last_of_each(hosts);
  for (int host = 0; host < hosts; ++host) last_of_each[host] = (host + 1) * me.count() / hosts - 1;
  for (const bool choice : {true, false}) {
    CheckRefusals(me, /*blocking=*/choice);
    CheckPeersRevoke(me, /*enqueued_first=*/choice);
  }
  CheckSplitOfRevoked(me);
  CheckLeavingAfterARevoke(me);
  CheckRecovery(me, Busy::kIdle, /*drains=*/false, {});
  CheckRecovery(me, Busy::kAllReducing, /*drains=*/true, {});
  CheckRecovery(me, Busy::kIdle, /*drains=*/false, last_of_each);
  CheckRecovery(me, Busy::kAllReducing, /*drains=*/false, last_of_each);
  CheckRecovery(me, Busy::kAllReducingButOne, /*drains=*/true, last_of_each);
  CheckRecovery(me, Busy::kSendingInPairs, /*drains=*/true, last_of_each);
  // This leaves the hosts unequal.
  if (hosts > 1) CheckRecovery(me, Busy::kAllReducing, /*drains=*/true, {last_of_each[0]});
  CheckAbortingShrink(me, Busy::kAllReducing, last_of_each);
  CheckAbortingShrink(me, Busy::kAllReducingButOne, last_of_each);
  CheckGenerations(me);
  CheckUnpolledRevokes(me, last_of_each);
}

}  // namespace

void AddRevokeCases(const Options& options, std::vector<Case>& cases) {
  const auto add = [&](const char* name, int ranks, int hosts) -> Job& {
    Case& added = AddCase(cases, name, ranks, [hosts](Participant& me) { CheckAll(me, hosts); });
    added.under_mpi = true;
    if (options.is_fake()) {
      // A rank takes the ordinal that is its index modulo the length: devices 2, 1, 0 and 2.
      added.job.fake.device_count = 3;
      added.job.visible_devices = {{2}, {0, 1}, {0}, {2, 1, 0}};
    }
    return added.job;
  };
  add("OpenMpi.RecoveryOfTwoRanks", 2, 1);
  add("OpenMpi.RecoveryOnOneHost", 4, 1).environment = {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"}};
  add("OpenMpi.RecoveryOnTwoHosts", 4, 2).hosts = {0, 0, 1, 1};
}

}  // namespace rccl::test
