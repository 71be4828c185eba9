// Communicators that come from others: split, shrink and grow.
#include <unistd.h>

#include <climits>
#include <csignal>
#include <deque>
#include <memory>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/life_cycle/cases.h"
#include "tests/life_cycle/making.h"

namespace rccl::test {
namespace {

using Numbers = std::vector<int>;
constexpr int kNone = NCCL_SPLIT_NOCOLOR;

void CheckSplits(Participant& me) {
  // Ties go by the parent's order, which is not the job's.
  const std::pair<Numbers, Numbers> splits[] = {{{0, 0, 0, 0}, {5, 5, 5, 5}},
                                                {{7, INT_MAX, 7, INT_MAX}, {1, 0, 0, 1}},
                                                {{0, 0, 0, 0}, {INT_MAX, -1, INT_MIN, -1}},
                                                {{kNone, 1, 1, kNone}, {0, -2, -3, 0}},
                                                {{3, 2, 1, 0}, {0, 0, 0, 0}},
                                                {{kNone, kNone, kNone, kNone}, {0, 1, 2, 3}}};
  for (const bool blocking : {true, false}) {
    Comm parent = Join(me, blocking, {2, 0, 3, 1});
    for (const auto& [colors, keys] : splits) {
      Step(absl::StrCat("a split by colours ", absl::StrJoin(colors, ","), " and keys ",
                        absl::StrJoin(keys, ","), "; blocking: ", blocking));
      Comm child = Making::Split(me, parent, colors, keys).Make();
      me.Use(child);
      Destroy(child);
    }
    me.Use(parent);
    Destroy(parent);
  }
}

void CheckGroupedSplits(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("three splits of one parent in a group; blocking: ", blocking));
    Comm parent = Join(me, blocking);
    Making splits[] = {Making::Split(me, parent, {0, 0, 1, 1}, {0, 0, 0, 0}),
                       Making::Split(me, parent, {0, 0, 1, 1}, {1, 0, 1, 0}),
                       Making::Split(me, parent, {0, kNone, 0, 0}, {0, 0, 0, 0})};
    Require(ncclGroupStart());
    for (Making& split : splits) {
      if (const ncclResult_t result = split.Start(); blocking || result != ncclInProgress) {
        Require(result);
      }
    }
    const ncclResult_t ended = ncclGroupEnd();
    Require(Settle(parent, ended));
    for (Making& split : splits) {
      Comm child = split.Finish(ended);
      me.Use(child);
      Destroy(child);
    }
    Destroy(parent);
  }
}

// A child that may share its parent's resources still works beside it, and without it.
void CheckIndependence(Participant& me) {
  ncclConfig_t sharing = Config(true);
  sharing.splitShare = 1;
  sharing.shrinkShare = 1;
  for (const Ending ending : kEndings) {
    Step(absl::StrCat("children beside their parent, and after its ", Name(ending)));
    Comm parent = Making::Init(me, {0, 1, 2}, 0).Make(&sharing);
    Comm children[] = {Making::Split(me, parent, {0, 0, 0}, {2, 1, 0}).Make(&sharing),
                       Making::Shrink(me, parent, {0}).Make(),
                       Making::Grow(me, parent, {3}, 1).Make()};
    if (parent.handle != nullptr) me.side_lane().Start(parent, Work::kAllReduce, me.large() / 2);
    for (const Comm& child : children) me.Use(child);
    if (parent.handle != nullptr) me.side_lane().Verify(parent, Work::kAllReduce);
    me.Barrier();
    // The others may still be making this child when a rank ends its parent.
    Comm last = Making::Split(me, parent, {0, 0, 0}, {0, 0, 0}).Make();
    End(parent, ending);
    me.Use(last);
    Destroy(parent);
    Destroy(last);
    for (Comm& child : children) {
      me.Use(child);
      Destroy(child);
    }
  }
}

