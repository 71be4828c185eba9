// Sends and receives: alone, in groups, among collectives, in graphs, and as a communicator's first
// use.
#include <algorithm>
#include <cstddef>
#include <optional>
#include <string_view>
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

using reference::Call;
using reference::Collective;

// Messages of up to this size take another path than larger ones.
constexpr size_t kSmallBytes = 32 << 10;

Grouping ByParity(const Rank& rank) {
  return rank.index() % 2 == 0 ? Grouping::kSections : Grouping::kNone;
}

// Empty, small and large messages follow each other in every order.
void SizesArriveInOrder(Rank& rank, const Member& member, int distance) {
  constexpr size_t kSizes[] = {0,
                               1,
                               kSmallBytes + 1,
                               0,
                               0,
                               3,
                               kSmallBytes - 1,
                               kSmallBytes,
                               kSmallBytes + 16,
                               200'003,
                               4,
                               4096,
                               0,
                               2 * kSmallBytes,
                               7,
                               8,
                               17,
                               kSmallBytes - 8,
                               1001,
                               0};
  Script script(rank, rank.device());
  for (const size_t size_bytes : kSizes) script.AddRing(member, size_bytes, distance);
  script.Run(Grouping::kNone);
  script.Run(Grouping::kSections);
  script.Run(ByParity(rank));
}

void LongMessagesCross(Rank& rank, const Member& member) {
  for (const int distance : {0, 1}) {
    Script script(rank, rank.device(), distance);
    script.AddRing(member, rank.max_bytes() - 13, distance);
    script.Run(Grouping::kSections);
  }
}

void EveryPairExchanges(Rank& rank, const Member& member) {
  Script script(rank, rank.device());
  for (const size_t size_bytes : {size_t{300}, kSmallBytes + 1000, size_t{0}, size_t{5}}) {
    for (int distance = 0; distance < rank.count(); ++distance) {
      script.AddRing(member, size_bytes, distance);
    }
  }
  script.Run(Grouping::kSections);
}

