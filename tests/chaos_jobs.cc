// Random work on a random layout, with one random fault. Every result that a rank is given must be
// right, every error must name the fault, the survivors must go on, and nothing may be left behind.
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/polling.h"
#include "memmgr/holdings.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/board.h"
#include "tests/harness/holdings.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

constexpr size_t kJobBytes = 256 << 10;
constexpr int kRounds = 8;

enum class Fault : uint8_t { kDeath, kEarlyDeath, kMismatch, kAbort, kPause };
constexpr const char* kFaultNames[] = {"Death", "EarlyDeath", "Mismatch", "Abort", "Pause"};

struct Scenario {
  Fault fault;
  int victim;
  int round;             // In which the fault comes,
  absl::Duration delay;  // and how far into it, if it can come at any moment.
  bool only_splits;
};

// One rank's part. All ranks draw the same numbers.
class Run {
 public:
  Run(Rank& rank, const Scenario& scenario)
      : rank_(rank),
        device_(rank.device()),
        scenario_(scenario),
        random_(rank.seed()),
        maker_(MakerFor(rank)),
        victim_process_(rank.Share(getpid())[scenario.victim]) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    if (window_memory_ != nullptr) Require(ncclMemFree(window_memory_));
  }

  void Play() {
    if (scenario_.fault == Fault::kEarlyDeath) {
      if (!JoinDespiteDeath()) return;
    } else {
      member_ = rank_.Join();
      // Or the fault would fail the init of a rank that is slow.
      rank_.Barrier();
    }
    ncclResult_t result = ncclSuccess;
    // A death may be slow to come, and then the rounds go on.
    for (int round = 0;
         result == ncclSuccess && (round < kRounds || scenario_.fault != Fault::kPause); ++round) {
      if (round == scenario_.round && is_victim() && !Misbehave()) return;
      result = round == scenario_.round && scenario_.fault == Fault::kMismatch ? Disagree()
                                                                               : DoSomething();
    }
    if (scenario_.fault == Fault::kPause) {
      ExpectResult(result, ncclSuccess);
      return rank_.Destroy(member_);
    }
    Recover(result);
  }

  // Each kind of work, with no fault.
  void Rehearse() {
    member_ = rank_.Join();
    Require(Split());
    Require(Suspend());
    Require(Register());
    for (int round = 0; round < kRounds; ++round) Require(DoSomething());
    const Graph graph(device_, [&] {
      Require(ncclAllReduce(device_.memory(), device_.memory(), 1, ncclInt32, ncclSum, member_.comm,
                            device_.stream()));
    });
    graph.Replay();
    device_.Synchronize();
    rank_.Destroy(member_);
    // The first and the last rank take turns to make ids, and a scenario's must be rank 0's.
    rank_.Destroy(rank_.Join());
  }

 private:
  bool is_victim() const { return rank_.index() == scenario_.victim; }
  uint64_t Draw(uint64_t bound) { return random_() % bound; }

  // No handler runs, as under SIGKILL; but the harness takes it for an orderly end.
  void DieSoon(absl::Duration delay) const {
    std::thread([&board = CurrentBoard(), index = rank_.index(), delay] {
      absl::SleepFor(delay);
      board.seats[index].barriers = Board::kLeft;
      _exit(0);
    }).detach();
  }

  bool JoinDespiteDeath() {
    member_ = rank_.Candidate();
    const ncclUniqueId id = rank_.ShareId();
    device_.MakeCurrent();
    Step("joining");
    if (is_victim()) DieSoon(scenario_.delay);
    const ncclResult_t result = ncclCommInitRank(&member_.comm, rank_.count(), id, rank_.index());
    if (result != ncclSuccess) ExpectInitToBlameVictim(result);
    // A death in init's last exchange fails only the ranks that had yet to hear from the victim.
    std::vector<int64_t> results = rank_.Share(result);
    results[scenario_.victim] = ncclSuccess;
    const bool all_joined =
        std::ranges::count(results, ncclSuccess) == rank_.count() && result == ncclSuccess;
    if (!all_joined && result == ncclSuccess) Require(ncclCommAbort(member_.comm));
    return all_joined;
  }

  void ExpectInitToBlameVictim(ncclResult_t result) const {
    Expect(
        result == ncclRemoteError || result == ncclTimeout,
        absl::StrCat("init fails for a peer, not with ", result, ": ", ncclGetLastError(nullptr)));
    // Rank 0 made the id, and is known only as its maker until all have joined.
    if (scenario_.victim != 0) ExpectVictimNamed();
  }

  // Returns whether the victim goes on.
  bool Misbehave() {
    if (scenario_.fault == Fault::kDeath) DieSoon(scenario_.delay);
    if (scenario_.fault == Fault::kPause) absl::SleepFor(10 * scenario_.delay);
    if (scenario_.fault != Fault::kAbort) return true;
    Require(ncclCommAbort(member_.comm));
    return false;
  }

  // The communicator's failure, or success once the stream has drained without one.
  ncclResult_t Settle(ncclResult_t returned) const {
    while (returned == ncclSuccess && rank_.options().has_streams()) {
      const bool idle = device_.Idle();
      returned = AsyncError(member_.comm);
      if (idle) break;
      absl::SleepFor(absl::Microseconds(100));
    }
    return returned;
  }

  // On a GPU, now and then as a graph, which stays since freeing it may wait for a held stream.
  ncclResult_t Launch(const std::function<ncclResult_t()>& calls) {
    if (Draw(3) != 0 || !rank_.options().has_streams()) return Settle(calls());
    ncclResult_t result = ncclSuccess;
    const Graph& graph = graphs_.emplace_back(device_, [&] { result = calls(); });
    if (result == ncclSuccess) graph.Replay();
    return Settle(result);
  }

  static ncclResult_t EndGroup(ncclResult_t so_far) {
    const ncclResult_t ended = ncclGroupEnd();
    return so_far == ncclSuccess ? ended : so_far;
  }

  ncclResult_t RunBatch(Batch& batch, bool grouped) {
    batch.Upload();
    const ncclResult_t result = Launch([&] {
      if (grouped) Require(ncclGroupStart());
      ncclResult_t issued = ncclSuccess;
      for (size_t i = 0; i < batch.size() && issued == ncclSuccess; ++i) issued = batch.TryIssue(i);
      return grouped ? EndGroup(issued) : issued;
    });
    if (result == ncclSuccess) batch.Verify();
    return result;
  }

  reference::Call DrawCall() {
    reference::Call call =
        maker_.Make(static_cast<reference::Collective>(Draw(reference::kCollectiveCount)),
                    size_t{1} << Draw(18));
    // Making an operator is a call of its own, which a failure may refuse.
    if (call.op > reference::Operator::kAvg) call.op = reference::Operator::kSum;
    return call;
  }

  ncclResult_t DoSomething() {
    Batch batch(device_);
    // Only a few moments of a split are delicate, so some scenarios do nothing else.
    switch (scenario_.only_splits ? 0 : Draw(8)) {
      case 0:
        return Split();
      case 1:
        return Suspend();
      case 2:
        return Register();
      case 3:
      case 4: {
        const int size = rank_.count();
        const int step = static_cast<int>(Draw(size));
        const size_t size_bytes = Draw(size_t{1} << Draw(18));
        const int self = member_.rank;
        batch.AddSend(member_, {self, (self + step) % size, size_bytes, 1});
        batch.AddReceive(member_, {(self + size - step) % size, self, size_bytes, 1});
        return RunBatch(batch, /*grouped=*/true);
      }
      default:
        for (uint64_t calls = 1 + Draw(3); calls > 0; --calls) batch.Add(member_, DrawCall());
        return RunBatch(batch, Draw(2) == 0);
    }
  }

  // Into up to three colours, and some ranks have none.
  ncclResult_t Split() {
    std::vector<int> colors(rank_.count());
    const uint64_t kinds = 1 + Draw(4);
    for (int& color : colors) color = static_cast<int>(Draw(kinds));
    std::ranges::replace(colors, 3, NCCL_SPLIT_NOCOLOR);
    Step(absl::StrCat("splitting by colours ", absl::StrJoin(colors, ",")));
    const int own = colors[member_.rank];
    ncclComm_t child = nullptr;
    const ncclResult_t result = ncclCommSplit(member_.comm, own, member_.rank, &child, nullptr);
    in_split_ = result != ncclSuccess;
    if (child != nullptr) {
      int size = 0;
      Require(ncclCommCount(child, &size));
      Expect(size == std::ranges::count(colors, own), "the child has the ranks of its colour");
      Require(ncclCommAbort(child));
    }
    return result;
  }

  ncclResult_t Suspend() const {
    Step("suspending and resuming");
    const ncclResult_t result = ncclCommSuspend(member_.comm, NCCL_SUSPEND_MEM);
    return result == ncclSuccess ? ncclCommResume(member_.comm) : result;
  }

  ncclResult_t Register() {
    Step("registering a window");
    if (window_memory_ == nullptr) Require(ncclMemAlloc(&window_memory_, kJobBytes));
    ncclWindow_t window = nullptr;
    const ncclResult_t result = ncclCommWindowRegister(member_.comm, window_memory_, kJobBytes,
                                                       &window, NCCL_WIN_COLL_SYMMETRIC);
    if (result == ncclSuccess) Require(ncclCommWindowDeregister(member_.comm, window));
    return result;
  }

  ncclResult_t Disagree() {
    enum About : uint8_t { kCount, kCountByFar, kType, kOperator, kOrder, kKinds };
    const uint64_t about = Draw(kKinds);
    const size_t count = 3 + Draw(30'000);
    const auto odd = [&](About what) { return is_victim() && about == what; };
    const size_t own_count = odd(kCount) ? count - 2 : odd(kCountByFar) ? 1 + count / 256 : count;
    std::byte* const memory = device_.memory();
    const auto reduce = [&] {
      return ncclAllReduce(memory, memory, own_count, odd(kType) ? ncclInt32 : ncclFloat32,
                           odd(kOperator) ? ncclMax : ncclSum, member_.comm, device_.stream());
    };
    const auto gather = [&] {
      return ncclAllGather(memory, memory + 64, 64, ncclUint8, member_.comm, device_.stream());
    };
    Step(absl::StrCat("an all-reduce of ", count, " with disagreement number ", about));
    const ncclResult_t returned = Launch([&] {
      const ncclResult_t first = odd(kOrder) ? gather() : reduce();
      if (first != ncclSuccess || about != kOrder) return first;
      return odd(kOrder) ? reduce() : gather();
    });
    if (returned == ncclSuccess) GiveUp("an all-reduce that ranks disagree about succeeded");
    return returned;
  }

  void ExpectVictimNamed() const {
    // A split's child numbers its ranks anew, and the victim is then known by its process.
    const std::string error = ncclGetLastError(nullptr);
    if (in_split_ && absl::StrContains(error, absl::StrCat("process ", victim_process_, ")"))) {
      return;
    }
    ExpectMentions(error, {absl::StrCat("rank ", scenario_.victim)});
  }

  void Recover(ncclResult_t result) {
    const bool mismatch = scenario_.fault == Fault::kMismatch;
    ExpectResult(result, mismatch ? ncclInvalidUsage : ncclRemoteError);
    // A rank may only need a survivor that has begun to shrink.
    if (mismatch || !absl::StrContains(ncclGetLastError(nullptr), "aborted or revoked")) {
      ExpectVictimNamed();
    }
    if (!mismatch || !is_victim()) {
      Step("shrinking");
      Member rest = Survivor();
      int excluded = scenario_.victim;
      Require(ncclCommShrink(member_.comm, &excluded, 1, &rest.comm, nullptr, NCCL_SHRINK_ABORT));
      device_.Synchronize();
      RunCalls(rank_, rest,
               CallMaker(rank_.seed(), rest.world.rank_count, kJobBytes, 1).EachCollective(5000));
      Require(ncclCommDestroy(rest.comm));
    }
    Require(ncclCommAbort(member_.comm));
    device_.Synchronize();
  }

  Member Survivor() const {
    const auto renumbered = [&](int rank) { return rank - (rank > scenario_.victim ? 1 : 0); };
    Member rest = {.rank = renumbered(member_.rank),
                   .world = {rank_.count() - 1, {}, member_.world.fnuz}};
    for (std::vector<int> host : member_.world.hosts) {
      std::erase(host, scenario_.victim);
      std::ranges::transform(host, host.begin(), renumbered);
      if (!host.empty()) rest.world.hosts.push_back(host);
    }
    std::ranges::sort(rest.world.hosts);
    return rest;
  }

  Rank& rank_;
  const Device& device_;
  const Scenario scenario_;
  std::mt19937_64 random_;
  CallMaker maker_;
  const int64_t victim_process_;
  bool in_split_ = false;  // Whether a split has failed.
  Member member_;
  std::deque<Graph> graphs_;
  void* window_memory_ = nullptr;
};

