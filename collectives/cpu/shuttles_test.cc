#include "collectives/cpu/shuttles.h"

#include <algorithm>
#include <deque>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace rccl {
namespace {

constexpr uint32_t kBytes = kLeastShuttleBytes;
using Memory = std::vector<std::byte>;

struct Pair {
  Memory homes[2] = {Memory(size_t{kShuttles} * kBytes), Memory(size_t{kShuttles} * kBytes)};
  Shuttles ranks[2] = {{{homes[0].data(), homes[1].data()}, kBytes},
                       {{homes[1].data(), homes[0].data()}, kBytes}};
};

Memory Slot() { return Memory(kBytes + 64); }

TEST(ShuttlesTest, AnAnswerGoesWhereTheLastMessageWasRead) {
  Pair pair;
  Memory slot = Slot();
  const std::byte* first = nullptr;
  for (uint32_t turn = 0; turn < 6; ++turn) {
    Shuttles& sender = pair.ranks[turn % 2];
    Shuttles& receiver = pair.ranks[1 - turn % 2];
    const uint32_t offset = 1024 * turn;
    const Shuttles::Place place = sender.ToWrite(slot.data(), offset);
    if (turn == 0) first = place.address;
    EXPECT_TRUE(place.in_shuttle);
    EXPECT_EQ(place.address, first);
    EXPECT_EQ(sender.ToWrite(slot.data(), offset + 16).address, first + 16);
    sender.Seal(slot.data());
    EXPECT_EQ(receiver.ToRead(slot.data(), offset + 16).address, first + 16);
    receiver.Keep(slot.data());
  }
}

TEST(ShuttlesTest, AnEmptyMessageTakesNoneAndARankWithoutAnyUsesItsSlot) {
  Pair pair;
  Memory slot = Slot();
  pair.ranks[0].Seal(slot.data());
  for (uint32_t message = 0; message <= kShuttles; ++message) {
    EXPECT_EQ(pair.ranks[0].WouldCarry(kBytes), message < kShuttles);
    const Shuttles::Place place = pair.ranks[0].ToWrite(slot.data(), 0);
    pair.ranks[0].Seal(slot.data());
    EXPECT_EQ(place.in_shuttle, message < kShuttles);
    EXPECT_EQ(place.address == slot.data() + 32, message == kShuttles);
  }
}

TEST(ShuttlesTest, ServeOnlyLongMessagesAndOnlyIfThereAreAny) {
  EXPECT_TRUE(Pair().ranks[0].Serve(kBytes));
  EXPECT_FALSE(Pair().ranks[0].Serve(kBytes - 1));
  EXPECT_FALSE(Shuttles().Serve(kBytes));
}

TEST(ShuttlesTest, NoOrderOfSendsAndReceivesOverwritesAMessageOrLosesAShuttle) {
  Pair pair;
  std::deque<std::pair<Memory, std::byte>> on_the_way[2];  // By sender.
  const auto receive = [&](size_t rank) {
    auto& [slot, value] = on_the_way[1 - rank].front();
    const std::byte* data = pair.ranks[rank].ToRead(slot.data(), 0).address;
    EXPECT_EQ(std::count(data, data + kBytes, value), kBytes);
    pair.ranks[rank].Keep(slot.data());
    on_the_way[1 - rank].pop_front();
  };
  const auto send = [&](size_t rank, std::byte value) {
    Memory& slot = on_the_way[rank].emplace_back(Slot(), value).first;
    const Shuttles::Place place = pair.ranks[rank].ToWrite(slot.data(), 0);
    std::fill_n(place.address, kBytes, value);
    pair.ranks[rank].Seal(slot.data());
    return place.in_shuttle;
  };
  std::mt19937 random(1);
  for (int step = 0; step < 5000; ++step) {
    const size_t rank = random() % 2;
    if (random() % 2 == 0 && on_the_way[rank].size() < 4) {
      send(rank, static_cast<std::byte>(step));
    } else if (!on_the_way[1 - rank].empty()) {
      receive(rank);
    }
  }
  for (const size_t rank : {0, 1}) {
    while (!on_the_way[1 - rank].empty()) receive(rank);
  }
  uint32_t held = 0;
  for (const size_t rank : {0, 1}) {
    while (send(rank, {})) ++held;
  }
  EXPECT_EQ(held, 2 * kShuttles);
}

}  // namespace
}  // namespace rccl
