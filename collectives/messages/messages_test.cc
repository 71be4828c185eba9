#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "base/status_matchers.h"
#include "collectives/messages/bundle.h"
#include "collectives/messages/courier.h"

namespace rccl {
namespace {

using enum Collective;
using enum Courier::State;

Call MessageCall(Collective collective, int peer, size_t count) {
  return {.collective = collective, .root = peer, .count = count};
}

std::optional<Message> NoOffer(int /*neighbour*/, const Message& /*receive*/) {
  return std::nullopt;
}

absl::StatusOr<Bundle> BundleOf(std::vector<Call> calls, int rank) {
  const Placement placement(std::vector<std::string>{"a", "b", "a", "b", "a"});
  std::vector<Bundle> bundles;
  RETURN_IF_ERROR(Bundle::Append(calls, placement, rank, NoOffer, bundles));
  EXPECT_EQ(bundles.size(), 1);
  return bundles.at(0);
}

TEST(BundleTest, ManyFarPeersTakeTurnsByDistance) {
  constexpr int kRanks = 2 * kMaxFarQueues + 6;
  constexpr int kRank = 9;
  std::vector<std::string> hosts;
  std::vector<Call> calls;
  for (int peer = 0; peer < kRanks; ++peer) {
    hosts.push_back(std::to_string(peer));
    for (const Collective kind : {kSendTo, kReceiveFrom}) {
      calls.push_back(MessageCall(kind, peer, 1));
    }
  }
  std::vector<Bundle> bundles;
  ASSERT_OK(Bundle::Append(calls, Placement(hosts), kRank, NoOffer, bundles));
  ASSERT_EQ(bundles.size(), 3);
  int distances[2] = {};  // By Direction.
  for (const Bundle& bundle : bundles) {
    int links[2] = {};
    for (const Queue& queue : bundle.queues) {
      if (queue.reach == Queue::kSelf) continue;
      const int ahead = ++distances[queue.direction] * (queue.direction == kSend ? 1 : -1);
      EXPECT_EQ(queue.peer, (kRank + ahead + kRanks) % kRanks);
      EXPECT_EQ(queue.link, ++links[queue.direction]);
      EXPECT_LE(queue.link, kMaxFarQueues);
    }
    EXPECT_EQ(distances[kSend], distances[kReceive]);
  }
  EXPECT_EQ(distances[kSend], kRanks - 1);
}

TEST(BundleTest, KeepsEachPairsOrderAndFindsItsLink) {
  ASSERT_OK_AND_ASSIGN(const Bundle bundle,
                       BundleOf({MessageCall(kSendTo, 4, 1), MessageCall(kReceiveFrom, 2, 2),
                                 MessageCall(kReceiveFrom, 3, 3), MessageCall(kSendTo, 4, 0),
                                 MessageCall(kSendTo, 2, 2), MessageCall(kSendTo, 1, 5)},
                                2));
  std::vector<std::vector<uint64_t>> rows;
  for (const Queue& queue : bundle.queues) {
    auto& row = rows.emplace_back(std::vector<uint64_t>{queue.link, queue.direction, queue.reach});
    for (uint32_t i = 0; i < queue.count; ++i) {
      row.push_back(bundle.messages[queue.first + i].size_bytes);
    }
  }
  EXPECT_EQ(rows, (std::vector<std::vector<uint64_t>>{{1, kSend, Queue::kSelf, 2},
                                                      {2, kSend, Queue::kNear, 1, 0},
                                                      {3, kSend, Queue::kFar, 5},
                                                      {3, kReceive, Queue::kFar, 3}}));
}

TEST(BundleTest, BothEndsOfAPairStartOnOneLane) {
  const auto turn = [](Collective collective, int peer, int rank) {
    return BundleOf({MessageCall(collective, peer, 1)}, rank).value().queues[0].turn;
  };
  EXPECT_EQ(turn(kSendTo, 2, 0), turn(kReceiveFrom, 0, 2));
  EXPECT_EQ(turn(kSendTo, 0, 4), turn(kReceiveFrom, 4, 0));
  EXPECT_NE(turn(kSendTo, 2, 0), turn(kSendTo, 4, 0));
}

TEST(BundleTest, MessagesToOneselfMustPairUp) {
  const auto refused = [](const char* text) {
    return IsError(absl::StatusCode::kFailedPrecondition, text);
  };
  EXPECT_THAT(BundleOf({MessageCall(kReceiveFrom, 1, 4)}, 1),
              refused("0 sends to itself and 1 receives"));
  EXPECT_THAT(BundleOf({MessageCall(kReceiveFrom, 1, 4), MessageCall(kSendTo, 1, 3)}, 1),
              refused("sends 3 bytes to itself, but receives 4"));
}

// As on a GPU, only a release waits for the plain stores before it.
struct LateWords {
  static uint64_t Acquire(const uint64_t* flag) { return *flag; }
  static uint64_t Load(const uint64_t* word) { return *word; }
  static void Store(uint64_t* word, uint64_t value) { under_way.emplace_back(word, value); }
  static void Return(uint64_t* flag, uint64_t value) { *flag = value; }
  static void Expose(uint64_t* flag, uint64_t value) { *flag = value; }
  static void Release(uint64_t* flag, uint64_t value) {
    LandAll();
    *flag = value;
  }

