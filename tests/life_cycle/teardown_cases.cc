// Abort, revoke and destroy while peers stay away for good, or are late.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <functional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/life_cycle/cases.h"
#include "tests/life_cycle/making.h"

namespace rccl::test {
namespace {

// Runs `deed` on another thread, once `awaited` has its handle and this thread sleeps in a call.
std::jthread Watchdog(Comm& awaited, std::function<void()> deed) {
  const std::string status_path = absl::StrCat("/proc/self/task/", syscall(SYS_gettid), "/stat");
  return std::jthread([&awaited, status_path, deed = std::move(deed)] {
    for (int naps = 0; naps < 3; absl::SleepFor(absl::Milliseconds(2))) {
      if (std::atomic_ref(awaited.handle).load() == nullptr) continue;
      std::string status;
      std::getline(std::ifstream(status_path), status);
      if (absl::StrContains(status, ") S ")) ++naps;
    }
    deed();
  });
}

// Only rank 0 makes its call. `victim` is the communicator that is being made, or its parent.
void InterruptBlocking(Making& making, Comm& victim, Ending ending) {
  EndingCall call = {ending};
  std::jthread watchdog = Watchdog(making.made(), [&] { call.Make(victim.handle); });
  const ncclResult_t returned = making.Start();
  watchdog.join();
  Expect(returned != ncclSuccess && returned != ncclInProgress, "the interrupted call fails");
  Expect(making.made().handle == nullptr, "the interrupted call takes its handle back");
  call.Judge(victim);
}

void InterruptNonBlocking(Making& making, Comm& victim, Ending ending, bool from_other_thread) {
  ncclConfig_t config = Config(false);
  ExpectResult(making.Start(&config), ncclInProgress);
  // Without the pause, the work has hardly begun.
  if (from_other_thread) absl::SleepFor(absl::Milliseconds(20));
  End(victim, ending, from_other_thread);
  Comm& made = making.made();
  if (made.handle == nullptr) return;
  const ncclResult_t state = StateAfter(ncclInProgress, made);
  if (&victim != &made) Expect(state != ncclSuccess, "the child of a cancelled call has failed");
  Destroy(made);
}

void CheckDuringMaking(Participant& me, bool blocking) {
  bool from_other_thread = false;
  for (const Way way : kWays) {
    for (const bool of_parent : {false, true}) {
      for (const Ending ending : kEndings) {
        if (of_parent && (way < Way::kSplit || ending == Ending::kDestroy)) continue;
        Step(absl::StrCat(Name(ending), " during a ", Name(way), "; of the parent: ", of_parent));
        Comm parent;
        Making making = Prepare(me, way, parent, blocking);
        Comm& victim = of_parent ? parent : making.made();
        from_other_thread = !from_other_thread;
        if (me.index() == 0 && blocking) InterruptBlocking(making, victim, ending);
        if (me.index() == 0 && !blocking) {
          InterruptNonBlocking(making, victim, ending, from_other_thread);
        }
        me.Barrier();
        Destroy(parent);
      }
    }
  }
}

void CheckParentDestroyedEarly(Participant& me) {
  for (const Way way : {Way::kSplit, Way::kShrink, Way::kGrow}) {
    Step(absl::StrCat("destroying the parent of a pending ", Name(way)));
    Comm parent;
    Making making = Prepare(me, way, parent, /*blocking_parent=*/false);
    if (me.index() != 0) me.Barrier();
    const ncclResult_t returned = making.Start();
    if (me.index() == 0) {
      Destroy(parent);
      me.Barrier();
    }
    Comm child = making.Finish(returned);
    me.Use(child);
    Destroy(child);
    Destroy(parent);
  }
}

// Only rank 0 has begun the split.
void CheckShrinkCancelsSplit(Participant& me) {
  Step("an aborting shrink during a split");
  Comm parent = Join(me);
  Making split = Making::Split(me, parent, {0, 0, 0}, {0, 0, 0});
  Making shrink = Making::Shrink(me, parent, {2}, NCCL_SHRINK_ABORT);
  ncclResult_t shrunk = ncclInternalError;
  if (me.index() == 0) {
    const std::jthread watchdog = Watchdog(split.made(), [&, &board = CurrentBoard()] {
      ReportAs(board, 0);
      shrunk = shrink.Start();
    });
    Expect(split.Start() != ncclSuccess, "the split fails");
  } else {
    shrunk = shrink.Start();
  }
  Comm child = shrink.Finish(shrunk);
  if (child.handle != nullptr) Require(ncclCommFinalize(parent.handle));
  me.Use(child);
  me.Barrier();
  for (Comm* comm : {&child, &parent}) Destroy(*comm);
}

void CheckPeerAbortsSplit(Participant& me) {
  Step("a split during which rank 2 aborts the parent instead of joining");
  Comm parent = Join(me, /*blocking=*/false);
  Making split = Making::Split(me, parent, {0, NCCL_SPLIT_NOCOLOR, 0}, {0, 0, 0});
  if (me.index() != 2) ExpectResult(split.Start(), ncclInProgress);
  me.Barrier();
  if (me.index() == 2) {
    End(parent, Ending::kAbort);
  } else {
    // A rank without a colour has only the parent to ask.
    ExpectResult(StateAfter(ncclInProgress, me.index() == 0 ? split.made() : parent),
                 ncclRemoteError);
  }
  for (Comm* comm : {&split.made(), &parent}) Destroy(*comm);
}

struct Stuck {
  Work work;
  bool large;
};
// A send is larger than NCCL_BUFFSIZE, so that it cannot finish alone.
constexpr Stuck kStuck[] = {{Work::kAllReduce, false},
                            {Work::kAllReduce, true},
                            {Work::kSend, true},
                            {Work::kReceive, false},
                            {Work::kRing, true}};

// Two calls, so that one has not even begun.
void GetStuck(Participant& me, const Comm& comm, const Stuck& stuck) {
  me.lane().Start(comm, stuck.work, stuck.large ? me.large() : Participant::kSmall);
  Require(Settle(comm, me.lane().Enqueue(comm, stuck.work)));
  me.lane().ExpectStuck();
}

void CheckDuringWork(Participant& me) {
  int turn = 0;
  for (const Stuck& stuck : kStuck) {
    for (const Ending ending : {Ending::kAbort, Ending::kRevoke}) {
      Step(absl::StrCat(Name(ending), " during stuck work of kind ", stuck.work));
      Comm comm = Join(me, /*blocking=*/++turn % 3 != 0);
      if (me.index() == 0) {
        GetStuck(me, comm, stuck);
        End(comm, ending, /*from_other_thread=*/turn / 2 % 2 == 0);
        Require(me.lane().Drain());
      }
      me.Barrier();
      Destroy(comm);
    }
  }
}

void CheckDuringFinalize(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("abort during a stuck finalize; blocking: ", blocking));
    Comm comm = Join(me, blocking);
    if (me.index() == 0) {
      GetStuck(me, comm, kStuck[0]);
      if (blocking) {
        EndingCall call = {Ending::kAbort};
        std::jthread watchdog = Watchdog(comm, [&] { call.Make(comm.handle); });
        Expect(ncclCommFinalize(comm.handle) != ncclSuccess, "the finalize fails");
        watchdog.join();
        call.Judge(comm);
      } else {
        ExpectResult(ncclCommFinalize(comm.handle), ncclInProgress);
        End(comm, Ending::kAbort);
      }
      Require(me.lane().Drain());
    }
    me.Barrier();
    Destroy(comm);
  }
}

