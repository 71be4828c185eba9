// The ways to peers, and the thread that polls them.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "base/cpu_device.h"
#include "base/polling.h"
#include "base/status_matchers.h"
#include "base/test_device.h"
#include "transport/control/test_ranks.h"
#include "transport/net/tcp.h"
#include "transport/peer/arena.h"
#include "transport/peer/doorbell.h"
#include "transport/peer/landing.h"
#include "transport/peer/net_pump.h"
#include "transport/progress/progress_thread.h"

namespace rccl {
namespace {

using enum MemoryKind;
using enum absl::StatusCode;

constexpr RegionLayout kLayout = {.lanes = 2, .slot_bytes = 256 << 10, .packet_bytes = 256};

enum class Fault : uint8_t { kNone, kRefusesImports, kLosesWrites, kHasNoMemory };

// Has every kind of memory, all of it really the host's, and a fault for any of them.
class FaultyDevice final : public TestDevice {
 public:
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(size_t size_bytes, MemoryKind kind) override {
    tried.push_back(kind);
    asked_bytes = faults[kind] == Fault::kHasNoMemory ? size_t{1} << 46 : size_bytes;
    return TestDevice::Allocate(asked_bytes, kHost);
  }
  absl::StatusOr<std::unique_ptr<Memory>> Import(const MemoryHandle& handle) override {
    const Fault fault = faults[tried.back()];
    if (fault == Fault::kRefusesImports) return absl::AbortedError("no peer access");
    return fault == Fault::kLosesWrites ? TestDevice::Allocate(handle.description.size_bytes, kHost)
                                        : TestDevice::Import(handle);
  }

  std::map<MemoryKind, Fault> faults;
  std::vector<MemoryKind> tried;
  size_t asked_bytes = 0;
};

// Three hosts, whose ranks are mixed.
class ArenaTest : public testing::Test {
 protected:
  static constexpr int kRanks = 6;

  ArenaTest() {
    for (int rank = 0; rank < kRanks; ++rank) {
      devices_[rank] = std::make_shared<FaultyDevice>();
      ledgers_[rank] = Ledger::Create(devices_[rank]);
    }
  }

  const std::vector<int>& NeighboursOf(int rank) const {
    return *std::ranges::find_if(hosts_,
                                 [&](auto& host) { return std::ranges::count(host, rank); });
  }

  void Connect(bool self_region) {
    static constexpr MemoryKind kKinds[] = {kVirtual, kIpc, kHost};
    InParallel(kRanks, [&](int rank) {
      arenas_[rank] =
          Arena::Connect(*teams_.ranks[rank], *ledgers_[rank],
                         {NeighboursOf(rank), kLayout, self_region, kKinds}, Patiently());
    });
  }

  // Each rank fills its notice and all its regions, so an overlap or a wrong pair shows.
  void ExpectPairsConnected(bool self_region) {
    const auto each_pair = [&](const auto& visit) {
      for (int rank = 0; rank < kRanks; ++rank) {
        ASSERT_OK(arenas_[rank]);
        const std::vector<int>& neighbours = NeighboursOf(rank);
        ASSERT_EQ(arenas_[rank]->ports().size(), neighbours.size());
        for (int i = 0; i < std::ssize(neighbours); ++i) {
          const Port port = arenas_[rank]->ports()[i];
          const bool absent = neighbours[i] == rank && !self_region;
          ASSERT_EQ(port.in == nullptr, absent);
          ASSERT_EQ(port.out == nullptr, absent);
          if (!absent) visit(rank, neighbours[i], port, arenas_[rank]->Notice(i));
        }
      }
    };
    const auto holds = [](const std::byte* at, ptrdiff_t size_bytes, int value) {
      return std::count(at, at + size_bytes, static_cast<std::byte>(value)) == size_bytes;
    };
    constexpr auto kBytes = static_cast<ptrdiff_t>(kLayout.size_bytes());
    each_pair([&](int rank, int peer, Port port, std::byte* notice) {
      EXPECT_TRUE(holds(port.in, kBytes, 0) && holds(notice, RegionLayout::kLine, 0))
          << rank << " from " << peer;
    });
    each_pair([&](int rank, int peer, Port port, std::byte* notice) {
      std::memset(port.out, 1 + rank * kRanks + peer, kBytes);
      std::memset(notice, 100 + peer, RegionLayout::kLine);
    });
    each_pair([&](int rank, int peer, Port port, std::byte* notice) {
      EXPECT_TRUE(holds(port.in, kBytes, 1 + peer * kRanks + rank) &&
                  holds(notice, RegionLayout::kLine, 100 + peer))
          << rank << " from " << peer;
    });
  }