  static void Land(size_t which) {
    if (under_way.empty()) return;
    const auto store = under_way.begin() + static_cast<ptrdiff_t>(which % under_way.size());
    *store->first = store->second;
    under_way.erase(store);
  }
  static void LandAll() {
    while (!under_way.empty()) Land(0);
  }

  static inline std::vector<std::pair<uint64_t*, uint64_t>> under_way;
};

// A sender and a receiver, whose couriers take single steps in a random order.
class Pair {
 public:
  explicit Pair(uint32_t seed) : random_(seed) {
    layouts_.slots = {
        .lanes = 1 + Pick(5), .depth = 2U << Pick(2), .slot_bytes = 256 * (1 + Pick(100))};
    layouts_.near = {.depth = 4, .slot_bytes = 256 * (1 + Pick(4))};
    for (auto& region : regions_) {
      region.resize((layouts_.slots.size_bytes() + layouts_.near.size_bytes()) / 8);
    }
    couriers_.resize(size_t{2} * layouts_.slots.lanes);
    for (Courier& courier : couriers_) courier.Begin({}, 0, {}, {}, {});
  }

  uint32_t Pick(uint32_t bound) { return random_() % bound; }

  uint64_t copied_bytes() const { return copied_bytes_; }
  void EndRegistration(uint64_t guard) { ended_guard_ = guard; }

  // Returns how the receiver's lane 0 ended.
  Courier::State Carry(const std::vector<Message> (&messages)[2]) {
    const auto turn = static_cast<uint8_t>(Pick(256));
    for (uint32_t i = 0; i < couriers_.size(); ++i) {
      const auto end = static_cast<Direction>(i % 2);
      const Port slots{reinterpret_cast<std::byte*>(regions_[end].data()),
                       reinterpret_cast<std::byte*>(regions_[1 - end].data())};
      const size_t tail = layouts_.slots.size_bytes();
      couriers_[i].Begin(
          {0, static_cast<uint32_t>(messages[end].size()), 0, 0, end, Queue::kNear, turn}, i / 2,
          {slots.in + tail, slots.out + tail}, slots, couriers_[i].counts());
    }
    std::vector<Courier::State> states(couriers_.size(), kWaiting);
    for (int idle = 0; idle < 1000; ++idle) {
      if (Pick(4) == 0) LateWords::Land(random_());
      const uint32_t i = Pick(couriers_.size());
      Courier& courier = couriers_[i];
      if (states[i] == kReady) {
        std::copy_n(courier.piece().from, courier.piece().size_bytes, courier.piece().to);
        copied_bytes_ += courier.piece().size_bytes;
        courier.Commit<LateWords>(layouts_);
        states[i] = kWaiting;
        idle = 0;
      } else if (states[i] == kWaiting) {
        states[i] = courier.Poll<LateWords>(
            layouts_, [&](uint32_t index) { return messages[i % 2][index]; },
            [&](uint64_t guard) { return guard != ended_guard_; });
      }
    }
    LateWords::LandAll();
    if (states[kReceive] == kDone) EXPECT_THAT(states, testing::Each(kDone));
    return states[kReceive];
  }