// On the CPU, a call with a null stream is what is stuck.
void InterruptCall(Participant& me, Comm& comm, Work work, Ending ending) {
  me.lane().Prepare(me.large());
  EndingCall call = {ending};
  std::jthread watchdog = Watchdog(comm, [&] { call.Make(comm.handle); });
  Expect(me.lane().Issue(comm, work, nullptr) != ncclSuccess, "the interrupted call fails");
  watchdog.join();
  call.Judge(comm);
}

void CheckDuringCall(Participant& me) {
  for (const Work work : {Work::kAllReduce, Work::kSend, Work::kReceive, Work::kRing}) {
    for (const Ending ending : kEndings) {
      Step(absl::StrCat(Name(ending), " during a stuck call of kind ", work));
      Comm comm = Join(me);
      if (me.index() == 0) InterruptCall(me, comm, work, ending);
      me.Barrier();
      Destroy(comm);
    }
  }
}

// Under a short RCCL_DESTROY_TIMEOUT. The ranks try a kind of work each, and rank 0 stays away from
// them all.
void CheckDestroyDuringWork(Participant& me) {
  Step("destroy during stuck work");
  std::vector<Comm> pairs(me.count());
  for (int rank = 1; rank < me.count(); ++rank) pairs[rank] = Join(me, rank != 2, {0, rank});
  Comm& own = pairs[me.index()];
  const auto destroy = [&] {
    End(own, Ending::kDestroy, /*from_other_thread=*/me.index() % 2 == 0);
    const absl::Time destroyed = absl::Now();
    me.lane().DrainAfterLoss();
    Expect(absl::Now() - destroyed < kPromptly, "the work ends sooner than by default");
  };
  if (me.index() == 0) {
    me.Barrier();
    for (Comm& pair : pairs) Destroy(pair);
    return;
  }
  if (me.index() <= 3) {
    GetStuck(me, own, kStuck[me.index()]);
    destroy();
  } else {
    me.lane().Prepare(Participant::kSmall);
    const Graph graph(me.rank().device(), [&] { Require(me.lane().Enqueue(own, Work::kRing)); });
    graph.Replay();
    me.lane().ExpectStuck();
    destroy();
  }
  me.Barrier();
}