  const std::vector<std::vector<int>> hosts_ = {{0, 2, 5}, {1, 4}, {3}};
  LoopbackTeams teams_{kRanks};
  std::shared_ptr<FaultyDevice> devices_[kRanks];
  std::shared_ptr<Ledger> ledgers_[kRanks];
  absl::StatusOr<Arena> arenas_[kRanks];
};

TEST_F(ArenaTest, PortsConnectTheRightPairs) {
  for (const bool self_region : {false, true}) {
    Connect(self_region);
    ExpectPairsConnected(self_region);
  }
  for (const auto& device : devices_) EXPECT_EQ(device->tried, std::vector(2, kVirtual));
}

TEST_F(ArenaTest, AllRanksLeaveAKindThatOneCannotImport) {
  devices_[2]->faults[kVirtual] = Fault::kRefusesImports;
  Connect(true);
  ExpectPairsConnected(true);
  for (const auto& device : devices_) EXPECT_EQ(device->tried, std::vector({kVirtual, kIpc}));
  EXPECT_THAT(LastWarning(), testing::ContainsRegex("rank 2 .*no peer access; trying IPC"));
}

TEST_F(ArenaTest, AllRanksLeaveAKindWhoseWritesDoNotArrive) {
  devices_[4]->faults[kVirtual] = devices_[5]->faults[kIpc] = Fault::kLosesWrites;
  Connect(true);
  ExpectPairsConnected(true);
  for (const auto& device : devices_) EXPECT_EQ(device->tried.back(), kHost);
  EXPECT_THAT(LastWarning(), testing::HasSubstr("a write by rank 5 did not arrive; trying host"));
}

TEST_F(ArenaTest, WhenNoKindWorksEveryRankKnowsWhyAndKeepsNothing) {
  for (const MemoryKind kind : {kVirtual, kIpc, kHost}) {
    devices_[1]->faults[kind] = Fault::kRefusesImports;
  }
  Connect(false);
  for (int rank = 0; rank < kRanks; ++rank) {
    EXPECT_THAT(arenas_[rank], IsError(absl::StatusCode::kAborted, "rank 4: no peer access"));
    EXPECT_EQ(ledgers_[rank]->totals(), Totals());
  }
}

TEST_F(ArenaTest, RunningOutOfMemoryIsAnErrorOnEveryRank) {
  devices_[0]->faults[kVirtual] = Fault::kRefusesImports;  // The lesser trouble.
  devices_[4]->faults[kVirtual] = Fault::kHasNoMemory;
  Connect(false);
  for (int rank = 0; rank < kRanks; ++rank) {
    EXPECT_THAT(arenas_[rank], IsError(kResourceExhausted, "rank 4 ("));
    EXPECT_THAT(arenas_[rank], IsError(kResourceExhausted, absl::StrCat(devices_[4]->asked_bytes)));
    EXPECT_EQ(devices_[rank]->tried.size(), 1);
  }
}

TEST(DoorbellTest, OnlyARingSinceArmingEndsANap) {
  alignas(4) std::byte word[4] = {};
  const Doorbell bell(word);
  bell.Ring();
  bell.Arm();
  const absl::Time start = absl::Now();
  EXPECT_FALSE(bell.Nap(absl::Milliseconds(10)));
  EXPECT_GE(absl::Now() - start, absl::Milliseconds(10));

  for (const absl::Duration delay : {absl::ZeroDuration(), absl::Milliseconds(30)}) {
    bell.Arm();
    std::thread neighbour([&] {
      absl::SleepFor(delay);
      bell.Ring();
    });
    if (delay == absl::ZeroDuration()) neighbour.join();
    EXPECT_TRUE(bell.Nap(absl::Seconds(40)));
    if (neighbour.joinable()) neighbour.join();
  }
  EXPECT_LT(absl::Now() - start, absl::Seconds(40));
}

// Three ranks with one port each. The test plays their executors. Its parameter is whether
// connections are two-way.
class NetPumpTest : public testing::TestWithParam<bool> {
 protected:
  static constexpr int kRanks = 3;