 private:
  std::mt19937 random_;
  MailLayouts layouts_;
  uint64_t copied_bytes_ = 0;
  uint64_t ended_guard_ = UINT64_MAX;
  std::vector<uint64_t> regions_[2];
  std::vector<Courier> couriers_;  // By lane, then Direction.
};

TEST(CourierTest, CarriesAnyMessagesUnderAnyInterleaving) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Pair pair(seed);
    for (int group = 0; group < 3; ++group) {
      std::vector<std::vector<std::byte>> buffers[2];
      std::vector<Message> messages[2];
      for (uint32_t left = 1 + pair.Pick(8); left > 0; --left) {
        // Some are equal, so that an old destination would pass for a new one.
        const size_t size_bytes = pair.Pick(3) == 0 ? 50'000 : pair.Pick(1U << pair.Pick(19));
        for (const Direction end : {kSend, kReceive}) {
          std::byte* data = buffers[end].emplace_back(size_bytes).data();
          if (end == kReceive && size_bytes > 1024 && pair.Pick(2) == 0) {
            messages[end].push_back({data, Message::kOffer});
          }
          messages[end].push_back({data, size_bytes});
        }
        std::ranges::generate(buffers[kSend].back(),
                              [&] { return static_cast<std::byte>(pair.Pick(256)); });
      }
      ASSERT_EQ(pair.Carry(messages), kDone) << "seed " << seed;
      ASSERT_TRUE(buffers[kSend] == buffers[kReceive]) << "seed " << seed;
    }
  }
}

TEST(CourierTest, AnOfferSavesACopyWhileItsGuardHolds) {
  constexpr size_t kBytes = 100'000;
  constexpr uint64_t kGuard = 5;
  for (const bool ended : {false, true}) {
    std::vector<std::byte> from(kBytes, std::byte{7});
    std::vector<std::byte> to(kBytes);
    Pair pair(2);
    if (ended) pair.EndRegistration(kGuard);
    EXPECT_EQ(pair.Carry({{{from.data(), kBytes}},
                          {{to.data(), Message::kOffer | kGuard}, {to.data(), kBytes}}}),
              kDone);
    EXPECT_EQ(from, to);
    EXPECT_EQ(pair.copied_bytes(), ended ? 2 * kBytes : kBytes);
  }
}

TEST(CourierTest, AnOfferedBufferIsUntouchedIfTheSizesDiffer) {
  constexpr size_t kBytes = 70'000;
  for (const size_t sent : {kBytes - 1, kBytes + 1}) {
    std::vector<std::byte> from(sent, std::byte{7});
    std::vector<std::byte> to(kBytes);
    EXPECT_EQ(
        Pair(3).Carry({{{from.data(), sent}}, {{to.data(), Message::kOffer}, {to.data(), kBytes}}}),
        kMismatch);
    EXPECT_EQ(std::ranges::count(to, std::byte{0}), kBytes);
  }
}

TEST(CourierTest, SizesThatDifferAreSeenWhicheverWayEachWouldGo) {
  constexpr size_t kSizes[] = {0, 100, 70'000, 200'000};
  for (const size_t sent : kSizes) {
    for (const size_t received : kSizes) {
      std::vector<std::byte> from(sent);
      std::vector<std::byte> to(received);
      EXPECT_EQ(Pair(1).Carry({{{from.data(), sent}}, {{to.data(), received}}}),
                sent == received ? kDone : kMismatch);
    }
  }
}

}  // namespace
}  // namespace rccl