// Takes the ranks 0 to 2 of a job that has only one.
class OneThread {
 public:
  explicit OneThread(const Participant& me) {
    for (int index = 0; index < 3; ++index) {
      devices_.push_back(me.rank().MakeDevice(index));
      lanes_.emplace_back(*devices_.back(), 0, index);
    }
  }

  // Makes `call(index, handle)` for each member, in a group or not, and then uses the result.
  template <class Call>
  std::vector<Comm> Make(const Ranks& members, bool blocking, bool grouped, Call call) {
    std::vector<Comm> comms(lanes_.size(), Comm{nullptr, members, blocking});
    const auto accept = [&](ncclResult_t result) {
      if (blocking || result != ncclInProgress) Require(result);
    };
    if (grouped) Require(ncclGroupStart());
    for (const int index : members) {
      devices_[index]->MakeCurrent();
      accept(call(index, &comms[index].handle));
    }
    if (grouped) accept(ncclGroupEnd());
    for (const int index : members) Require(StateAfter(ncclInProgress, comms[index]));
    for (const Work work : {Work::kAllReduce, Work::kRing}) {
      for (const int index : members) lanes_[index].Prepare(Participant::kSmall);
      Require(ncclGroupStart());
      for (const int index : members) accept(lanes_[index].Enqueue(comms[index], work));
      const ncclResult_t ended = ncclGroupEnd();
      for (const int index : members) Require(Settle(comms[index], ended));
      for (const int index : members) lanes_[index].Verify(comms[index], work);
    }
    return comms;
  }

 private:
  std::vector<std::unique_ptr<Device>> devices_;
  std::deque<Lane> lanes_;
};

void CheckOneThread(Participant& me) {
  OneThread thread(me);
  for (const auto& mode : {std::pair(true, true), {false, true}, {false, false}}) {
    const bool blocking = mode.first;
    const auto make = [&](const char* name, const Ranks& members, auto call) {
      Step(absl::StrCat("one thread's ", name, "; blocking: ", blocking,
                        "; grouped: ", mode.second));
      return thread.Make(members, blocking, mode.second, call);
    };
    ncclConfig_t config = Config(blocking);
    ncclUniqueId id;
    Require(ncclGetUniqueId(&id));
    std::vector<Comm> first = make("init", {0, 1, 2}, [&](int index, ncclComm_t* handle) {
      return ncclCommInitRankConfig(handle, 3, id, index, &config);
    });
    std::vector<Comm> split = make("split", {2, 1, 0}, [&](int index, ncclComm_t* handle) {
      return ncclCommSplit(first[index].handle, 0, -index, handle, nullptr);
    });
    int excluded = 0;
    std::vector<Comm> shrunk = make("shrink", {1, 0}, [&](int index, ncclComm_t* handle) {
      return ncclCommShrink(split[index].handle, &excluded, 1, handle, nullptr,
                            NCCL_SHRINK_DEFAULT);
    });
    Require(ncclCommGetUniqueId(shrunk[0].handle, &id));
    std::vector<Comm> grown = make("grow", {1, 0, 2}, [&](int index, ncclComm_t* handle) {
      return ncclCommGrow(shrunk[index].handle, 3, &id, index == 2 ? 2 : -1, handle, &config);
    });
    for (std::vector<Comm>* comms : {&first, &split, &shrunk, &grown}) {
      for (Comm& comm : *comms) Destroy(comm);
    }
  }
}

// One parent serves all, although each rank misses the shrinks that exclude it.
void CheckEverySet(Participant& me) {
  Comm parent = Join(me);
  for (const int flags : {NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT}) {
    for (int set = 1; set < (1 << me.count()) - 1; ++set) {
      if (flags == NCCL_SHRINK_ABORT && set % 4 != 1) continue;
      Ranks excluded;
      for (int rank = me.count() - 1; rank >= 0; --rank) {
        if ((set >> rank & 1) != 0) excluded.push_back(rank);
      }
      Step(absl::StrCat("excluding ", absl::StrJoin(excluded, ","), " with flags ", flags));
      Comm child = Making::Shrink(me, parent, excluded, flags).Make();
      me.Use(child);
      Destroy(child);
    }
    if (flags == NCCL_SHRINK_DEFAULT) me.Use(parent);
    me.Barrier();
  }
  Destroy(parent);
}