  void SetUp() override {
    for (int rank = 0; rank < kRanks; ++rank) {
      ASSERT_OK_AND_ASSIGN(const std::shared_ptr<Net> net, MakeTcpNet("lo"));
      const auto choose = [this, net](int /*peer*/, uint32_t /*lane*/) -> Net& {
        ++nets_chosen_;
        return *net;
      };
      ASSERT_OK_AND_ASSIGN(
          pumps_[rank],
          NetPump::Create(*teams_.ranks[rank], choose, *ledger_,
                          {.layout = kLayout,
                           .two_way = GetParam(),
                           .departed = [this](int peer) { return pumps_[peer] == nullptr; },
                           .withdrawn = [this](int peer) { return peer == withdrawn_; }}));
    }
  }

  absl::Status PumpUntil(const uint64_t* word, uint64_t least) {
    for (const WaitLimit limit = Patiently(); *word < least; std::this_thread::yield()) {
      RETURN_IF_ERROR(limit.Check());
      for (const auto& pump : pumps_) {
        if (pump != nullptr) RETURN_IF_ERROR(pump->Poll().status());
      }
    }
    return absl::OkStatus();
  }

  void Send(int rank, uint32_t lane, int peer, const std::string& text) {
    std::byte* out = pumps_[rank]->ports()[0].out;
    const uint64_t message = sent_[rank][lane]++;
    std::memcpy(kLayout.Data(out, lane, message), text.data(), text.size());
    *kLayout.Header(out, lane, message) = {.sequence = message + 1,
                                           .signature = {text.size(), ~text.size()},
                                           .extra = NetAddress::Pack(peer, 0, text.size())};
  }

  absl::Status AwaitCredits(int rank, uint32_t lane) {
    return PumpUntil(RegionLayout::Credit(pumps_[rank]->ports()[0].in, lane), sent_[rank][lane]);
  }

  absl::StatusOr<std::string> Receive(int rank, uint32_t lane, int peer) {
    const Port port = pumps_[rank]->ports()[0];
    const uint64_t message = received_[rank][lane]++;
    *RegionLayout::Expectation(port.out, lane) = NetAddress::Pack(peer, 0, message + 1);
    const SlotHeader& header = *kLayout.Header(port.in, lane, message);
    RETURN_IF_ERROR(PumpUntil(&header.sequence, message + 1));
    EXPECT_EQ(header.signature[1], ~header.signature[0]);
    return std::string(reinterpret_cast<char*>(kLayout.Data(port.in, lane, message)),
                       header.signature[0]);
  }

  void Leave(int rank) {
    pumps_[rank].reset();
    teams_.ranks[rank].reset();
  }

  void ExpectNamedOnceGone(int gone, int receiver, int sender) {
    const std::string named = absl::StrCat("with rank ", gone, " (");
    Leave(gone);
    EXPECT_THAT(Receive(receiver, 0, gone), IsError(kUnavailable, named));
    Leave(receiver);
    Send(sender, 0, gone, "to nobody");
    EXPECT_THAT(AwaitCredits(sender, 0), IsError(kUnavailable, named));
  }

