// Groups of very many operations: their results, their limit, and the launches that they share.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/reference/samples.h"
#include "tests/script.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Collective;
using reference::Mix;

constexpr int kOperations = 10'000;
constexpr size_t kMostMessages = 32'768;

void ManyMessagesShareAGroup(Rank& rank, const Member& member) {
  Script script(rank, rank.device());
  for (int ring = 0; ring < kOperations / 2; ++ring) {
    const uint64_t random = Mix(rank.seed(), ring);
    script.AddRing(member, ring % 200 == 199 ? 33'000 + random % 9000 : random % 100,
                   static_cast<int>((random >> 32) % rank.count()));
  }
  script.Run(Grouping::kSections);
}

// Collectives of uint32 in one stretch of memory, of which each reads the words that those just
// before it wrote. It keeps all ranks' memories as they must become.
class Chain {
 public:
  Chain(uint64_t seed, int rank_count, size_t word_count)
      : seed_(seed), memories_(rank_count, std::vector<uint32_t>(word_count)) {
    for (int rank = 0; rank < rank_count; ++rank) {
      for (size_t i = 0; i < word_count; ++i) memories_[rank][i] = Mix(seed + rank, i);
    }
  }

  const std::vector<uint32_t>& memory(int rank) const { return memories_[rank]; }

  // Makes the next call on `member`.
  void Extend(const Member& member, const Device& device) {
    using enum Collective;
    constexpr Collective kKinds[] = {kAllReduce, kReduce,   kReduceScatter, kBroadcast,
                                     kAllGather, kAlltoAll, kGather,        kScatter};
    const size_t rank_count = memories_.size();
    const size_t most = Draw(500) == 0 ? kMostWords / rank_count : Draw(50) == 0 ? 1000 : 24;
    const Call call = {.collective = kKinds[Draw(std::size(kKinds))],
                       .count = 1 + Draw(most),
                       .datatype = ncclUint32,
                       .root = static_cast<int>(Draw(rank_count))};
    const reference::Part part(call, member.world, member.rank);
    const size_t from = end_ - part.SendBytes() / sizeof(uint32_t);
    // In place, a call also overwrites what the one before it may still be reading.
    const size_t to = call.collective == kAllReduce && Draw(2) == 0 ? from : end_;
    const size_t written = part.ReceiveBytes() / sizeof(uint32_t);
    // The gap keeps words in which the ranks differ.
    end_ = to + written + Draw(3);
    if (end_ > memories_[0].size()) GiveUp("no room for the chain");

    std::vector<uint32_t> results(rank_count * written);
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = Result(call, from, i / written, i % written);
    }
    for (size_t rank = 0; rank < rank_count; ++rank) {
      if (!reference::Part(call, member.world, static_cast<int>(rank)).receives()) continue;
      std::copy_n(&results[rank * written], written, &memories_[rank][to]);
    }
    auto* words = reinterpret_cast<uint32_t*>(device.memory());
    Step(absl::StrCat(Describe(call), ", to word ", to, " of a chain"));
    Require(
        CallWithConfig(call, {words + from, words + to, member.comm, device.stream()}, nullptr));
  }

 private:
  static constexpr size_t kMostWords = 60'000;  // In one buffer.

  uint64_t Draw(uint64_t bound) { return Mix(seed_++, 0) % bound; }

  // Word `index` of what `rank` receives from inputs that begin at word `from`.
  uint32_t Result(const Call& call, size_t from, size_t rank, size_t index) const {
    using enum Collective;
    const bool scatters = call.collective == kReduceScatter || call.collective == kAlltoAll ||
                          call.collective == kScatter;
    const size_t at = from + (scatters ? rank * call.count : 0) + index % call.count;
    if (call.collective == kBroadcast || call.collective == kScatter) {
      return memories_[call.root][at];
    }
    if (call.collective > kReduceScatter) return memories_[index / call.count][at];
    uint32_t sum = 0;
    for (const std::vector<uint32_t>& memory : memories_) sum += memory[at];
    return sum;
  }

  uint64_t seed_;
  std::vector<std::vector<uint32_t>> memories_;
  size_t end_ = kMostWords;
};

// Rank 0 makes one group of them all, rank 1 none, and the others many.
void ManyCollectivesFeedEachOther(Rank& rank, const Member& member) {
  const Device& device = rank.device();
  const size_t word_count = rank.max_bytes() / sizeof(uint32_t);
  Chain chain(rank.seed(), rank.count(), word_count);
  std::memcpy(device.mirror().data(), chain.memory(rank.index()).data(), rank.max_bytes());
  device.Upload(rank.max_bytes());
  device.Synchronize();
  rank.Barrier();

  const bool groups = rank.index() != 1;
  const int group_size = rank.index() == 0 ? kOperations : 125;
  for (int call = 0; call < kOperations; ++call) {
    if (groups && call % group_size == 0) Require(ncclGroupStart());
    chain.Extend(member, device);
    if (groups && (call + 1) % group_size == 0) Require(ncclGroupEnd());
  }
  device.Download(rank.max_bytes());
  const std::vector<uint32_t>& expected = chain.memory(rank.index());
  const auto* actual = reinterpret_cast<const uint32_t*>(device.mirror().data());
  const auto wrong = std::mismatch(expected.begin(), expected.end(), actual).first;
  if (wrong != expected.end()) {
    Fail(absl::StrCat("word ", wrong - expected.begin(), " is the chain's first wrong one"));
  }
}

