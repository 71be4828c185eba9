// What all ways of making a communicator have in common: not blocking, and configs.
#include <sys/mman.h>

#include <cstddef>
#include <cstring>
#include <iterator>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/life_cycle/cases.h"
#include "tests/life_cycle/making.h"

namespace rccl::test {
namespace {

void ExpectBusy(Participant& me, const Comm& comm) {
  ExpectResult(State(comm), ncclInProgress);
  for (const Work work : {Work::kAllReduce, Work::kSend, Work::kReceive}) {
    ExpectResult(me.lane().Enqueue(comm, work), ncclInvalidArgument);
  }
  int number = 1;
  ncclComm_t other = nullptr;
  ncclUniqueId id;
  ExpectResult(ncclCommShrink(comm.handle, &number, 1, &other, nullptr, NCCL_SHRINK_DEFAULT),
               ncclInvalidArgument);
  ExpectResult(ncclCommSplit(comm.handle, 0, 0, &other, nullptr), ncclInvalidArgument);
  ExpectResult(ncclCommGetUniqueId(comm.handle, &id), ncclInvalidArgument);
  ExpectResult(ncclCommCount(comm.handle, &number), ncclInvalidArgument);
  ExpectResult(ncclCommFinalize(comm.handle), ncclInvalidArgument);
  ExpectResult(State(comm), ncclInProgress);
}

// Rank 0 makes its call, which must not block, before any other rank does.
template <class Meanwhile>
Comm MakeWithLatePeers(Participant& me, Making& making, ncclConfig_t* config, Meanwhile meanwhile) {
  ncclResult_t returned = ncclInProgress;
  if (me.index() == 0) {
    ExpectResult(making.Start(config), ncclInProgress);
    meanwhile();
  }
  me.Barrier();
  if (me.index() != 0) returned = making.Start(config);
  making.made().blocking = false;  // Whatever the config says.
  return making.Finish(returned);
}

void CheckPending(Participant& me) {
  for (const Way way : kWays) {
    Step(absl::StrCat("misuse during a non-blocking ", Name(way)));
    Comm parent;
    Making making = Prepare(me, way, parent, /*blocking_parent=*/false);
    ncclConfig_t config = Config(false);
    me.lane().Prepare(1);
    Comm made = MakeWithLatePeers(me, making, &config, [&] {
      ExpectBusy(me, making.made());
      if (parent.handle != nullptr) ExpectBusy(me, parent);
    });
    me.Use(made, me.large());
    me.Use(parent);
    Destroy(made);
    Destroy(parent);
  }
}

void CheckGroupedInits(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("two inits in a group, which the ranks list in turn; blocking: ", blocking));
    Making inits[] = {Making::Init(me, {0, 1, 2}, 0), Making::Scalable(me, {2, 0, 1}, {1, 2})};
    ncclConfig_t config = Config(blocking);
    Require(ncclGroupStart());
    for (const int turn : {0, 1}) {
      const ncclResult_t result = inits[(turn + me.index()) % 2].Start(&config);
      if (blocking || result != ncclInProgress) Require(result);
    }
    const bool early = !blocking && me.index() == 0;
    if (!early) me.Barrier();
    const ncclResult_t ended = ncclGroupEnd();
    if (early) {
      ExpectResult(ended, ncclInProgress);
      me.Barrier();
    }
    Comm made[] = {inits[0].Finish(ended), inits[1].Finish(ended)};
    for (Comm& comm : made) {
      me.Use(comm);
      Destroy(comm);
    }
  }
}

void CheckFinalize(Participant& me) {
  Step("a non-blocking finalize whose work waits for a late peer");
  Comm comm = Join(me, /*blocking=*/false);
  if (me.index() != 0) me.Barrier();
  me.lane().Start(comm, Work::kAllReduce, me.large());
  const ncclResult_t returned = ncclCommFinalize(comm.handle);
  if (me.index() == 0) {
    ExpectResult(returned, ncclInProgress);
    me.lane().ExpectStuck();
    ExpectResult(State(comm), ncclInProgress);
    me.Barrier();
  }
  Require(Settle(comm, returned));
  me.lane().Verify(comm, Work::kAllReduce);
  ExpectResult(ncclCommFinalize(comm.handle), ncclInvalidArgument);
  ExpectResult(ncclCommRevoke(comm.handle, NCCL_REVOKE_DEFAULT), ncclInvalidArgument);
  ExpectResult(me.lane().Enqueue(comm, Work::kAllReduce), ncclInvalidUsage);
  Destroy(comm);
}

void ExpectInitFails(Participant& me, Making init, bool blocking, ncclResult_t expected) {
  ncclConfig_t config = Config(blocking);
  const ncclResult_t returned = init.Start(&config);
  Comm& comm = init.made();
  ExpectResult(Settle(comm, returned), expected);
  Expect(blocking == (comm.handle == nullptr), "only a non-blocking init leaves a handle to free");
  if (comm.handle == nullptr) return;
  me.lane().Prepare(1);
  Expect(me.lane().Enqueue(comm, Work::kAllReduce) != ncclSuccess, "the handle takes no work");
  ExpectResult(State(comm), expected);
  End(comm, me.index() == 0 ? Ending::kDestroy : Ending::kAbort);
}

