#include "transport/fabric/conformance.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/status_matchers.h"

namespace rccl {

using enum absl::StatusCode;
using testing::HasSubstr;

void FabricConformance::SetUp() { Restart({}); }

void FabricConformance::Restart(Variables variables) {
  const bool fresh = !variables.empty();
  variables.emplace_back("NCCL_SOCKET_IFNAME", "lo");
  const ScopedVariables scoped(std::move(variables));
  fabric_.reset();
  ASSERT_OK_AND_ASSIGN(fabric_, GetParam()(fresh));
  ASSERT_OK_AND_ASSIGN(const int count, fabric_->NicCount());
  for (real_count_ = 0; real_count_ < count; ++real_count_) {
    if (fabric_->Nic(real_count_).value().members != std::vector{real_count_}) break;
  }
  ASSERT_GT(real_count_, 0);
}

int FabricConformance::Fused(int first, int count) {
  if (fabric_->max_members() == 1) return first % real_count_;
  std::vector<int> members(count);
  for (int& member : members) member = first++ % real_count_;
  return fabric_->Fuse(members).value();
}

absl::StatusOr<TestLink> FabricConformance::Connect() {
  return TestLink::Connect(*fabric_, Fused(0, 2), Fused(2, 3));
}

TEST_P(FabricConformance, FusedNicsJoinNamesAndAddSpeedsUpToTheLimit) {
  const size_t most = fabric_->max_members();
  std::vector<int> members;
  std::vector<std::string> names;
  int speed_mbit_s = 0;
  for (int next = 0; members.size() < most; ++next) {
    members.push_back(next % real_count_);
    ASSERT_OK_AND_ASSIGN(const FabricNic real, fabric_->Nic(members.back()));
    ASSERT_GT(real.speed_mbit_s, 0);
    if (next < real_count_) {
      names.push_back(real.name);
      speed_mbit_s += real.speed_mbit_s;
    }
    if (members.size() == 1) continue;
    ASSERT_OK_AND_ASSIGN(const int before, fabric_->NicCount());
    ASSERT_EQ(fabric_->Fuse(members).value(), before);
    ASSERT_EQ(fabric_->NicCount().value(), before + 1);
    ASSERT_OK_AND_ASSIGN(const FabricNic fused, fabric_->Nic(before));
    EXPECT_EQ(fused.name, absl::StrJoin(names, "+"));
    EXPECT_EQ(fused.speed_mbit_s, speed_mbit_s);
    EXPECT_EQ(fused.members.size(), names.size());
  }
  EXPECT_EQ(fabric_->Nic(0).value().name, names[0]);
  members.push_back(0);
  ASSERT_OK_AND_ASSIGN(const int before, fabric_->NicCount());
  EXPECT_THAT(fabric_->Fuse(members), IsError(kFailedPrecondition, "limit"));
  EXPECT_EQ(fabric_->NicCount().value(), before);
}

TEST_P(FabricConformance, ABadListIsNotFused) {
  ASSERT_OK_AND_ASSIGN(const int before, fabric_->NicCount());
  for (const std::vector<int>& members : {std::vector<int>{}, {0, before}, {-1}, {real_count_}}) {
    EXPECT_THAT(fabric_->Fuse(members), IsError(kFailedPrecondition, "cannot fuse"));
  }
  EXPECT_EQ(fabric_->NicCount().value(), before);
  EXPECT_THAT(fabric_->Nic(before), IsError(kInvalidArgument, "is not one of"));
}

TEST_P(FabricConformance, ANicListedTwiceCountsOnce) {
  if (fabric_->max_members() == 1) {
    EXPECT_THAT(fabric_->Fuse(std::vector{0, 0}), IsError(kFailedPrecondition, "limit"));
    return;
  }
  ASSERT_OK_AND_ASSIGN(const int nic, fabric_->Fuse(std::vector{0, 0}));
  EXPECT_EQ(fabric_->Nic(nic).value().members, std::vector{0});
  EXPECT_EQ(fabric_->Nic(nic).value().speed_mbit_s, fabric_->Nic(0).value().speed_mbit_s);
}

TEST_P(FabricConformance, FusionCanBeSwitchedOff) {
  ASSERT_NO_FATAL_FAILURE(Restart({{"NCCL_IB_MERGE_NICS", "0"}}));
  EXPECT_THAT(fabric_->Fuse(std::vector{0, 1 % real_count_}),
              IsError(kFailedPrecondition, "cannot fuse"));
}

TEST_P(FabricConformance, EndsMayHaveAnyNics) {
  const std::pair<int, int> ends[] = {
      {0, 0}, {Fused(0, 2), Fused(0, 2)}, {0, Fused(0, 2)}, {Fused(2, 3), Fused(0, 2)}};
  for (const auto& [from, to] : ends) {
    ASSERT_OK_AND_ASSIGN(const TestLink link, TestLink::Connect(*fabric_, from, to));
    EXPECT_OK(link.Exchange(100));
    EXPECT_OK(link.Exchange(100'000));
  }
}

TEST_P(FabricConformance, EndsOnOtherRailsWarnIfAsked) {
  ASSERT_NO_FATAL_FAILURE(Restart({{"NCCL_IB_WARN_RAIL_LOCAL", "1"}}));
  Log(LogLevel::kWarn, "nothing");
  ASSERT_OK(TestLink::Connect(*fabric_, Fused(0, 2), Fused(0, 2)));
  EXPECT_EQ(LastWarning(), "nothing");
  ASSERT_OK_AND_ASSIGN(const TestLink link, TestLink::Connect(*fabric_, Fused(0, 2), Fused(1, 1)));
  EXPECT_THAT(LastWarning(), HasSubstr(real_count_ > 1 ? "crosses rails" : "nothing"));
  EXPECT_OK(link.Exchange(50'000));
}

TEST_P(FabricConformance, ConnectionsComeAndGoWithAndWithoutUse) {
  const int nic = Fused(0, 2);
  for (uint32_t round = 0; round < 10; ++round) {
    NetHandle unused;
    ASSERT_OK(fabric_->Listen(nic, unused));
    ASSERT_OK_AND_ASSIGN(TestLink link, TestLink::Connect(*fabric_, nic, nic));
    if (round % 2 == 1) EXPECT_OK(link.Exchange(4096, round));
    (round % 4 < 2 ? link.sender : link.receiver).reset();
  }
}

TEST_P(FabricConformance, NeitherEndOfAnOpeningBlocks) {
  NetHandle handle;
  ASSERT_OK_AND_ASSIGN(const auto listener, fabric_->Listen(0, handle));
  EXPECT_EQ(listener->Finish().value(), nullptr);
  ASSERT_OK_AND_ASSIGN(const auto connector, fabric_->Connect(0, handle, std::nullopt));
  for (int i = 0; i < 10; ++i) EXPECT_EQ(connector->Finish().value(), nullptr);

  const auto stranger = fabric_->Connect(0, NetHandle{}, std::nullopt);
  EXPECT_THAT(stranger.ok() ? (*stranger)->Finish().status() : stranger.status(),
              IsError(kInvalidArgument, "handle"));
}

TEST_P(FabricConformance, MemoryCanBeRegisteredOftenAndTwiceAtOnce) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Pattern(20'000, 1));
  TestBuffer to(*link.receiver, Bytes(20'000));
  for (int round = 0; round < 50; ++round) {
    ASSERT_OK_AND_ASSIGN(void* const again, link.receiver->Register({.bytes = to.bytes}));
    ASSERT_OK(link.receiver->Deregister(again));
    EXPECT_THAT(link.receiver->Deregister(again), IsError(kInvalidArgument, "not registered"));
    const TestBuffer other(*link.sender, Bytes(5000));
  }
  ASSERT_OK(link.Move(from.Whole(), to.Whole()));
  EXPECT_TRUE(Same(to.bytes, from.bytes));
}

TEST_P(FabricConformance, MessagesOfAnySizeArriveWhole) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  std::set<size_t> sizes = {0, 7, 1000, 12'288, 100'003};
  for (size_t power = 2; power <= 1 << 16; power *= 2) sizes.insert({power - 1, power, power + 1});
  for (const size_t size_bytes : sizes) EXPECT_OK(link.Exchange(size_bytes, size_bytes));
  for (const size_t size_bytes : {1, 3 << 20, 3, (1 << 20) + 129, 64, 1}) {
    EXPECT_OK(link.Exchange(size_bytes, size_bytes));
  }
}

TEST_P(FabricConformance, AMessageOf64MiBArrivesWhole) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  EXPECT_OK(link.Exchange(64 << 20));
}

TEST_P(FabricConformance, ABufferServesManyMessagesInTurn) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Bytes(9000));
  TestBuffer to(*link.receiver, Bytes(9000));
  for (uint32_t round = 0; round < 300; ++round) {
    std::ranges::copy(Pattern(9000, round), from.bytes.begin());
    ASSERT_OK(link.Move(from.Whole(), to.Whole()));
    ASSERT_TRUE(Same(to.bytes, from.bytes)) << round;
  }
}

TEST_P(FabricConformance, BothDirectionsRunAtOnce) {
  const int ours = Fused(0, 2);
  const int theirs = Fused(2, 2);
  ASSERT_OK_AND_ASSIGN(const TestLink forth, TestLink::Connect(*fabric_, ours, theirs));
  ASSERT_OK_AND_ASSIGN(const TestLink back, TestLink::Connect(*fabric_, theirs, ours));
  for (const auto& [out, in] : {std::pair(4096, 4096), {1 << 20, 1}, {0, 300'000}}) {
    TestBuffer buffers[] = {{*forth.receiver, Bytes(out)},
                            {*back.receiver, Bytes(in)},
                            {*forth.sender, Pattern(out, 1)},
                            {*back.sender, Pattern(in, 2)}};
    std::vector<FabricRequest*> requests;
    for (auto* end : {&forth.receiver, &back.receiver, &forth.sender, &back.sender}) {
      const FabricBuffer buffer = buffers[requests.size()].Whole();
      ASSERT_OK_AND_ASSIGN(requests.emplace_back(), PostSoon(**end, buffer));
    }
    EXPECT_EQ(AwaitAll(requests).value(), std::vector({out, in, out, in}));
    EXPECT_TRUE(Same(buffers[0].bytes, buffers[2].bytes));
    EXPECT_TRUE(Same(buffers[1].bytes, buffers[3].bytes));
  }
}

TEST_P(FabricConformance, ASenderNeedNeverAskAboutItsRequests) {
  constexpr size_t kCount = 8;
  constexpr size_t kBytes = 1 << 20;
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer to(*link.receiver, Bytes(kCount * kBytes));
  std::vector<FabricRequest*> receives(kCount);
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_OK_AND_ASSIGN(receives[i], PostSoon(*link.receiver, to.Part(i * kBytes, kBytes)));
  }
  {
    TestBuffer from(*link.sender, Pattern(kCount * kBytes, 1));
    for (size_t i = 0; i < kCount; ++i) {
      ASSERT_OK(PostSoon(*link.sender, from.Part(i * kBytes, kBytes)));
    }
    EXPECT_EQ(AwaitAll(receives).value(), std::vector<int>(kCount, kBytes));
    EXPECT_TRUE(Same(to.bytes, from.bytes));
  }
  EXPECT_OK(link.Exchange(100));
}

TEST_P(FabricConformance, AReceiverNeedNotAskUntilAllIsSent) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  std::vector<FabricRequest*> receives(11);
  for (FabricRequest*& receive : receives) {
    ASSERT_OK_AND_ASSIGN(receive, PostSoon(*link.receiver, FabricBuffer()));
  }
  for (size_t i = 0; i < receives.size(); ++i) ASSERT_OK(PostSoon(*link.sender, FabricBuffer()));
  EXPECT_OK(AwaitAll(receives));
}

TEST_P(FabricConformance, ASendWaitsForAReceiveAndAFullQueueAsksForPatience) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Pattern(kMaxNetRequests, 1));
  TestBuffer to(*link.receiver, Bytes(kMaxNetRequests));
  const FabricBuffer early = from.Part(0, 1);
  EXPECT_EQ(link.sender->Post({&early, 1}).value(), nullptr);
  std::vector<FabricRequest*> requests;
  for (int i = 0; i < kMaxNetRequests; ++i) {
    ASSERT_OK_AND_ASSIGN(requests.emplace_back(), PostSoon(*link.receiver, to.Part(i, 1)));
  }
  const FabricBuffer extra = to.Part(0, 1);
  EXPECT_EQ(link.receiver->Post({&extra, 1}).value(), nullptr);
  for (int i = 0; i < kMaxNetRequests; ++i) {
    ASSERT_OK_AND_ASSIGN(requests.emplace_back(), PostSoon(*link.sender, from.Part(i, 1)));
  }
  ASSERT_OK(AwaitAll(requests));
  EXPECT_TRUE(Same(to.bytes, from.bytes));
}

// Where the NIC takes a GPU's memory, host memory stands in for that.
TEST_P(FabricConformance, TagsChooseAmongEightBuffersInAnyOrder) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  const bool on_gpu = fabric_->Nic(0).value().takes_gpu_memory;
  std::vector<int> order(kMaxGroupBuffers);
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(1);
  for (uint32_t batch = 0; batch < 12; ++batch) {
    std::deque<TestBuffer> from;
    std::deque<TestBuffer> to;
    for (uint32_t tag = 0; tag < order.size(); ++tag) {
      const size_t size_bytes = random() % (1 << (random() % 18));
      from.emplace_back(*link.sender, Pattern(size_bytes, batch * 8 + tag), on_gpu);
      to.emplace_back(*link.receiver, Bytes(size_bytes), on_gpu);
    }
    std::ranges::shuffle(order, random);
    std::vector<FabricBuffer> group;
    std::vector<int> expected;
    for (const int tag : order) {
      group.push_back(to[tag].Whole(100 + tag));
      expected.push_back(static_cast<int>(to[tag].bytes.size()));
    }
    ASSERT_OK_AND_ASSIGN(FabricRequest* const receive, PostSoon(*link.receiver, group));
    std::ranges::shuffle(order, random);
    std::vector<FabricRequest*> sends;
    for (const int tag : order) {
      ASSERT_OK_AND_ASSIGN(sends.emplace_back(),
                           PostSoon(*link.sender, from[tag].Whole(100 + tag)));
    }
    std::vector<int> sizes(kMaxGroupBuffers, -1);
    ASSERT_OK(Drive([&] { return receive->Test(sizes.data()); }));
    ASSERT_OK(AwaitAll(sends));
    EXPECT_EQ(sizes, expected);
    for (const int tag : order) EXPECT_TRUE(Same(to[tag].bytes, from[tag].bytes));
  }
}