// Each byte is a message to the next rank.
void TheLimitIsExact(Rank& rank, const Member& member) {
  constexpr size_t kBytes = kMostMessages / 2;
  const Device& device = rank.device();
  const int next = (rank.index() + 1) % rank.count();
  const int previous = (rank.index() + rank.count() - 1) % rank.count();
  const auto byte_of = [](int from, size_t i) { return static_cast<std::byte>(Mix(from, i)); };
  std::byte* mirror = device.mirror().data();
  for (size_t i = 0; i < 2 * kBytes; ++i) mirror[i] = byte_of(rank.index(), i);
  device.Upload(2 * kBytes);
  const auto fill_group = [&](std::byte* sent, std::byte* received) {
    Require(ncclGroupStart());
    for (size_t i = 0; i < kBytes; ++i) {
      Require(ncclSend(sent + i, 1, ncclUint8, next, member.comm, device.stream()));
      Require(ncclRecv(received + i, 1, ncclUint8, previous, member.comm, device.stream()));
    }
  };

  if (rank.index() == 0) {
    Step("one message more than a group may have");
    fill_group(device.memory() + kBytes, device.memory());
    // Whether the call or only the end reports it is open.
    ncclSend(nullptr, 0, ncclUint8, next, member.comm, device.stream());
    ExpectResult(ncclGroupEnd(), ncclInvalidUsage);
    ExpectMentions(ncclGetLastError(nullptr), {"32768"});
  }
  Step("as many messages as a group may have");
  fill_group(device.memory(), device.memory() + kBytes);
  Require(ncclGroupEnd());
  device.Download(2 * kBytes);
  size_t wrong = 0;
  for (size_t i = 0; i < 2 * kBytes; ++i) {
    wrong += mirror[i] != byte_of(i < kBytes ? rank.index() : previous, i % kBytes) ? 1 : 0;
  }
  Expect(wrong == 0, "each byte arrived in its place");
}

void CheckLongGroups(Rank& rank) {
  const Member member = rank.Join();
  ManyMessagesShareAGroup(rank, member);
  ManyCollectivesFeedEachOther(rank, member);
  TheLimitIsExact(rank, member);
  rank.Destroy(member);
}

void CheckLongGroupAcrossHosts(Rank& rank) {
  rank.device().MakeAsynchronous();
  const Member member = rank.Join();
  ManyMessagesShareAGroup(rank, member);
  rank.Destroy(member);
}

// Captures a script of small all-reduces and rings, checks a replay, and counts the graph's nodes.
size_t NodesFor(Rank& rank, const Member& member, int collectives, int rings, Grouping grouping) {
  Script script(rank, rank.device());
  for (int call = 0; call < collectives; ++call) {
    script.AddCall(member, {.count = 50, .seed = rank.seed() + call});
  }
  for (int ring = 0; ring < rings; ++ring) {
    script.AddRing(member, ring % 100 == 1 ? 40'000 : 50, ring + 1);
  }
  script.Upload();
  rank.Barrier();
  const Graph graph(rank.device(), [&] { script.Issue(grouping); });
  rank.Barrier();
  graph.Replay();
  script.Verify();
  rank.Barrier();
  Step(absl::StrCat(collectives, " collectives and ", 2 * rings, " sends and receives made ",
                    graph.node_count(), " nodes"));
  return graph.node_count();
}

void CheckSharedLaunches(Rank& rank) {
  constexpr Grouping kGrouped = Grouping::kSections;
  const Member member = rank.Join();
  // One launch, and the events around it.
  const size_t one = NodesFor(rank, member, 1, 0, Grouping::kNone);
  Expect(NodesFor(rank, member, 10, 0, Grouping::kNone) >= one + 9, "each launch is counted");
  Expect(NodesFor(rank, member, 10, 0, kGrouped) == one, "10 collectives share one launch");
  Expect(NodesFor(rank, member, 100, 0, kGrouped) < one + 10, "100 take at most 10");
  Expect(NodesFor(rank, member, 0, 20, kGrouped) == one, "40 sends and receives share one launch");
  Expect(NodesFor(rank, member, 0, 400, kGrouped) < one + 8, "800 take at most 8");
  Expect(NodesFor(rank, member, 10, 20, kGrouped) <= one + 1, "both kinds take two launches");
  rank.Destroy(member);
}

}  // namespace

void AddLongGroupJobs(const Options& options, std::vector<Job>& jobs) {
  // Processes if possible: a thread whose launch waits for room in a GPU's queue may hold up the
  // launches of the other threads.
  jobs.push_back(MakeJob("Groups.MayBeVeryLong", CheckLongGroups, 3, options.launches.back()));
  jobs.back().max_bytes = 8 << 20;
  if (LaunchesProcesses(options)) {
    jobs.push_back(
        MakeHostsJob("Groups.MayBeVeryLongAcrossHosts", CheckLongGroupAcrossHosts, {0, 1}));
    jobs.back().max_bytes = 8 << 20;
  }
  if (options.has_streams()) {
    jobs.push_back(
        MakeJob("Groups.ShareLaunches", CheckSharedLaunches, 3, options.launches.front()));
  }
}

}  // namespace rccl::test
