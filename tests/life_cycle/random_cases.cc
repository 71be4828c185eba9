// Random sequences of everything that can happen to a communicator.
#include <algorithm>
#include <cstdint>
#include <iterator>
#include <list>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/life_cycle/cases.h"
#include "tests/life_cycle/making.h"
#include "tests/reference/samples.h"

namespace rccl::test {
namespace {

// Every rank draws the same numbers and knows every communicator, so all take the same steps, each
// doing its own part. They meet outside the library only to share an id, and before a step that
// could cut short what a slower rank is still finishing.
class Sequence {
 public:
  explicit Sequence(Participant& me) : me_(me) {}

  void Run(int steps) {
    while (step_ < steps) {
      if (live_.empty() || (live_.size() < kMostLive && Below(7) == 0)) {
        Init();
      } else {
        TakeStep(*std::next(live_.begin(), Below(static_cast<int>(live_.size()))));
      }
      live_.remove_if(
          [](const Live& live) { return live.gone.size() == live.comm.members.size(); });
    }
    for (Live& live : live_) Free(live);
  }

 private:
  static constexpr size_t kMostLive = 5;

  struct Live {
    Comm comm;
    bool revoked = false;  // By all that still have it.
    Ranks gone = {};       // Those of its ranks that have freed it.
  };

  int Below(int limit) {
    return static_cast<int>(reference::Mix(me_.rank().seed(), ++draws_) % limit);
  }
  bool Flip() { return Below(2) == 0; }

  // One number for each rank of the job.
  std::vector<int> EachBelow(int limit) {
    std::vector<int> numbers(me_.count());
    for (int& number : numbers) number = Below(limit);
    return numbers;
  }
  int OwnBelow(int limit) { return EachBelow(limit)[me_.index()]; }

  // At least `least` of `ranks`, in any order.
  Ranks Some(Ranks ranks, int least) {
    const int size = static_cast<int>(ranks.size());
    for (int i = 1; i < size; ++i) std::swap(ranks[i], ranks[Below(i + 1)]);
    const int kept = least + Below(size - least + 1);
    ranks.resize(kept);
    return ranks;
  }

  size_t AnyCount() { return Below(4) == 0 ? 20'000 + Below(20'000) : 1 + Below(500); }
  void Dawdle() { absl::SleepFor(absl::Microseconds(std::max(OwnBelow(4000) - 2000, 0))); }

  void Begin(std::string_view what, const Ranks& members) {
    Step(absl::StrCat("step ", ++step_, " of --seed=", me_.rank().options().seed, ": ", what, " {",
                      absl::StrJoin(members, ","), "}"));
  }

  // Each rank chooses for itself whether the new communicator blocks.
  Comm Make(Making making) {
    const int choice = OwnBelow(3);
    ncclConfig_t config = Config(choice == 0);
    Dawdle();
    return making.Make(choice == 2 ? nullptr : &config);
  }

  void Init() {
    const Ranks members = Some(me_.Everyone(), Below(4) == 0 ? 1 : 3);
    Begin("init", members);
    const Ranks id_makers = Some(members, 1);
    live_.push_back({Make(Flip() ? Making::Init(me_, members, id_makers[0])
                                 : Making::Scalable(me_, members, id_makers))});
  }

  void TakeStep(Live& live) {
    const bool whole = live.gone.empty();
    const bool healthy = whole && !live.revoked;
    const bool room = live_.size() < kMostLive;
    const int choice = Below(16);
    if (choice < 2 && whole && room) return Split(live);
    if (choice < 4 && live.comm.size() > 1 && room) return Shrink(live, /*aborting=*/Flip());
    if (choice < 6 && healthy && room && live.comm.size() < me_.count()) return Grow(live);
    if (choice < 10 && healthy) {
      Begin("use", live.comm.members);
      return me_.Use(live.comm, AnyCount());
    }
    if (choice < 13 && healthy) return Interrupt(live);
    if (choice == 13 && healthy) return DestroyAmidWork(live);
    if (choice == 14 && whole) return AbandonSplit(live);
    Free(live);
  }

  Making AnySplit(const Comm& parent, std::vector<Ranks>& children) {
    std::vector<int> colors = EachBelow(5);
    std::vector<int> keys = EachBelow(3);
    for (int& color : colors) color = color == 4 ? NCCL_SPLIT_NOCOLOR : color / 3;
    for (int& key : keys) --key;
    children = {MembersOfColor(parent, colors, keys, 0), MembersOfColor(parent, colors, keys, 1)};
    return Making::Split(me_, parent, colors, keys);
  }

  void Split(const Live& live) {
    Begin("split", live.comm.members);
    std::vector<Ranks> children;
    const Comm own = Make(AnySplit(live.comm, children));
    for (const Ranks& members : children) {
      if (members.empty()) continue;
      live_.push_back({members == own.members ? own : Comm{nullptr, members}});
    }
  }

  void Grow(const Live& live) {
    Begin("grow", live.comm.members);
    Ranks outsiders = me_.Everyone();
    std::erase_if(outsiders, [&](int index) { return live.comm.Has(index); });
    const Ranks newcomers = Some(outsiders, 1);
    const int id_maker = live.comm.members[Below(live.comm.size())];
    live_.push_back({Make(Making::Grow(me_, live.comm, newcomers, id_maker, Flip()))});
  }

