// The host's side of the GPU path, on the fake GPU.
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/fake/test_rig.h"
#include "collectives/gpu/gpu_executor.h"
#include "collectives/gpu/launch_order.h"
#include "collectives/gpu/packet_choice.h"
#include "collectives/wiring/test_wiring.h"
#include "gtest/gtest.h"

namespace rccl {
namespace {

using gpu::fake::LetWorkRun;
using gpu::fake::Must;
using gpu::fake::Rig;

void ExpectRanksAgree(const Call& call, int ranks, const RegionLayout& layout, int& served) {
  const auto where = [&] {
    return absl::StrCat(Describe(Signature::Of(call)), " on ", ranks, " ranks with ", layout.lanes,
                        " lanes and ", layout.packet_bytes, " bytes for packets");
  };
  std::vector<Exchange> exchanges;
  for (int rank = 0; rank < ranks; ++rank) {
    // Ranks may count the same bytes in different types.
    Call own = call;
    if (!Reduces(call.collective) && call.count % 4 == 0 && rank == 1) {
      own.type = DataType::kFloat32;
      own.count /= 4;
    }
    const std::optional<PacketLaunch> launch = ChoosePackets(own, rank, ranks, layout);
    if (!launch) continue;
    exchanges.push_back(launch->exchange);
    ASSERT_TRUE(launch->blocks >= 1 && launch->blocks <= layout.lanes && launch->workers >= 1)
        << where();
  }
  if (exchanges.empty()) return;
  ++served;
  ASSERT_EQ(std::ssize(exchanges), ranks) << where();

  const Exchange& first = exchanges[0];
  const bool sliced = first.sliced();
  // A packet has 16 bytes, and carries 8.
  ASSERT_LE((uint64_t{first.block_bytes} + 7) / 8 * 16 * (sliced ? 2 : 1), layout.packet_bytes)
      << where();
  ASSERT_TRUE(sliced ? first.limit == call.count && first.block_bytes * ranks >= first.limit
                     : first.block_bytes == call.count)
      << where();
  const auto cut = [](const Exchange& e) {
    return std::tie(e.block_bytes, e.limit, e.input_stride, e.output_stride, e.mode);
  };
  for (int from = 0; from < ranks; ++from) {
    const Exchange& own = exchanges[from];
    ASSERT_TRUE(cut(own) == cut(first) && (own.send_to | own.receive_from) >> ranks == 0)
        << where();
    for (int to = 0; to < ranks; ++to) {
      const bool expected = from != to && (exchanges[to].receive_from >> from & 1) != 0;
      ASSERT_EQ((own.send_to >> to & 1) != 0, expected) << from << " to " << to << ", " << where();
    }
  }
}

TEST(ExchangeTest, EvenWordsAreWholeWavesWithinEveryBlockAndOnlyWhereNeeded) {
  const auto even_words = [](Collective collective, uint32_t size_bytes, bool sliced,
                             uint32_t skew) {
    return Exchange::Of({collective, 0, 0, 8}, size_bytes, sliced, skew).even_words;
  };
  EXPECT_EQ(even_words(Collective::kAllReduce, 1024, false, 2), 128);
  EXPECT_EQ(even_words(Collective::kReduceScatter, 1022, false, 0), 64);
  // The last slice has 1,010 bytes.
  EXPECT_EQ(even_words(Collective::kBroadcast, 8178, true, 6), 64);
  for (const uint32_t skew : {0, 1, 3, 4}) {
    EXPECT_EQ(even_words(Collective::kBroadcast, 1024, false, skew), 0) << skew;
  }
  EXPECT_EQ(even_words(Collective::kAllGather, 1023, false, 2), 0);
}

TEST(ChoosePacketsTest, FloatsOffAWordCountAsEvenOnlyInTwoSteps) {
  alignas(8) std::byte buffer[8];
  const RegionLayout layout = {.lanes = 16, .packet_bytes = 256 << 10};
  const auto exchange = [&](size_t count, size_t shift) {
    const Call call = {.collective = Collective::kBroadcast,
                       .type = DataType::kFloat32,
                       .input = buffer + shift,
                       .output = buffer + shift,
                       .count = count};
    return ChoosePackets(call, 0, 8, layout).value_or(PacketLaunch{}).exchange;
  };
  EXPECT_EQ(exchange(65536, 4).even_words, 4096);
  EXPECT_EQ(exchange(65536, 0).plain_words, 4096);
  EXPECT_EQ(exchange(1024, 4).words(), 512);
  EXPECT_EQ(exchange(1024, 4).even_words, 0);
}

TEST(ChoosePacketsTest, IsTheSameOnAllRanksAndNeverOutgrowsThePacketArea) {
  for (int ranks = 2; ranks <= kMaxPacketRanks; ++ranks) {
    const Placement placement(std::vector<std::string>(ranks, "host"));
    for (const Budget& budget : {Budget{true, 1}, Budget{true, 32}, Budget{true, kMaxLanes},
                                 Budget{true, 32, 4096}, Budget{true, 3, 100'000}}) {
      const RegionLayout layout = Geometry::Choose(placement, Tree(placement), budget).layout;
      std::vector<uint64_t> sizes;
      for (uint64_t size = 1; size <= kMaxBufferBytes; size *= 2) {
        sizes.insert(sizes.end(), {size, size + 1, size + size / 2, size + (uint64_t{1} << 32)});
      }
      // Where a whole block, and a slice, just fill the area.
      for (const uint64_t edge : {layout.packet_bytes / 2, layout.packet_bytes / 4 * ranks}) {
        sizes.insert(sizes.end(), {edge - 1, edge, edge + 1});
      }
      int served = 0;
      for (int i = 0; i <= static_cast<int>(Collective::kScatter); ++i) {
        for (const uint64_t size : sizes) {
          const auto collective = static_cast<Collective>(i);
          const Call call{.collective = collective,
                          .root = HasRoot(collective) ? static_cast<int>(size % ranks) : 0,
                          .count = size};
          ASSERT_NO_FATAL_FAILURE(ExpectRanksAgree(call, ranks, layout, served));
        }
      }
      EXPECT_GT(served, 0);
    }
  }
}

TEST(ChooseBatchTest, TakesLikeCallsUpToTheFirstThatDependsOnAnother) {
  const Placement placement(std::vector<std::string>(4, "host"));
  const RegionLayout layout = Geometry::Choose(placement, Tree(placement), {true, 32}).layout;
  std::vector<std::byte> memory(size_t{200} * 64);
  std::vector<Call> like(100);
  for (size_t i = 0; i < like.size(); ++i) {
    like[i] = {.input = &memory[(199 - i) * 64], .output = &memory[i * 64], .count = 64};
  }
  BatchArguments batch;
  const auto taken = [&](const std::function<void(Call&)>& change_tenth) -> uint32_t {
    std::vector<Call> calls = like;
    change_tenth(calls[9]);
    return ChooseBatch(calls, 4, layout, batch) == 0 ? 0 : batch.call_count;
  };
  EXPECT_EQ(taken([](Call& /*call*/) {}), BatchArguments::kMaxCalls);
  const uint64_t digest = batch.digest;
  EXPECT_EQ(taken([](Call& call) { call.input = call.output; }), BatchArguments::kMaxCalls);
  EXPECT_EQ(batch.digest, digest);
  EXPECT_EQ(taken([](Call& call) { --call.count; }), BatchArguments::kMaxCalls);
  EXPECT_NE(batch.digest, digest);
  EXPECT_EQ(taken([&](Call& call) { call.input = like[2].output + 63; }), 9);
  EXPECT_EQ(taken([&](Call& call) { call.output = like[2].output; }), 9);
  EXPECT_EQ(taken([&](Call& call) { call.output = &memory.back(); }), 9);
  EXPECT_EQ(taken([](Call& call) { call.op = ReduceOp::kMax; }), 9);
  EXPECT_EQ(taken([](Call& call) { call.bias = call.input; }), 9);
  EXPECT_EQ(taken([](Call& call) { call.count = 1 << 30; }), 9);
}

// Two GPUs whose packet flags repeat after a few calls.
class PacketFlagsTest : public testing::Test {
 protected:
  static constexpr uint32_t kPeriod = 4;
  static constexpr size_t kLargeCount = 256;

  struct Rank {
    std::unique_ptr<Memory> buffer;
    gpu::OwnedStream stream;
    std::unique_ptr<GpuExecutor> executor;
  };

  explicit PacketFlagsTest(uint32_t period = kPeriod) {
    const auto kernels = {Must(LoadedKernels::Load(*driver_, 0)),
                          Must(LoadedKernels::Load(*driver_, 1))};
    wired_ = std::make_unique<WiredRanks>(
        std::vector<std::string>(2, "host"),
        std::vector<std::shared_ptr<Device>>{kernels.begin()[0]->device,
                                             kernels.begin()[1]->device},
        Budget{.on_gpu = true, .max_lanes = 2, .bytes_per_peer = 1 << 20});
    layout_ = wired_->wirings[0]->geometry.layout;
    for (const std::shared_ptr<const LoadedKernels>& loaded : kernels) {
      const size_t rank = ranks_.size();
      gpu::GpuDevice& device = *loaded->device;
      wired_->wirings[rank]->geometry.packet_period = period;
      ranks_.push_back({Must(device.Allocate(kLargeCount * 4, MemoryKind::kPrivate)),
                        Must(gpu::OwnedStream::Create(*driver_, device.context())),
                        Must(GpuExecutor::Create(loaded, *wired_->ledgers[rank],
                                                 std::move(wired_->wirings[rank])))});
    }
  }

  bool Finished() {
    return Eventually([&] { return Must(ranks_[0].executor->Idle()); }) &&
           Eventually([&] { return Must(ranks_[1].executor->Idle()); });
  }

  // Every call sums other numbers, so a packet of an earlier one spoils the result.
  // With several `calls` it is a group, each with a part of the buffer.
  void Sum(size_t count, std::optional<int> late_rank = std::nullopt, size_t calls = 1) {
    const uint32_t number = ++sums_;
    const int first = late_rank == 0 ? 1 : 0;
    for (const int rank : {first, 1 - first}) {
      Rank& own = ranks_[rank];
      const std::vector<uint32_t> values(count, number << (16 * rank));
      Must(own.executor->device().Write(own.buffer->data(), std::as_bytes(std::span(values))));
      std::vector<Call> group;
      for (size_t i = 0; i < calls; ++i) {
        std::byte* part = own.buffer->data() + i * count / calls * sizeof(uint32_t);
        group.push_back(
            {.type = DataType::kUint32, .input = part, .output = part, .count = count / calls});
      }
      ASSERT_TRUE(ChoosePackets(group[0], rank, 2, layout_).has_value());
      if (rank == late_rank) absl::SleepFor(absl::Milliseconds(50));
      std::span<const Call> rest = group;
      Must(own.executor->LaunchSome(rest, own.stream.get()));
      ASSERT_TRUE(rest.empty());
    }
    ASSERT_TRUE(Finished());
    for (const Rank& own : ranks_) {
      std::vector<uint32_t> sums(count);
      Must(
          own.executor->device().Read(std::as_writable_bytes(std::span(sums)), own.buffer->data()));
      ASSERT_EQ(sums, std::vector(count, number << 16 | number)) << "in sum " << number;
    }
  }

  void RunThePlanKernel() {
    const size_t zeros[2] = {};
    const Call call{.collective = Collective::kAllToAllV, .pairs = {zeros, zeros, zeros, zeros}};
    ASSERT_FALSE(ChoosePackets(call, 0, 2, layout_).has_value());
    for (const Rank& own : ranks_) Must(own.executor->Launch(call, own.stream.get()));
    ASSERT_TRUE(Finished());
  }

  // The two large calls have the same flag and area. A round has an odd number of calls, so they
  // come at every place in the period.
  void ExpectNoOldPacketIsTaken(const std::function<void()>& other_call) {
    for (uint32_t round = 0; round < 2 * kPeriod; ++round) {
      ASSERT_NO_FATAL_FAILURE(Sum(kLargeCount));
      for (uint32_t i = 1; i < 2 * kPeriod; ++i) ASSERT_NO_FATAL_FAILURE(other_call());
      ASSERT_NO_FATAL_FAILURE(Sum(kLargeCount, round < kPeriod ? 0 : 1));
    }
  }

  const std::unique_ptr<gpu::Driver> driver_ = gpu::fake::MakeFakeDriver({.device_count = 2});
  std::unique_ptr<WiredRanks> wired_;
  RegionLayout layout_;
  std::vector<Rank> ranks_;
  uint32_t sums_ = 0;
};

TEST_F(PacketFlagsTest, OldPacketsAreNotTakenAfterSmallCalls) {
  ExpectNoOldPacketIsTaken([&] { Sum(1); });
}

TEST_F(PacketFlagsTest, OldPacketsAreNotTakenAfterPlans) {
  ExpectNoOldPacketIsTaken([&] { RunThePlanKernel(); });
}

// The calls that clear old packets would otherwise come within batches.
TEST_F(PacketFlagsTest, OldPacketsAreNotTakenAfterBatches) {
  for (uint32_t round = 0; round < 2 * kPeriod; ++round) {
    ASSERT_NO_FATAL_FAILURE(Sum(kLargeCount));
    for (const size_t calls : {3, 4}) ASSERT_NO_FATAL_FAILURE(Sum(calls, std::nullopt, calls));
    ASSERT_NO_FATAL_FAILURE(Sum(kLargeCount, round < kPeriod ? 0 : 1));
  }
}

class GreetingTagsTest : public PacketFlagsTest {
 protected:
  GreetingTagsTest() : PacketFlagsTest(1 << 30) {}
};

// The two lone calls are 256 apart, so their greetings have one place and tag, but other sizes.
TEST_F(GreetingTagsTest, OldGreetingsAreNotTakenAfterBatches) {
  ASSERT_NO_FATAL_FAILURE(Sum(1));
  for (const size_t calls : {64, 64, 64, 62}) {
    ASSERT_NO_FATAL_FAILURE(Sum(calls, std::nullopt, calls));
  }
  ASSERT_NO_FATAL_FAILURE(Sum(3));
  ASSERT_NO_FATAL_FAILURE(Sum(2, /*late_rank=*/1));
}

class LaunchOrderTest : public testing::Test {
 protected:
  ~LaunchOrderTest() override {
    for (gpu::GraphExec graph : graphs_) Must(driver_->DestroyGraphExec(graph));
  }

  LaunchOrder MakeOrder() {
    return {*driver_, Must(gpu::OwnedEvent::Create(*driver_, rig_.context()))};
  }

  // The kernel appends `digit` to the rig's number; those of 1 to 4 first wait for their gates.
  void Launch(LaunchOrder& order, gpu::Stream stream, int digit) {
    Must(order.Before(stream));
    rig_.Append(stream, digit, digit <= Rig::kGates ? digit - 1 : Rig::kNoGate);
    Must(order.After(stream));
  }

  void Chain(gpu::Stream stream, gpu::Stream waiter) {
    Must(driver_->Record(event_, stream));
    Must(driver_->WaitEvent(waiter, event_));
  }

  // Two captures are open at once. The first gets 1 and 2, on streams that only `order` orders, and
  // the second 3 and 4.
  void CaptureTwoGraphs(LaunchOrder& order) {
    gpu::Stream fork = rig_.NewStream();
    for (gpu::Stream stream : streams_) Must(driver_->BeginCapture(stream));
    Chain(streams_[0], fork);
    Launch(order, streams_[0], 1);
    Launch(order, streams_[1], 3);
    Launch(order, fork, 2);
    Launch(order, streams_[1], 4);
    Chain(fork, streams_[0]);
    for (gpu::Stream stream : streams_) {
      gpu::Graph graph = Must(driver_->EndCapture(stream));
      graphs_.push_back(Must(driver_->Instantiate(graph)));
      Must(driver_->DestroyGraph(graph));
    }
  }

  void HoldOnly(int digit) {
    rig_.host_words()[Rig::kGates] = 0;
    for (int gate = 0; gate < Rig::kGates; ++gate) rig_.Open(gate);
    rig_.Shut(digit - 1);
  }

  void ExpectToSettleAt(uint64_t number) {
    Eventually([&] { return rig_.number() >= number; });
    LetWorkRun();
    EXPECT_EQ(rig_.number(), number);
  }

  const std::unique_ptr<gpu::Driver> driver_ = gpu::fake::MakeFakeDriver({.device_count = 1});
  Rig rig_{*driver_, 0};
  gpu::Event event_ = rig_.NewEvent();
  gpu::Stream streams_[2] = {rig_.NewStream(), rig_.NewStream()};
  std::vector<gpu::GraphExec> graphs_;
};

TEST_F(LaunchOrderTest, ReplaysOfOverlappingCapturesAndEagerLaunchesRunInTheOrderGiven) {
  LaunchOrder order = MakeOrder();
  CaptureTwoGraphs(order);
  EXPECT_TRUE(Must(order.Idle()));
  uint64_t before_held = 9;
  for (int held = 1; held <= 4; before_held = 10 * before_held + held++) {
    HoldOnly(held);
    Launch(order, rig_.stream(), 9);
    for (const int i : {0, 1}) Must(driver_->LaunchGraph(graphs_[i], streams_[i]));
    Launch(order, rig_.stream(), 5);
    ExpectToSettleAt(before_held);
    EXPECT_FALSE(Must(order.Idle()));
    rig_.Open(held - 1);
    ASSERT_TRUE(Eventually([&] { return Must(order.Idle()); }));
    ASSERT_EQ(rig_.number(), 912345);
  }
}

}  // namespace
}  // namespace rccl