// The library's own on the rank's device and on the host, and what the process maps of any rank's.
// Its mappings of a real GPU's memory do not show.
size_t LibraryBytes(const Rank& rank) {
  const Device& device = rank.device();
  const gpu::Driver* driver = device.driver();
  return HoldingsOn(Backend::kCpu, 0).bytes +
         (driver == nullptr ? 0 : HoldingsOn(driver->backend(), device.ordinal()).bytes) +
         SharedBytes("rccl") + SharedBytes("fake-gpu");
}

void ExpectMemoryBack(const Rank& rank, size_t bytes_before) {
  Step("waiting for memory to be freed");
  if (!PollUntil([&] { return LibraryBytes(rank) <= bytes_before; }, absl::Seconds(15))) {
    GiveUp(absl::StrCat("the library keeps ", LibraryBytes(rank) - bytes_before, " bytes"));
  }
}

void ExpectNoLibraryThreads() {
  Step("waiting for the library's threads to end");
  const auto ours = [](const std::string& name) { return name.starts_with("rccl-"); };
  if (!PollUntil([&] { return std::ranges::none_of(Holdings().threads, ours); },
                 absl::Seconds(15))) {
    GiveUp(absl::StrCat("the process still has ", Holdings().Describe()));
  }
}

}  // namespace