  void Shrink(Live& live, bool aborting) {
    Comm& parent = live.comm;
    Begin(aborting ? "aborting shrink" : "shrink", parent.members);
    Ranks present;
    for (int rank = 0; rank < parent.size(); ++rank) {
      if (std::ranges::count(live.gone, rank) == 0) present.push_back(rank);
    }
    present.erase(present.begin() + Below(static_cast<int>(present.size())));  // That one survives.
    Ranks excluded = Some(present, live.gone.empty() ? 1 : 0);
    excluded.insert(excluded.end(), live.gone.begin(), live.gone.end());
    if (!aborting) {
      live_.push_back({Make(Making::Shrink(me_, parent, excluded))});
      return;
    }
    StartSomeWork(live);
    live_.push_back({Make(Making::Shrink(me_, parent, excluded, NCCL_SHRINK_ABORT))});
    const Ending ending = AnyFreeing();
    if (!live_.back().comm.Has(me_.index())) End(parent, ending);
    me_.lane().DrainAfterLoss();
    live.revoked = true;
    live.gone = excluded;
  }

  // Perhaps not all ranks join in, and then the work is stuck.
  void StartSomeWork(const Live& live) {
    const Work work = Flip() ? Work::kAllReduce : Work::kRing;
    const size_t count = AnyCount();
    const bool joins = OwnBelow(4) != 0;
    if (joins && !live.revoked && live.comm.handle != nullptr) {
      me_.lane().Start(live.comm, work, count);
    }
    me_.Barrier();
  }

  Ending AnyFreeing() { return OwnBelow(2) == 0 ? Ending::kAbort : Ending::kDestroy; }

  // All ranks revoke, but perhaps for some, which free the communicator instead.
  void Interrupt(Live& live) {
    Comm& comm = live.comm;
    Begin("interrupt", comm.members);
    const int leavers = Flip() ? 0 : Below(1 << comm.size());
    for (int rank = 0; rank < comm.size(); ++rank) {
      if ((leavers >> rank & 1) != 0) live.gone.push_back(rank);
    }
    live.revoked = true;
    const Ending freeing = AnyFreeing();
    StartSomeWork(Live{comm});
    Dawdle();
    const bool leaves = (leavers >> comm.RankOf(me_.index()) & 1) != 0;
    End(comm, leaves ? freeing : Ending::kRevoke, /*from_other_thread=*/OwnBelow(2) == 0);
    leavers == 0 ? Require(me_.lane().Drain()) : me_.lane().DrainAfterLoss();
    if (comm.handle != nullptr) ExpectResult(State(comm), ncclSuccess);
  }

  void DestroyAmidWork(Live& live) {
    Comm& comm = live.comm;
    Begin("destroy amid work", comm.members);
    const Work work = Flip() ? Work::kAllReduce : Work::kRing;
    const size_t count = AnyCount();
    me_.Barrier();
    Dawdle();
    live.gone = comm.members;
    if (comm.handle == nullptr) return;
    me_.lane().Start(comm, work, count);
    Destroy(comm);
    me_.lane().Verify(comm, work);
  }

  // Ranks abort the parent at any point of a split, unless their call blocks.
  void AbandonSplit(Live& live) {
    Begin("abandon a split", live.comm.members);
    std::vector<Ranks> children;
    Making split = AnySplit(live.comm, children);
    me_.Barrier();
    Dawdle();
    const ncclResult_t result = split.Start();
    if (result != ncclInProgress && result != ncclRemoteError) Require(result);
    Dawdle();
    End(live.comm, Ending::kAbort);
    End(split.made(), AnyFreeing());
    live.gone = live.comm.members;
  }

  void Free(Live& live) {
    Begin("free", live.comm.members);
    me_.Barrier();
    const Ending ending = AnyFreeing();
    End(live.comm, ending, /*from_other_thread=*/OwnBelow(2) == 0);
    live.gone = live.comm.members;
  }

  Participant& me_;
  std::list<Live> live_;
  uint64_t draws_ = 0;
  int step_ = 0;
};

}  // namespace

void AddRandomCases(const Options& options, int steps, std::vector<Case>& cases) {
  const auto add = [&](const char* name) -> Case& {
    Case& added = AddCase(cases, name, 4, [steps](Participant& me) { Sequence(me).Run(steps); });
    // No step may rely on the library's giving up, or suffer from it.
    added.job.environment = {{"RCCL_DESTROY_TIMEOUT", "inf"}};
    return added;
  };
  // ThreadSanitizer cannot see the order that another process gives.
  if (!__has_feature(thread_sanitizer)) {
    add("Random.ProcessesOnTwoHosts").job.hosts = {0, 1, 0, 0};
  }
  // Threads on one real GPU could wait for each other's kernels inside the driver.
  Case& added = add("Random.RanksOfOneHost");
  if (options.platform != Platform::kGpu) added.job.launch = Launch::kThreads;
  added.leaves_nothing = added.job.launch == Launch::kProcesses;
}

}  // namespace rccl::test