TEST_P(FabricConformance, EachKindOfMemoryIsCarriedAndFlushedOrRefused) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  const bool takes_gpu_memory = fabric_->Nic(0).value().takes_gpu_memory;
  if (Bytes memory(100); !takes_gpu_memory) {
    EXPECT_THAT(link.receiver->Register({.bytes = memory, .on_gpu = true}),
                IsError(kInvalidArgument, "cannot reach a GPU's memory"));
  }
  for (uint32_t round = 0; round < 40; ++round) {
    TestBuffer from(*link.sender, Pattern(10'000, round), takes_gpu_memory && round % 2 == 1);
    const bool to_gpu = takes_gpu_memory && round % 4 >= 2;
    TestBuffer to(*link.receiver, Bytes(10'000), to_gpu);
    const FabricBuffer room = to.Whole();
    ASSERT_OK(link.Move(from.Whole(), room));
    ASSERT_OK_AND_ASSIGN(FabricRequest* const flush, link.receiver->Flush({&room, 1}));
    if (!to_gpu) EXPECT_EQ(flush, nullptr);
    ASSERT_OK(AwaitAll({flush}));
    EXPECT_TRUE(Same(to.bytes, from.bytes));
  }
}

TEST_P(FabricConformance, ABadRequestIsRefusedAndLosesNothing) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Bytes(100));
  Bytes stray(100);
  EXPECT_THAT(PostSoon(*link.sender, FabricBuffer{stray, 0, from.Whole().registration}),
              IsError(kInvalidArgument, "registered"));
  EXPECT_THAT(PostSoon(*link.receiver, from.Whole()), IsError(kInvalidArgument, "registered"));
  EXPECT_THAT(link.receiver->Post({}), IsError(kInvalidArgument, "not 0"));
  EXPECT_THAT(link.receiver->Post(std::vector<FabricBuffer>(9)),
              IsError(kInvalidArgument, "not 9"));
  EXPECT_OK(link.Exchange(100));
}

TEST_P(FabricConformance, AMessageThatIsTooLongFailsBothEnds) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Pattern(101, 1));
  TestBuffer to(*link.receiver, Bytes(200));
  ASSERT_OK_AND_ASSIGN(FabricRequest* const receive, PostSoon(*link.receiver, to.Part(0, 100)));
  const auto told = IsError(kFailedPrecondition, "101 bytes came for a buffer of 100");
  EXPECT_THAT(PostSoon(*link.sender, from.Whole()), told);
  EXPECT_THAT(AwaitAll({receive}), told);
  EXPECT_TRUE(Same(to.bytes, Bytes(200)));
}

