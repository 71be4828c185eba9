#include "collectives/cpu/streaming.h"

#include <x86intrin.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "base/sizes.h"
#include "collectives/reduce/cpu_copy.h"

namespace rccl {
namespace {

// A trial takes about a microsecond, or under a hundredth of the time that these do.
constexpr int64_t kBytesBetweenTrials = 4 * kMiB;
// Of the last eight. On a busy machine a near reader seems far in about every other trial, whereas
// a far one seldom seems near.
constexpr int kWinsToStream = 7;
// Of a slot: far from the line that its reader polls, and in no order that a prefetcher follows.
constexpr size_t kTrialLines[] = {37, 13, 58, 26};
static_assert((std::ranges::max(kTrialLines) + 1) * kCacheLineBytes <= SlotGauge::kLeastBytes);

uint64_t TicksWhenStored() {
  _mm_mfence();
  _mm_lfence();
  const uint64_t ticks = __rdtsc();
  _mm_lfence();
  return ticks;
}

// One after the other, from wherever they are.
uint64_t TicksToTakeLines(std::byte* slot) {
  const uint64_t start = TicksWhenStored();
  for (const size_t line : kTrialLines) {
    std::atomic_ref(slot[line * kCacheLineBytes]).exchange({});
    _mm_lfence();
  }
  return TicksWhenStored() - start;
}

}  // namespace

void SlotGauge::Try(std::byte* slot) {
  const uint64_t from_reader = TicksToTakeLines(slot);
  for (const size_t line : kTrialLines) _mm_clflush(slot + line * kCacheLineBytes);
  // Through the caches a line travels between the cores twice; streamed, once from memory.
  Note(2 * from_reader > TicksToTakeLines(slot));
}

void SlotGauge::Note(bool streaming_won) {
  wins_ = wins_ << 1 | (streaming_won ? 1 : 0);
  streams_ = std::popcount(wins_) >= kWinsToStream;
  until_trial_ = streaming_won == streams_ ? kBytesBetweenTrials : 0;
}

size_t LeastStreamedOutput(size_t host_ranks) {
  // One core can use about 32 MiB; sysconf would add up an AMD processor's separate caches. A
  // quarter is left for slots and the application, but where streaming is slow even a cache that
  // holds only a part does better.
  const size_t cache_bytes = (IsAmdBeforeZen5() ? 48 : 24) * kMiB;
  // Each rank has an input too.
  return std::max(cache_bytes / (2 * host_ranks), 768 * kKiB);
}

}  // namespace rccl
