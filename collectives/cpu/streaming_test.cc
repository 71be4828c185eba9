#include "collectives/cpu/streaming.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"

namespace rccl {
namespace {

constexpr size_t kLeast = SlotGauge::kLeastBytes;

TEST(SlotGaugeTest, StreamsOnlyWhileThatWinsNearlyEveryTrial) {
  std::vector<std::byte> slot(kLeast);
  SlotGauge gauge;
  // The last outcome agrees with the way, so that no real trial follows.
  const auto streams_after = [&](std::string_view outcomes) {
    for (const char outcome : outcomes) gauge.Note(outcome == 'W');
    return gauge.Streams(slot.data(), kLeast);
  };
  EXPECT_FALSE(streams_after("WWWWWW-"));
  EXPECT_TRUE(streams_after("WWWWWWWW"));
  EXPECT_FALSE(gauge.Streams(slot.data(), kLeast - 1));
  EXPECT_TRUE(streams_after("-W"));
  EXPECT_FALSE(streams_after("-"));
  EXPECT_FALSE(streams_after("WWW-WWW-"));
}

// Whatever else runs, a line in this core's own cache is nearer than memory in most trials.
TEST(SlotGaugeTest, DoesNotStreamToASlotThatIsNear) {
  constexpr int kTrials = 1000;
  std::vector<std::byte> slot(kLeast);
  SlotGauge gauge;
  for (int trial = 0; trial < 8; ++trial) gauge.Note(true);
  int streamed = 0;
  for (int trial = 0; trial < kTrials; ++trial) streamed += gauge.Streams(slot.data(), 1 << 30);
  EXPECT_GT(streamed, 0);
  EXPECT_LT(streamed, kTrials / 2);
}

TEST(SlotGaugeTest, ATrialStaysWithinItsMessage) {
  constexpr std::byte kUntouched{1};
  for (size_t offset = 0; offset < 128; offset += 16) {
    std::vector<std::byte> slot(offset + kLeast + 128, kUntouched);
    SlotGauge().Streams(&slot[offset], kLeast);
    const auto untouched = [&](size_t begin, size_t end) {
      return std::ranges::count(slot.data() + begin, slot.data() + end, kUntouched);
    };
    EXPECT_EQ(untouched(0, offset), offset);
    EXPECT_LT(untouched(offset, offset + kLeast), kLeast);
    EXPECT_EQ(untouched(offset + kLeast, slot.size()), 128);
  }
}

}  // namespace
}  // namespace rccl