void CheckDestroyBeforeLatePeer(Participant& me) {
  for (const bool blocking : {true, false}) {
    Step(absl::StrCat("destroy right after an enqueue; blocking: ", blocking));
    Comm comm = Join(me, blocking);
    me.lane().Prepare(blocking ? me.large() : Participant::kSmall);
    // The peers come only once rank 0 has destroyed its end.
    if (me.index() != 0) me.Barrier();
    for (const Work work : {Work::kAllReduce, Work::kRing}) {
      Require(Settle(comm, me.lane().Enqueue(comm, work)));
    }
    Destroy(comm);
    if (me.index() == 0) me.Barrier();
    for (const Work work : {Work::kAllReduce, Work::kRing}) me.lane().Verify(comm, work);
  }
}

void CheckWithLiveGraph(Participant& me) {
  for (const Ending ending : kEndings) {
    for (const bool stuck : {false, true}) {
      if (stuck && ending == Ending::kDestroy) continue;  // CheckDestroyDuringWork has that.
      Step(absl::StrCat(Name(ending), " with a graph alive; a replay is stuck: ", stuck));
      Comm comm = Join(me);
      me.lane().Prepare(stuck ? me.large() : Participant::kSmall);
      const Graph graph(me.rank().device(), [&] {
        Require(me.lane().Enqueue(comm, Work::kAllReduce));
        Require(me.lane().Enqueue(comm, Work::kRing));
      });
      graph.Replay();
      for (const Work work : {Work::kAllReduce, Work::kRing}) me.lane().Verify(comm, work);
      me.Barrier();
      if (me.index() == 0) {
        if (stuck) {
          graph.Replay();
          me.lane().ExpectStuck();
        }
        End(comm, ending, /*from_other_thread=*/stuck);
        Require(me.lane().Drain());
      }
      me.Barrier();
      Destroy(comm);
    }
  }
}