void CheckFailedInits(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("both ranks claim to be rank 0; blocking: ", blocking));
    ExpectInitFails(me, Making::Init(me, {me.index(), 1 - me.index()}, 0), blocking,
                    ncclInvalidUsage);
  }
}

void CheckTimeout(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("an init whose other rank does not exist; blocking: ", blocking));
    ExpectInitFails(me, Making::Init(me, {0, 1}, 0), blocking, ncclTimeout);
  }
}

// Under NCCL_COMM_BLOCKING=0.
void CheckForcedNotToBlock(Participant& me) {
  ncclConfig_t blocking = Config(true);
  for (ncclConfig_t* config : {&blocking, static_cast<ncclConfig_t*>(nullptr)}) {
    Step(absl::StrCat("an init that is kept from blocking; with a config: ", config != nullptr));
    Making init = Making::Init(me, me.Everyone(), 0);
    Comm comm = MakeWithLatePeers(me, init, config, [] {});
    me.Use(comm);
    Destroy(comm);
  }
}

// Under NCCL_COMM_BLOCKING=1.
void CheckForcedToBlock(Participant& me) {
  for (const Way way : kWays) {
    Step(absl::StrCat("a non-blocking ", Name(way), " that is made to block"));
    Comm parent;
    Making making = Prepare(me, way, parent, /*blocking_parent=*/false);
    ncclConfig_t config = Config(false);
    if (me.index() != 0) absl::SleepFor(absl::Milliseconds(20));
    Require(making.Start(&config));
    making.made().blocking = true;
    me.Use(making.made());
    Destroy(making.made());
    Destroy(parent);
  }
}

// A split is the probe: with late peers it returns early only if its parent does not block.
void CheckInheritance(Participant& me) {
  const std::vector<int> zeros(me.count());
  for (const Way way : {Way::kSplit, Way::kShrink, Way::kGrow}) {
    for (const auto& [blocking_parent, inherits] :
         {std::pair(true, true), {true, false}, {false, true}, {false, false}}) {
      Step(absl::StrCat("the child of a ", Name(way), "; its parent blocks: ", blocking_parent,
                        "; inherits: ", inherits));
      Comm parent;
      Making making = Prepare(me, way, parent, blocking_parent);
      ncclConfig_t opposite = Config(!blocking_parent);
      Comm child = making.Make(inherits ? nullptr : &opposite);
      Making probe = Making::Split(me, child, zeros, zeros);
      const bool early = me.index() == 0 && !child.blocking;
      if (!early) me.Barrier();
      if (me.index() != 0) absl::SleepFor(absl::Milliseconds(5));
      const ncclResult_t returned = probe.Start();
      if (early) {
        ExpectResult(returned, ncclInProgress);
        me.Barrier();
      }
      Comm grandchild = probe.Finish(returned);
      for (Comm* comm : {&grandchild, &child, &parent}) Destroy(*comm);
    }
  }
}

// What a program passes that was built with the header of another release.
struct Release {
  unsigned version;
  size_t field_bytes;  // Past them lies padding, or fields that the library cannot know.
  size_t size_bytes;
};

constexpr Release kReleases[] = {
    {NCCL_VERSION(2, 14, 3), 20, 24}, {NCCL_VERSION(2, 17, 1), 40, 40},
    {NCCL_VERSION(2, 18, 5), 44, 48}, {NCCL_VERSION(2, 26, 2), 48, 48},
    {NCCL_VERSION(2, 27, 7), 72, 72}, {NCCL_VERSION(2, 28, 9), 80, 80},
    {NCCL_VERSION(2, 29, 3), 88, 88}, {NCCL_VERSION(2, 30, 4), 92, 96},
    {NCCL_VERSION(2, 30, 7), 96, 96}, {NCCL_VERSION(2, 40, 0), 116, 400}};

// The config is read-only, has garbage after its fields, and ends where its memory does.
void CheckReleases(Participant& me) {
  constexpr size_t kPage = 4096;
  void* pages = mmap(nullptr, 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) GiveUp("cannot map two pages");
  int turn = 0;
  for (const Release& release : kReleases) {
    ncclConfig_t fields = Config(false);
    fields.size = release.size_bytes;
    fields.version = release.version;
    void* config = static_cast<char*>(pages) + kPage - release.size_bytes;
    mprotect(pages, kPage, PROT_READ | PROT_WRITE);
    std::memset(pages, 0xa5, kPage);
    std::memcpy(config, &fields, release.field_bytes);
    mprotect(pages, kPage, PROT_READ);
    // Every way meets the shortest and the longest; they share out the others.
    const bool extreme = &release == kReleases || &release == std::end(kReleases) - 1;
    for (const Way way : kWays) {
      if (!extreme && way != kWays[turn % std::size(kWays)]) continue;
      Step(absl::StrCat("a ", Name(way), " with the config of release ", release.version));
      Comm parent;
      Making making = Prepare(me, way, parent, /*blocking_parent=*/false);
      Comm made = MakeWithLatePeers(me, making, static_cast<ncclConfig_t*>(config), [] {});
      me.Use(made);
      Destroy(made);
      Destroy(parent);
    }
    ++turn;
  }
  munmap(pages, 2 * kPage);
}