// Rank 0 dies, then its successor, and so on. The first had made the id.
void CheckDeaths(Participant& me) {
  Comm comm = Join(me);
  for (int dying = 0; dying < me.count() - 1; ++dying) {
    Step(absl::StrCat("an all-reduce during which rank ", dying, " dies"));
    if (me.index() != dying) me.lane().Start(comm, Work::kAllReduce, me.large());
    me.Barrier();
    if (me.index() == dying) me.rank().Leave();
    // With the aborting shrink, the ranks do not wait to hear of it.
    const int flags = dying == 1 ? NCCL_SHRINK_ABORT : NCCL_SHRINK_DEFAULT;
    if (flags == NCCL_SHRINK_DEFAULT) ExpectResult(StateAfter(ncclSuccess, comm), ncclRemoteError);
    Comm child = Making::Shrink(me, comm, {0}, flags).Make();
    me.lane().DrainAfterLoss();
    End(comm, dying == 0 ? Ending::kDestroy : Ending::kAbort);
    comm = child;
    me.Use(comm);
  }
  Destroy(comm);
}

// Rank 0, which made the id, is stopped until the others have recovered and freed the parent.
void CheckStoppedRank(Participant& me) {
  const pid_t stopped = me.Broadcast(getpid(), 0);
  for (const int flags : {NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT}) {
    Step(absl::StrCat("shrinking a stopped rank away with flags ", flags));
    Comm parent = Join(me);
    me.Use(parent);
    me.Barrier();
    if (me.index() != 0) {
      Expect(kill(stopped, SIGSTOP) == 0, "rank 0 can be stopped");
      if (flags == NCCL_SHRINK_ABORT) me.lane().Start(parent, Work::kAllReduce, me.large());
      Comm child = Making::Shrink(me, parent, {0}, flags).Make();
      if (flags == NCCL_SHRINK_DEFAULT) Require(ncclCommFinalize(parent.handle));
      Destroy(parent);
      me.Use(child);
      Destroy(child);
      Expect(kill(stopped, SIGCONT) == 0, "rank 0 can be continued");
    }
    me.Barrier();
    Destroy(parent);
  }
}

void CheckGrowth(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("growing from one rank, losing it and taking it back; blocking: ", blocking));
    ncclConfig_t config = Config(blocking);
    Comm one = Join(me, blocking, {2});
    Comm two = Making::Grow(me, one, {0}, 2).Make(&config);
    Comm four = Making::Grow(me, two, {3, 1}, 0).Make(&config);
    Comm three = Making::Shrink(me, four, {0}).Make();
    Comm again = Making::Grow(me, three, {2}, 1, /*all_pass_id=*/true).Make(&config);
    Comm sibling = Making::Grow(me, two, {1}, 2).Make(&config);
    for (Comm* comm : {&one, &two, &four, &three, &again, &sibling}) {
      me.Use(*comm);
      Destroy(*comm);
    }
  }
}