// Freeing GPU memory waits for every kernel, and this one waits until the calls have returned.
void CheckBesideStuckCommunicator(Participant& me) {
  Comm bystander = Join(me);
  Comm comms[] = {Join(me), Join(me), Join(me)};
  if (me.index() == 0) {
    me.side_lane().Start(bystander, Work::kAllReduce, me.large());
    for (const Ending ending : kEndings) {
      Step(absl::StrCat(Name(ending), " while another communicator's work is stuck"));
      Comm& comm = comms[static_cast<int>(ending)];
      if (ending != Ending::kDestroy) GetStuck(me, comm, kStuck[0]);
      End(comm, ending, /*from_other_thread=*/true);
      Require(me.lane().Drain());
      me.side_lane().ExpectStuck();
    }
  }
  me.Barrier();
  Step("finishing the work that was stuck");
  if (me.index() != 0) me.side_lane().Start(bystander, Work::kAllReduce, me.large());
  me.side_lane().Verify(bystander, Work::kAllReduce);
  me.Use(bystander);
  for (Comm& comm : comms) Destroy(comm);
  Destroy(bystander);
}

// What rank 0 aborts is behind another communicator's work on its stream, and that stays stuck
// until rank 1 has heard of the abort.
void CheckAbortIsHeard(Participant& me) {
  Step("aborting work that is queued behind stuck work");
  Comm stuck = Join(me);
  Comm aborted = Join(me);
  if (me.index() == 0) {
    me.lane().Start(stuck, Work::kAllReduce, me.large());
    Require(me.lane().Enqueue(aborted, Work::kRing));
  } else {
    me.lane().Start(aborted, Work::kRing, me.large());
  }
  me.Barrier();
  if (me.index() == 1) ExpectResult(StateAfter(ncclSuccess, aborted), ncclRemoteError);
  End(aborted, Ending::kAbort);
  if (me.index() == 1) {
    me.lane().DrainAfterLoss();
    me.lane().Start(stuck, Work::kAllReduce, me.large());
  }
  me.lane().Verify(stuck, Work::kAllReduce);
  Destroy(stuck);
}

}  // namespace

void AddTeardownCases(const Options& options, std::vector<Case>& cases) {
  const auto add = [&](const char* name, int ranks, void (*body)(Participant&)) -> Case& {
    Case& added = AddCase(cases, absl::StrCat("Teardown.", name), ranks, body);
    added.job.environment = {{"NCCL_BUFFSIZE", "64K"}, {"RCCL_DESTROY_TIMEOUT", "inf"}};
    return added;
  };
  // An id whose ranks have not all come stays open.
  add("InterruptsBlockingMaking", 3, [](Participant& me) {
    CheckDuringMaking(me, true);
  }).leaves_nothing = false;
  add("InterruptsNonBlockingMaking", 3, [](Participant& me) {
    CheckDuringMaking(me, false);
  }).leaves_nothing = false;
  add("DestroyingTheParentCancelsNothing", 3, CheckParentDestroyedEarly);
  add("AbortingShrinkCancelsASplit", 3, CheckShrinkCancelsSplit);
  add("FailsTheSplitOfPeers", 3, CheckPeerAbortsSplit);
  add("InterruptsStuckWork", 2, CheckDuringWork);
  add("InterruptsStuckWorkBetweenHosts", 2, CheckDuringWork).job.hosts = {0, 1};
  add("InterruptsFinalize", 2, CheckDuringFinalize);
  // The fifth rank replays a graph.
  add("DestroyGivesUpOnAnAbsentPeer", options.platform == Platform::kCpu ? 4 : 5,
      CheckDestroyDuringWork)
      .job.environment.emplace_back("RCCL_DESTROY_TIMEOUT", "0.6");
  add("DestroyLetsALatePeerFinish", 3, CheckDestroyBeforeLatePeer).job.hosts = {0, 0, 1};
  add("IgnoresAnotherCommunicatorsStuckWork", 2, CheckBesideStuckCommunicator);
  add("AbortIsHeardPastStuckWork", 2, CheckAbortIsHeard);
  add("AbortIsHeardPastStuckWorkBetweenHosts", 2, CheckAbortIsHeard).job.hosts = {0, 1};
  if (options.platform == Platform::kCpu) {
    add("InterruptsACallWithoutAStream", 2, CheckDuringCall);
  } else {
    add("IgnoresLiveGraphs", 2, CheckWithLiveGraph);
  }
}

}  // namespace rccl::test