TEST_P(FabricConformance, AFinishedSendArrivesThoughItsEndCloses) {
  ASSERT_OK_AND_ASSIGN(TestLink link, Connect());
  TestBuffer to(*link.receiver, Bytes(20'000));
  ASSERT_OK_AND_ASSIGN(FabricRequest* const first, PostSoon(*link.receiver, to.Whole()));
  ASSERT_OK_AND_ASSIGN(FabricRequest* const second, PostSoon(*link.receiver, to.Part(0, 0)));
  {
    TestBuffer from(*link.sender, Pattern(20'000, 1));
    ASSERT_OK_AND_ASSIGN(FabricRequest* const send, PostSoon(*link.sender, from.Whole()));
    ASSERT_OK(AwaitAll({send}));
  }
  link.sender.reset();
  ASSERT_OK(AwaitAll({first}));
  EXPECT_TRUE(Same(to.bytes, Pattern(20'000, 1)));
  EXPECT_THAT(AwaitAll({second}), IsError(kUnavailable, ""));
}

TEST_P(FabricConformance, ASenderHearsThatItsReceiverHasGone) {
  ASSERT_OK_AND_ASSIGN(TestLink link, Connect());
  link.receiver.reset();
  EXPECT_THAT(PostSoon(*link.sender, FabricBuffer()), IsError(kUnavailable, "127.0.0.1"));
}

TEST_P(FabricConformance, TheProcessMayFork) {
  ASSERT_OK_AND_ASSIGN(const TestLink link, Connect());
  TestBuffer from(*link.sender, Bytes(50'000));
  TestBuffer to(*link.receiver, Bytes(50'000));
  int gate[2];
  ASSERT_EQ(pipe(gate), 0);
  const pid_t child = fork();
  if (child == 0) {
    close(gate[1]);
    _exit(static_cast<int>(read(gate[0], gate, 1)));
  }
  // A page that is copied on these writes would no longer be the one that the NIC has.
  std::ranges::copy(Pattern(50'000, 1), from.bytes.begin());
  std::ranges::fill(to.bytes, std::byte{1});
  EXPECT_OK(link.Move(from.Whole(), to.Whole()));
  EXPECT_TRUE(Same(to.bytes, from.bytes));
  for (const int end : gate) close(end);
  EXPECT_EQ(waitpid(child, nullptr, 0), child);
}

}  // namespace rccl