// Only rank 0 errs, so a call that had begun to meet the others would put it out of step.
void CheckBadConfigs(Participant& me) {
  for (const Way way : kWays) {
    Step(absl::StrCat("a ", Name(way), " with bad configs, then a good one"));
    Comm parent;
    Making making = Prepare(me, way, parent, /*blocking_parent=*/true);
    ncclConfig_t bad[] = {Config(true), Config(true), Config(true), Config(false)};
    bad[0].magic = 0;
    bad[1].size = 0;
    bad[2].splitShare = 2;
    bad[3].maxCTAs = 0;
    for (ncclConfig_t& config : bad) {
      if (me.index() != 0) break;
      ExpectResult(making.Start(&config), ncclInvalidArgument);
      Expect(making.made().handle == nullptr, "a refused call gives no handle");
    }
    Comm made = making.Make();
    me.Use(made);
    Destroy(made);
    Destroy(parent);
  }
}

void CheckScalable(Participant& me) {
  for (const Ranks& id_makers : {Ranks{2}, {0, 0}, {3, 1}, {0, 1, 2, 3}}) {
    Step(absl::StrCat("a scalable init with ", id_makers.size(), " ids"));
    Comm comm = Making::Scalable(me, {1, 3, 0, 2}, id_makers).Make();
    me.Use(comm);
    Destroy(comm);
  }
}

void CheckBadScalable(Participant& me) {
  Step("scalable inits with bad arguments");
  ncclUniqueId ids[2] = {};
  ncclComm_t comm = nullptr;
  Require(ncclGetUniqueId(&ids[0]));
  for (const auto& [size, rank, id_count] :
       {std::tuple(1, 0, 0), {1, 0, -1}, {1, 0, 2}, {0, 0, 1}, {1, 1, 1}, {1, -1, 1}}) {
    ExpectResult(ncclCommInitRankScalable(&comm, size, rank, id_count, ids, nullptr),
                 ncclInvalidArgument);
  }
  ExpectResult(ncclCommInitRankScalable(&comm, 1, 0, 1, nullptr, nullptr), ncclInvalidArgument);
  ExpectResult(ncclCommInitRankScalable(&comm, 1, 0, 1, &ids[1], nullptr), ncclInvalidArgument);
  ExpectResult(ncclCommInitRankScalable(nullptr, 1, 0, 1, ids, nullptr), ncclInvalidArgument);
  Require(ncclCommInitRankScalable(&comm, 1, 0, 1, ids, nullptr));
  Comm alone = {comm, {0}};
  me.Use(alone);
  Destroy(alone);
}

}  // namespace

void AddMakingCases(std::vector<Case>& cases) {
  AddCase(cases, "NonBlocking.PendingHandlesCanOnlyBePolled", 3, CheckPending);
  AddCase(cases, "NonBlocking.FinalizeIsPendingUntilTheWorkIsDone", 2, CheckFinalize);
  AddCase(cases, "NonBlocking.TheEnvironmentCanAskForIt", 2, CheckForcedNotToBlock)
      .job.environment = {{"NCCL_COMM_BLOCKING", "0"}};
  AddCase(cases, "NonBlocking.TheEnvironmentCanForbidIt", 3, CheckForcedToBlock).job.environment = {
      {"NCCL_COMM_BLOCKING", "1"}};
  AddCase(cases, "Init.SeveralShareAGroup", 3, CheckGroupedInits);
  AddCase(cases, "Init.DisagreementFailsOnEveryRank", 2, CheckFailedInits);
  Case& timeout = AddCase(cases, "Init.AbsentRankTimesOut", 1, CheckTimeout);
  timeout.job.environment = {{"RCCL_INIT_TIMEOUT", "0.1"}};
  timeout.leaves_nothing = false;  // The id stays open, to tell a latecomer what happened.
  AddCase(cases, "Init.ScalableTakesIdsFromSeveralProcesses", 4, CheckScalable);
  AddCase(cases, "Init.ScalableRefusesBadArguments", 1, CheckBadScalable);
  AddCase(cases, "Config.ChildInheritsUnlessGivenItsOwn", 3, CheckInheritance);
  AddCase(cases, "Config.EveryReleasesIsRead", 3, CheckReleases);
  AddCase(cases, "Config.BadOneIsRefusedAndLosesNothing", 3, CheckBadConfigs);
}

}  // namespace rccl::test
