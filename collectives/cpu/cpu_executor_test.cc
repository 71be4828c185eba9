#include "collectives/cpu/cpu_executor.h"

#include <sys/resource.h>

#include <algorithm>
#include <numeric>
#include <thread>
#include <vector>

#include "base/counted_new.h"
#include "base/cpu_device.h"
#include "base/status_matchers.h"
#include "collectives/cpu/streaming.h"
#include "collectives/wiring/test_wiring.h"

namespace rccl {
namespace {

using Progress = CpuExecutor::Progress;

struct CpuRanks : WiredRanks {
  explicit CpuRanks(const std::vector<std::string>& hosts, const Budget& budget = {})
      : WiredRanks(hosts, std::vector<std::shared_ptr<Device>>(hosts.size(), MakeCpuDevice()),
                   budget) {
    for (size_t rank = 0; rank < hosts.size(); ++rank) {
      executors.push_back(std::make_unique<CpuExecutor>(std::move(wirings[rank]), *healths[rank]));
    }
  }

  std::vector<std::unique_ptr<CpuExecutor>> executors;
};

Call SumOf(int32_t& value) {
  auto* bytes = reinterpret_cast<std::byte*>(&value);
  return {.type = DataType::kInt32, .input = bytes, .output = bytes, .count = 1};
}

absl::Duration ThreadCpuTime() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::DurationFromTimespec(time);
}

TEST(CpuExecutorTest, ARankThatWaitsSleeps) {
  constexpr absl::Duration kLateness = absl::Milliseconds(500);
  CpuRanks ranks({"a", "a"});
  int32_t values[] = {1, 2};
  InParallel(2, [&](int rank) {
    if (rank == 1) absl::SleepFor(kLateness);
    EXPECT_OK(ranks.executors[rank]->Run(SumOf(values[rank])));
    EXPECT_EQ(values[rank], 3);
    EXPECT_LT(ThreadCpuTime(), kLateness / 25);
    // On a busy machine yielding takes little time too, so count the turns as well.
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    EXPECT_LT(usage.ru_nvcsw + usage.ru_nivcsw, 200);
  });
}

// Naps are short enough that a lost ring would only show as slowness, so the test takes the nap.
TEST(CpuExecutorTest, AMessageRingsItsReceiver) {
  CpuRanks ranks({"a", "a", "a"});
  int32_t value = 1;
  std::vector<Doorbell> bells;
  for (const auto& executor : ranks.executors) {
    const std::optional<Doorbell> bell = executor->doorbell();
    if (!bell) FAIL() << "A rank on one host has a doorbell.";
    bells.push_back(*bell);
    bell->Arm();
  }
  ASSERT_OK(ranks.executors[1]->Start(SumOf(value)));
  EXPECT_FALSE(bells[0].Nap(absl::Milliseconds(1)));
  EXPECT_EQ(ranks.executors[1]->Advance().value(), Progress::kMoved);
  EXPECT_TRUE(bells[0].Nap(absl::Seconds(10)));
  EXPECT_TRUE(bells[2].Nap(absl::Seconds(10)));
  EXPECT_EQ(ranks.executors[1]->Advance().value(), Progress::kStalled);
}

TEST(CpuExecutorTest, ACallAllocatesNothing) {
  constexpr int kRanks = 3;
  constexpr size_t kMostElements = 200'000;
  CpuRanks ranks({"a", "a", "a"});
  InParallel(kRanks, [&](int rank) {
    const size_t at_start = AllocationCount();
    std::vector<float> input(kRanks * kMostElements, 1);
    std::vector<float> output(input.size());
    ASSERT_GT(AllocationCount(), at_start);
    for (const size_t count : {size_t{1}, kMostElements}) {
      const size_t counts[kRanks] = {count, count, count};
      const size_t offsets[kRanks] = {0, count, 2 * count};
      for (int i = 0; i <= static_cast<int>(Collective::kScatter); ++i) {
        const auto collective = static_cast<Collective>(i);
        const size_t before = AllocationCount();
        const absl::Status status =
            ranks.executors[rank]->Run({.collective = collective,
                                        .type = DataType::kFloat32,
                                        .input = reinterpret_cast<std::byte*>(input.data()),
                                        .output = reinterpret_cast<std::byte*>(output.data()),
                                        .count = collective == Collective::kAllToAllV ? 0 : count,
                                        .pairs = {counts, offsets, counts, offsets}});
        const size_t made = AllocationCount() - before;
        EXPECT_OK(status);
        EXPECT_EQ(made, 0) << Name(collective) << " of " << count;
      }
    }
  });
}

TEST(CpuExecutorTest, ACrowdedRankCopiesItsOwnBlockWhileItsPeerIsLate) {
  constexpr size_t kCount = 100'001;
  CpuRanks ranks({"a", "a"}, {.bytes_per_peer = 49152, .crowded = true});
  std::vector<int32_t> inputs(4 * kCount);
  std::vector<int32_t> outputs(inputs.size());
  std::iota(inputs.begin(), inputs.end(), 1);
  const auto call_of = [&](int rank) -> Call {
    return {.collective = Collective::kAllToAll,
            .type = DataType::kInt32,
            .input = reinterpret_cast<std::byte*>(&inputs[2 * kCount * rank]),
            .output = reinterpret_cast<std::byte*>(&outputs[2 * kCount * rank]),
            .count = kCount};
  };
  const auto holds = [&](size_t output_block, size_t input_block) {
    return std::ranges::equal(std::span(outputs).subspan(output_block * kCount, kCount),
                              std::span(inputs).subspan(input_block * kCount, kCount));
  };
  CpuExecutor& early = *ranks.executors[0];
  ASSERT_OK(early.Start(call_of(0)));
  EXPECT_EQ(early.Advance().value(), Progress::kMoved);
  EXPECT_TRUE(holds(0, 0));
  EXPECT_EQ(early.Advance().value(), Progress::kStalled);

  std::jthread late([&] { EXPECT_OK(ranks.executors[1]->Run(call_of(1))); });
  while (early.Advance().value() != Progress::kDone) std::this_thread::yield();
  late.join();
  EXPECT_TRUE(holds(0, 0) && holds(1, 2) && holds(2, 1) && holds(3, 3));
}

// The other collectives' outputs reach that size in the end-to-end tests.
TEST(CpuExecutorTest, ABlockThatIsLongEnoughToBeStreamedIsRight) {
  const size_t count = LeastStreamedOutput(2) / sizeof(int32_t) + 3;
  std::vector<int32_t> input(2 * count);
  std::iota(input.begin(), input.end(), 1);
  CpuRanks ranks({"a", "a"});
  const auto run = [&](int rank) {
    for (const Collective collective : {Collective::kReduceScatter, Collective::kScatter}) {
      std::vector<int32_t> output(count);
      EXPECT_OK(ranks.executors[rank]->Run({.collective = collective,
                                            .type = DataType::kInt32,
                                            .input = reinterpret_cast<std::byte*>(input.data()),
                                            .output = reinterpret_cast<std::byte*>(output.data()),
                                            .count = count}));
      const int32_t terms = Reduces(collective) ? 2 : 1;
      EXPECT_TRUE(std::ranges::equal(output, std::span(input).subspan(rank * count, count),
                                     [&](int32_t got, int32_t own) { return got == terms * own; }))
          << Name(collective) << " on rank " << rank;
    }
  };
  const std::jthread peer(run, 1);
  run(0);
}

ShortMessage SendOf(const int32_t& value, int peer) {
  return {reinterpret_cast<std::byte*>(const_cast<int32_t*>(&value)), sizeof value, peer, kSend};
}

ShortMessage ReceiveOf(int32_t& value, int peer) {
  return {reinterpret_cast<std::byte*>(&value), sizeof value, peer, kReceive};
}

TEST(CpuExecutorTest, OnlyMessagesThatFitInANeighboursMailAreShort) {
  const CpuRanks ranks({"a", "a", "b"});
  const CpuExecutor& executor = *ranks.executors[0];
  const int32_t value = 1;
  for (const int peer : {0, 2}) EXPECT_FALSE(executor.IsShort(SendOf(value, peer))) << peer;
  ShortMessage full = SendOf(value, 1);
  full.size_bytes = executor.wiring().geometry.near_mail.slot_bytes;
  EXPECT_TRUE(executor.IsShort(full));
  ++full.size_bytes;
  EXPECT_FALSE(executor.IsShort(full));
}

TEST(CpuExecutorTest, MessagesThatCannotGoAtOnceAreLeftInOrder) {
  CpuRanks ranks({"a", "a"});
  ASSERT_EQ(ranks.executors[0]->wiring().geometry.near_mail.depth, 4);
  const int32_t sent[] = {1, 2, 3, 4, 5, 6};
  int32_t received[6] = {};
  int32_t answer = 0;
  ShortMessages first = {ReceiveOf(answer, 1)};
  ShortMessages second;
  for (int i = 0; i < 6; ++i) {
    first.push_back(SendOf(sent[i], 1));
    second.push_back(ReceiveOf(received[i], 0));
  }
  second.push_back(SendOf(sent[5], 0));

  ranks.executors[0]->CarryAtOnce(first);
  EXPECT_EQ(first.size(), 3);
  ranks.executors[1]->CarryAtOnce(second);
  EXPECT_EQ(second.size(), 2);
  EXPECT_THAT(received, testing::ElementsAre(1, 2, 3, 4, 0, 0));
  ranks.executors[0]->CarryAtOnce(first);
  ranks.executors[1]->CarryAtOnce(second);
  EXPECT_TRUE(first.empty() && second.empty());
  EXPECT_THAT(received, testing::ElementsAreArray(sent));
  EXPECT_EQ(answer, 6);
}

TEST(CpuExecutorTest, AMessageOfAnotherSizeIsLeftUntouched) {
  CpuRanks ranks({"a", "a"});
  int32_t values[] = {1, 2, 3};
  ShortMessages send = {SendOf(values[0], 1)};
  ShortMessages receive = {ReceiveOf(values[1], 0)};
  receive[0].size_bytes *= 2;
  ranks.executors[0]->CarryAtOnce(send);
  ranks.executors[1]->CarryAtOnce(receive);
  EXPECT_TRUE(send.empty());
  EXPECT_EQ(receive.size(), 1);
  EXPECT_THAT(values, testing::ElementsAre(1, 2, 3));
}

TEST(CpuExecutorTest, AShortCallFindsAMismatchThatIsWaitingForIt) {
  CpuRanks ranks({"a", "a"});
  int32_t values[] = {1, 2};
  Call other = SumOf(values[1]);
  other.op = ReduceOp::kMax;
  ASSERT_OK(ranks.executors[1]->Start(other));
  ASSERT_OK(ranks.executors[1]->Advance().status());
  EXPECT_THAT(ranks.executors[0]->Run(SumOf(values[0])),
              IsError(absl::StatusCode::kFailedPrecondition, "disagree"));
  EXPECT_EQ(values[0], 1);
}

// The first failure of `executors`, whose calls cannot finish.
absl::Status AdvanceUntilFailure(std::span<const std::unique_ptr<CpuExecutor>> executors) {
  for (const WaitLimit limit{absl::Now() + absl::Seconds(10)};; std::this_thread::yield()) {
    RETURN_IF_ERROR(limit.Check());
    for (const auto& executor : executors) RETURN_IF_ERROR(executor->Advance().status());
  }
}

TEST(CpuExecutorTest, ALateRankDoesNotHideOneThatLeft) {
  CpuRanks ranks({"a", "a", "a"});
  int32_t value = 1;
  ranks.teams.ranks[2].reset();
  ASSERT_OK(ranks.executors[0]->Start(SumOf(value)));
  EXPECT_THAT(AdvanceUntilFailure(std::span(ranks.executors).first(1)),
              IsError(absl::StatusCode::kUnavailable, "rank 2 ("));
}

TEST(CpuExecutorTest, AMessageThatNeverComesDoesNotHideAMismatchBetweenHosts) {
  CpuRanks ranks({"a", "b", "c"});
  std::byte buffers[3][4] = {};
  // Each thinks that it is the root, so each waits for all and sends only its greeting.
  for (int rank = 0; rank < 3; ++rank) {
    ASSERT_OK(ranks.executors[rank]->Start({.collective = Collective::kGather,
                                            .root = rank,
                                            .input = &buffers[rank][3],
                                            .output = buffers[rank],
                                            .count = 1}));
  }
  EXPECT_THAT(AdvanceUntilFailure(ranks.executors),
              IsError(absl::StatusCode::kFailedPrecondition, "disagree"));
}

}  // namespace
}  // namespace rccl