// The sender has far more to say than the receiver has room for, and starts long before it.
void ASenderMayRunAhead(Rank& rank, const Member& member) {
  Script script(rank, rank.device());
  const int last = rank.count() - 1;
  for (size_t i = 0; i < 150; ++i) script.AddMessage(member, 0, last, i % 10 == 9 ? 30'000 : i);
  script.Upload();
  if (rank.index() == last) absl::SleepFor(absl::Milliseconds(20));
  script.Issue(Grouping::kNone);
  script.Verify();
}

// Large messages and collectives take turns in the same staging slots.
void MessagesAlternateWithCollectives(Rank& rank, const Member& member, CallMaker& maker) {
  Script script(rank, rank.device());
  int turn = 0;
  for (const Call& call : maker.EachCollective(rank.max_bytes() / 10)) {
    script.AddCall(member, call);
    script.AddMessage(member, turn % rank.count(), (turn + 1) % rank.count(), 34'000 + turn);
    script.AddRing(member, turn % 3 == 0 ? 33'333 : 100, turn / 2);
    script.EndSection();
    ++turn;
  }
  script.Run(Grouping::kNone);
  script.Run(ByParity(rank));
}

// The last rank receives after the collectives what rank 0 sent before them. Outside a group only
// a small message to the same host can be left to wait.
void AMessageMayWaitThroughCollectives(Rank& rank, const Member& member, CallMaker& maker,
                                       size_t size_bytes, bool grouped) {
  const Message message = {0, rank.count() - 1, size_bytes, rank.seed()};
  Batch batch(rank.device());
  if (rank.index() == message.from) batch.AddSend(member, message);
  batch.Add(member, maker.Make(Collective::kAllReduce, 100));
  batch.Add(member, maker.Make(Collective::kAlltoAll, 300'000));
  if (rank.index() == message.to) batch.AddReceive(member, message);
  batch.Upload();
  grouped = grouped && rank.index() == message.from;
  if (grouped) Require(ncclGroupStart());
  batch.IssueAll();
  if (grouped) Require(ncclGroupEnd());
  batch.Verify();
}

void RandomScriptsComplete(Rank& rank, const Member& member) {
  for (int variant = 0; variant < std::max(12 / rank.options().thinning, 2); ++variant) {
    // The CPU runs half of them on host streams.
    if (variant * rank.options().thinning >= 6) rank.device().MakeAsynchronous();
    Script script(rank, rank.device(), variant);
    for (int section = 0; section < 4; ++section) {
      script.AddRandom(member, 5 + 10 * section, rank.max_bytes() / 4);
      script.EndSection();
    }
    const Streams streams = variant % 3 == 1 ? Streams::kAny : Streams::kFirst;
    script.Run(Grouping::kSections, streams);
    script.Run((rank.index() + variant) % 3 == 0 ? Grouping::kNone : Grouping::kRandom, streams);
  }
}

// A graph with more messages than one launch's arguments hold. Replays take turns with the same
// calls made eagerly, and the ranks differ in which they use.
void GraphsMixWithEagerCalls(Rank& rank, const Member& member) {
  const Device& device = rank.device();
  Script script(rank, device);
  script.AddRing(member, 100'000);
  script.AddRing(member, 100);
  script.EndSection();
  script.AddRandom(member, 20, rank.max_bytes() / 4);
  for (size_t size_bytes = 0; size_bytes < 50; ++size_bytes) script.AddRing(member, size_bytes);
  script.Upload();

  // Making and freeing a graph may wait for running kernels, so the ranks do it between barriers.
  rank.Barrier();
  const Graph graph(device, [&] { script.Issue(Grouping::kSections); });
  script.VerifyUntouched();
  rank.Barrier();
  for (int round = 0; round < 4; ++round) {
    script.Upload();
    Step(absl::StrCat("replaying messages, round ", round));
    if (round < 2 || (round + rank.index()) % 2 == 0) {
      graph.Replay(round % 2);
    } else {
      script.Issue(Grouping::kSections);
    }
    script.Verify();
  }

  // With no wait between them, so that only the library orders them. An eager message that
  // overtook a replay would meet a receive of another size.
  std::byte* spare = device.memory() + 2 * rank.max_bytes();
  const int next = (rank.index() + 1) % rank.count();
  const int previous = (rank.index() + rank.count() - 1) % rank.count();
  Script idempotent(rank, device);
  idempotent.AddRing(member, 100'000);
  idempotent.AddRing(member, 100);
  idempotent.Upload();
  rank.Barrier();
  const Graph ring(device, [&] { idempotent.Issue(Grouping::kSections); });
  rank.Barrier();
  for (const size_t size_bytes : {40'000, 8, 50'000}) {
    ring.Replay(1);
    Require(ncclGroupStart());
    Require(ncclSend(spare, size_bytes, ncclUint8, next, member.comm, device.stream()));
    Require(
        ncclRecv(spare + 65'536, size_bytes, ncclUint8, previous, member.comm, device.stream()));
    Require(ncclGroupEnd());
  }
  idempotent.Verify();
  rank.Barrier();
}

void CheckMessages(Rank& rank) {
  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  if (rank.options().has_streams()) GraphsMixWithEagerCalls(rank, member);
  rank.Barrier();  // The graphs have been freed.
  SizesArriveInOrder(rank, member, 0);
  if (rank.count() > 1) {
    SizesArriveInOrder(rank, member, 1);
    EveryPairExchanges(rank, member);
    ASenderMayRunAhead(rank, member);
    AMessageMayWaitThroughCollectives(rank, member, maker, 200'000, /*grouped=*/true);
    if (member.world.hosts.size() == 1) {
      AMessageMayWaitThroughCollectives(rank, member, maker, 1000, /*grouped=*/false);
    }
  }
  LongMessagesCross(rank, member);
  MessagesAlternateWithCollectives(rank, member, maker);
  RandomScriptsComplete(rank, member);
  rank.Destroy(member);
}

void CheckManyPeers(Rank& rank) {
  const Member member = rank.Join();
  EveryPairExchanges(rank, member);
  Script script(rank, rank.device());
  script.AddRandom(member, 60, rank.max_bytes());
  script.Run(Grouping::kSections);
  script.Run(Grouping::kRandom);
  rank.Destroy(member);
}

// Each way is the first use of two communicators, with another rank late. Nothing here needs two
// kernels of a process to run at once, or a launch to return before its kernel ends.
void CheckFirstUse(Rank& rank) {
  enum Way { kGrouped, kUngrouped, kCaptured };
  CallMaker maker = MakerFor(rank);
  for (const Way way : {kGrouped, kUngrouped, kCaptured}) {
    if (way == kCaptured && !rank.options().has_streams()) continue;
    const Member members[] = {rank.Join(), rank.Join()};
    Script script(rank, rank.device(), way);
    for (const Member& member : members) {
      script.AddRing(member, rank.max_bytes() / 4);
      script.AddRing(member, 100, rank.count() - 1);
      script.AddCall(member, maker.Make(Collective::kAllReduce, 100));
      script.AddCall(member, maker.Make(Collective::kAllGather, 200'000));
      for (size_t size_bytes = 0; size_bytes < 40; ++size_bytes) script.AddRing(member, size_bytes);
    }
    script.Upload();
    std::optional<Graph> graph;
    if (way == kCaptured) graph.emplace(rank.device(), [&] { script.Issue(Grouping::kSections); });
    rank.Barrier();
    if (rank.index() == way % rank.count()) absl::SleepFor(absl::Milliseconds(20));
    if (graph) {
      graph->Replay();
    } else {
      script.Issue(way == kGrouped ? Grouping::kSections : Grouping::kNone, Streams::kAny);
    }
    script.Verify();
    for (const Member& member : members) rank.Destroy(member);
    rank.Barrier();
  }
}

void AddFirstUseJobs(const Options& options, std::vector<Job>& jobs) {
  const auto add = [&](std::string_view name, decltype(Job::environment) environment) {
    // Rank 0 has a peer on its own host, and one on another.
    jobs.push_back(MakeHostsJob(absl::StrCat("FirstUse.", name), CheckFirstUse, {0, 0, 1}));
    jobs.back().environment = environment;
    jobs.back().name += "OnTwoHosts";
    jobs.push_back(MakeJob(absl::StrCat("FirstUse.", name), CheckFirstUse, 2, Launch::kProcesses));
    jobs.back().environment = std::move(environment);
  };
  // Only a vendor's runtime reads these.
  if (options.platform != Platform::kGpu) return add("Completes", {});
  add("CompletesWithOneQueue", {{"CUDA_DEVICE_MAX_CONNECTIONS", "1"}, {"GPU_MAX_HW_QUEUES", "1"}});
  add("CompletesWithLazyLoading",
      {{"CUDA_MODULE_LOADING", "LAZY"}, {"HIP_ENABLE_DEFERRED_LOADING", "1"}});
  add("CompletesWithBlockingLaunches",
      {{"CUDA_LAUNCH_BLOCKING", "1"}, {"HIP_LAUNCH_BLOCKING", "1"}});
}

}  // namespace

void AddMessageJobs(const Options& options, std::vector<Job>& jobs) {
  const auto add = [&](Job job, size_t max_bytes = 0) {
    job.max_bytes = std::max<size_t>(max_bytes, 256 << 10);
    jobs.push_back(std::move(job));
  };
  const auto with_small_slots = [](Job job) {
    job.name += "SmallSlots";
    job.environment = {{"NCCL_BUFFSIZE", "4096"}};
    return job;
  };
  constexpr std::string_view kName = "Messages.ArriveWholeAndInOrder";
  const Launch first = options.launches.front();
  const Launch last = options.launches.back();
  const size_t long_bytes = options.max_bytes * (options.is_fake() ? 3 : 1);
  add(MakeJob(kName, CheckMessages, 1, first), options.max_bytes);
  add(MakeJob(kName, CheckMessages, 2, last), long_bytes);
  add(MakeJob(kName, CheckMessages, 3, first), options.max_bytes);
  add(with_small_slots(MakeJob(kName, CheckMessages, options.is_fake() ? 2 : 3, last)));
  add(MakeJob("Messages.ReachManyPeers", CheckManyPeers, 8, first), 1 << 20);
  if (!options.large_rank_counts.empty()) {
    const int rank_count = options.large_rank_counts.front();
    add(MakeJob("Messages.ScaleToManyRanks", CheckManyPeers, rank_count, last),
        2 * kSmallBytes * rank_count);
  }
  if (!LaunchesProcesses(options)) return;
  add(MakeHostsJob("Messages.CrossHosts", CheckMessages, {0, 1, 0, 1}), long_bytes);
  AddFirstUseJobs(options, jobs);
}

}  // namespace rccl::test