void AddChaosJobs(const Options& options, std::vector<Job>& jobs) {
  if (!LaunchesProcesses(options) || options.fabric != Fabric::kTcp) return;
  for (int number = 0; number < options.scenarios; ++number) {
    std::mt19937_64 random(options.seed * 1'000'003 + number);
    const auto draw = [&](int bound) { return static_cast<int>(random() % bound); };
    constexpr Fault kFaults[] = {Fault::kDeath, Fault::kEarlyDeath, Fault::kMismatch,
                                 Fault::kDeath, Fault::kAbort,      Fault::kPause};
    std::vector<int> hosts(2 + draw(4));
    const int host_count = 1 + draw(3);
    for (int& host : hosts) host = draw(host_count);
    const Scenario scenario = {kFaults[number % std::size(kFaults)],
                               draw(static_cast<int>(hosts.size())), draw(kRounds),
                               absl::Microseconds(draw(1 << (8 + draw(8)))), draw(4) == 0};
    const auto body = [scenario](Rank& rank) {
      const size_t bytes_before = LibraryBytes(rank);
      // A real runtime keeps descriptors and threads from the first use of each feature.
      if (rank.options().platform == Platform::kGpu) {
        Run(rank, scenario).Rehearse();
        ExpectMemoryBack(rank, bytes_before);
        ExpectNoLibraryThreads();
      }
      const Holdings before;
      Run(rank, scenario).Play();
      ExpectMemoryBack(rank, bytes_before);
      // An id's maker stays to tell latecomers why init failed.
      if (scenario.fault != Fault::kEarlyDeath || rank.index() != 0) ExpectReturnTo(before);
    };
    jobs.push_back(
        MakeHostsJob(absl::StrCat("Chaos.", kFaultNames[static_cast<int>(scenario.fault)], number),
                     body, hosts));
    jobs.back().max_bytes = kJobBytes;
    // A rank that dies before it has joined is only missing.
    if (scenario.fault == Fault::kEarlyDeath) {
      jobs.back().environment = {{"RCCL_INIT_TIMEOUT", "5"}};
    }
  }
}

}  // namespace rccl::test