  LoopbackTeams teams_{kRanks};
  const std::shared_ptr<Ledger> ledger_ = Ledger::Create(MakeCpuDevice());
  std::unique_ptr<NetPump> pumps_[kRanks];
  int withdrawn_ = -1;
  int nets_chosen_ = 0;  // Once for each end of a connection.
  uint64_t sent_[kRanks][kLayout.lanes] = {};
  uint64_t received_[kRanks][kLayout.lanes] = {};
};

INSTANTIATE_TEST_SUITE_P(Ways, NetPumpTest, testing::Bool());

TEST_P(NetPumpTest, AWaitFailsWhileThePutsWriteIsHeldAndOnlyThen) {
  constexpr absl::Duration kPatience = absl::Milliseconds(20);
  std::byte window[4];
  std::atomic<uint64_t> writes = 0;
  absl::Notification release;
  ASSERT_OK_AND_ASSIGN(std::unique_ptr<Net> net, MakeTcpNet("lo"));
  const std::shared_ptr<Landing> landing = Landing::Start(
      *teams_.ranks[1], Always(std::move(net)), kLayout,
      [&](std::byte* /*to*/, std::span<const std::byte> /*data*/) {
        ++writes;
        release.WaitForNotification();
        return absl::OkStatus();
      },
      [](const absl::Status& misuse) { ADD_FAILURE() << misuse; });
  landing->Open(1, window);
  const auto ask = [&](absl::Duration limit, absl::Duration patience) {
    absl::StatusOr<bool> come;
    PollUntil([&] { return (come = landing->TakeSignal(0, false, patience)).value_or(true); },
              limit);
    return come;
  };
  EXPECT_FALSE(ask(3 * kPatience, kPatience).value_or(true)) << "The sender is only late.";

  Send(0, 0, 1 | NetAddress::kOneSided, "");
  kLayout.Header(pumps_[0]->ports()[0].out, 0, 0)->signature[1] =
      reinterpret_cast<uintptr_t>(window);
  Send(0, 0, 1 | NetAddress::kOneSided, "data");
  EXPECT_OK(AwaitCredits(0, 0));
  EXPECT_TRUE(PollUntil([&] { return writes == 1; }, absl::Minutes(1)));
  EXPECT_THAT(ask(absl::Minutes(1), kPatience).status(),
              IsError(kFailedPrecondition, "CUDA_DEVICE_MAX_CONNECTIONS"));
  release.Notify();
  EXPECT_TRUE(ask(absl::Minutes(1), absl::InfiniteDuration()).value_or(false));
  landing->Stop();
}

TEST_P(NetPumpTest, CarriesMessagesInOrderOnEachLane) {
  EXPECT_EQ(pumps_[0]->Poll().value(), NetPump::Activity::kIdle);
  for (const size_t size_bytes : {size_t{0}, size_t{1}, size_t{4097}, size_t{kLayout.slot_bytes}}) {
    const auto text = [&](char letter) { return std::string(size_bytes, letter); };
    Send(0, 0, 1, text('a'));
    Send(0, 0, 1, text('b'));
    Send(0, 1, 1, text('c'));
    Send(1, 0, 0, text('d'));
    EXPECT_TRUE(Receive(1, 1, 0).value() == text('c')) << size_bytes;
    EXPECT_TRUE(Receive(0, 0, 1).value() == text('d')) << size_bytes;
    EXPECT_TRUE(Receive(1, 0, 0).value() == text('a')) << size_bytes;
    EXPECT_TRUE(Receive(1, 0, 0).value() == text('b')) << size_bytes;
    ASSERT_OK(AwaitCredits(0, 0));
    ASSERT_OK(AwaitCredits(0, 1));
    ASSERT_OK(AwaitCredits(1, 0));
  }
  EXPECT_EQ(pumps_[0]->Poll().value(), NetPump::Activity::kIdle);
}

TEST_P(NetPumpTest, AReplyNeedsAConnectionOfItsOwnOnlyIfTheSidesAreIndependent) {
  EXPECT_EQ(pumps_[0]->has_independent_sides(), !GetParam());
  // The lower rank begins on one lane, and the higher on the other.
  for (const int first : {0, 1}) {
    const uint32_t lane = first;
    Send(first, lane, 1 - first, "question");
    ASSERT_EQ(Receive(1 - first, lane, first).value(), "question");
    const int before = nets_chosen_;
    Send(1 - first, lane, first, "answer");
    ASSERT_EQ(Receive(first, lane, 1 - first).value(), "answer");
    EXPECT_EQ(nets_chosen_ == before, GetParam());
  }
}

TEST_P(NetPumpTest, APortTurnsToAnotherPeerAndBack) {
  for (int turn = 0; turn < 5; ++turn) {
    const int peer = 1 + turn % 2;
    const std::string text = absl::StrCat("turn ", turn);
    Send(0, 0, peer, text);
    ASSERT_EQ(Receive(peer, 0, 0).value(), text);
    ASSERT_OK(AwaitCredits(0, 0));
    // Both send at once, and rank 0 gets the one that it asks for.
    for (const int from : {1, 2}) Send(from, 0, 0, absl::StrCat(text, " of ", from));
    for (const int from : {peer, 3 - peer}) {
      ASSERT_EQ(Receive(0, 0, from).value(), absl::StrCat(text, " of ", from));
      ASSERT_OK(AwaitCredits(from, 0));
    }
  }
}

TEST_P(NetPumpTest, ARankThatWithdrewDeliversWhatItSentAndIsThenGivenUp) {
  Send(1, 0, 0, "first");
  ASSERT_OK(Receive(0, 0, 1));
  Send(1, 0, 0, "last");
  ASSERT_OK(AwaitCredits(1, 0));
  withdrawn_ = 1;
  EXPECT_EQ(Receive(0, 0, 1).value(), "last");
  EXPECT_THAT(Receive(0, 0, 1), IsError(kCancelled, "rank 1 ("));
}

TEST_P(NetPumpTest, ACreditedMessageOutlivesItsSender) {
  Send(1, 0, 0, "first");
  ASSERT_OK(Receive(0, 0, 1));
  Send(1, 0, 0, "last");
  ASSERT_OK(AwaitCredits(1, 0));
  Leave(1);
  EXPECT_EQ(Receive(0, 0, 1).value(), "last");
  EXPECT_THAT(Receive(0, 0, 1), IsError(kUnavailable, "with rank 1 ("));
}

TEST_P(NetPumpTest, AHigherRankThatLeftBeforeItsFirstConnectionIsNamed) {
  ExpectNamedOnceGone(2, /*receiver=*/0, /*sender=*/1);
}

TEST_P(NetPumpTest, ALowerRankThatLeftBeforeItsFirstConnectionIsNamed) {
  ExpectNamedOnceGone(0, /*receiver=*/1, /*sender=*/2);
}

TEST(ProgressThreadTest, PollsAsSeldomAsTasksAllowButANewOneAtOnce) {
  ProgressThread thread;
  std::atomic<int> patient_polls = 0;
  std::atomic<int> timed_polls = 0;
  ASSERT_OK_AND_ASSIGN(const auto patient, thread.Add([&] {
    ++patient_polls;
    return absl::InfiniteDuration();
  }));
  ASSERT_TRUE(Eventually([&] { return patient_polls > 0; }));
  absl::SleepFor(absl::Milliseconds(30));
  EXPECT_EQ(patient_polls, 1);

  const absl::Time start = absl::Now();
  ASSERT_OK_AND_ASSIGN(const auto timed, thread.Add([&] {
    ++timed_polls;
    return absl::Milliseconds(10);
  }));
  EXPECT_TRUE(Eventually([&] { return timed_polls >= 4; }));
  EXPECT_GE(absl::Now() - start, absl::Milliseconds(29));
}

TEST(ProgressThreadTest, RemovalWaitsForTheRunningTaskAndLeavesTheOthers) {
  ProgressThread thread;
  std::atomic<int> other_polls = 0;
  std::atomic<bool> running = false;
  std::atomic<bool> removed = false;
  ASSERT_OK_AND_ASSIGN(const auto other, thread.Add([&] {
    ++other_polls;
    return absl::ZeroDuration();
  }));
  ASSERT_OK_AND_ASSIGN(auto slow, thread.Add([&] {
    running = true;
    absl::SleepFor(absl::Milliseconds(5));
    EXPECT_FALSE(removed);
    running = false;
    return absl::Milliseconds(1);
  }));
  ASSERT_TRUE(Eventually([&] { return running.load(); }));
  slow.reset();
  removed = true;
  EXPECT_FALSE(running);
  const int polls = other_polls;
  EXPECT_TRUE(Eventually([&] { return other_polls > polls + 2; }));
}

}  // namespace
}  // namespace rccl