// Only one rank errs each time, and then all make the call properly.
void CheckBadArguments(Participant& me) {
  Comm parent = Join(me, true, {0, 1, 2});
  ncclComm_t comm = parent.handle;
  ncclComm_t made = nullptr;
  const auto refused = [&](ncclResult_t result, Where where = Where::current()) {
    ExpectResult(result, ncclInvalidArgument, where);
    Expect(made == nullptr, "a refused call gives no handle", where);
  };
  ncclUniqueId id = {};
  if (me.index() == 0) {
    Step("bad splits");
    refused(ncclCommSplit(nullptr, 0, 0, &made, nullptr));
    refused(ncclCommSplit(comm, 0, 0, nullptr, nullptr));

    Step("bad shrinks");
    int two = 2;
    for (const int flags : {NCCL_SHRINK_DEFAULT, NCCL_SHRINK_ABORT}) {
      for (Ranks list : {Ranks{0}, {2, 0}, {3}, {1, -1}, {INT_MAX}, {0, 1, 2}}) {
        refused(ncclCommShrink(comm, list.data(), static_cast<int>(list.size()), &made, nullptr,
                               flags));
      }
      refused(ncclCommShrink(comm, nullptr, 1, &made, nullptr, flags));
      refused(ncclCommShrink(comm, &two, 0, &made, nullptr, flags));
      refused(ncclCommShrink(comm, &two, -1, &made, nullptr, flags));
      refused(ncclCommShrink(comm, &two, 1, nullptr, nullptr, flags));
      refused(ncclCommShrink(nullptr, &two, 1, &made, nullptr, flags));
    }
    refused(ncclCommShrink(comm, &two, 1, &made, nullptr, 2));

    Step("bad calls whose newcomm is the parent's own variable");
    refused(ncclCommShrink(comm, &two, 0, &comm, nullptr, NCCL_SHRINK_DEFAULT));
    refused(ncclCommGrow(comm, 2, &id, -1, &comm, nullptr));
    Expect(comm == parent.handle, "a refused call keeps the parent's handle");

    Step("bad grows");
    refused(ncclCommGetUniqueId(nullptr, &id));
    refused(ncclCommGetUniqueId(comm, nullptr));
    refused(ncclCommGrow(nullptr, 4, &id, 3, &made, nullptr));  // It is no id yet.
    Require(ncclCommGetUniqueId(comm, &id));
    for (const int size : {3, 2, 0, -1}) refused(ncclCommGrow(comm, size, &id, -1, &made, nullptr));
    for (const int rank : {0, 3}) refused(ncclCommGrow(comm, 4, &id, rank, &made, nullptr));
    refused(ncclCommGrow(comm, 4, &id, -1, nullptr, nullptr));
  }
  id = me.Broadcast(id, 0);
  if (me.index() == 3) {
    for (const int rank : {-1, 4}) refused(ncclCommGrow(nullptr, 4, &id, rank, &made, nullptr));
    refused(ncclCommGrow(nullptr, 4, nullptr, 3, &made, nullptr));
  }

  Step("the same calls with good arguments");
  me.Use(parent);
  Require(ncclCommGrow(comm, 4, &id, comm == nullptr ? 3 : -1, &made, nullptr));
  for (Comm child : {Comm{made, me.Everyone()}, Making::Shrink(me, parent, {2}).Make(),
                     Making::Split(me, parent, {0, 0, 0}, {0, 0, 0}).Make()}) {
    me.Use(child);
    Destroy(child);
  }
  Destroy(parent);
}

}  // namespace

void AddFamilyCases(std::vector<Case>& cases) {
  AddCase(cases, "Split.OrdersByKeyThenByRank", 4, CheckSplits).job.hosts = {0, 1, 0, 0};
  AddCase(cases, "Split.SeveralShareAGroup", 4, CheckGroupedSplits);
  AddCase(cases, "Shrink.ExcludesAnySet", 4, CheckEverySet);
  AddCase(cases, "Shrink.SurvivesOneDeathAfterAnother", 4, CheckDeaths).leaves_nothing = false;
  Case& across = AddCase(cases, "Shrink.SurvivesDeathsOnThreeHosts", 4, CheckDeaths);
  across.leaves_nothing = false;
  across.job.hosts = {0, 1, 2, 1};
  AddCase(cases, "Shrink.NeverWaitsForAStoppedRank", 3, CheckStoppedRank);
  AddCase(cases, "Grow.AddsRanksAgainAndAgain", 4, CheckGrowth).job.hosts = {0, 1, 0, 1};
  AddCase(cases, "Family.ChildrenOutliveTheirParent", 4, CheckIndependence);
  AddCase(cases, "Family.OneThreadDrivesAllRanks", 1, CheckOneThread).job.launch = Launch::kThreads;
  AddCase(cases, "Family.BadArgumentsLoseNothing", 4, CheckBadArguments);
}

}  // namespace rccl::test
