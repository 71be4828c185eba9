// Decides which of a CPU rank's stores go past the caches. Peers see the same data either way.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/reduce/cpu_copy.h"
#include "transport/peer/region.h"

namespace rccl {

// For one neighbour's slots. Where two cores share a cache, a message is fastest through it. Where
// they do not, taking each line back from its reader costs several times as much as going through
// memory. No table says which holds, since threads and virtual cores move, so this times how long a
// line takes to come from the reader, and from memory.
class SlotGauge {
 public:
  // Below this the trip to memory outweighs any gain.
  static constexpr size_t kLeastBytes = 4096;

  // Whether to stream a message of `size_bytes` to `slot`, which it may scribble on.
  bool Streams(std::byte* slot, size_t size_bytes) {
    if (size_bytes < kLeastBytes) return false;
    until_trial_ -= static_cast<int64_t>(size_bytes);
    if (until_trial_ < 0) Try(slot);
    return streams_;
  }

  // Counts a trial's outcome. After one that speaks for the other way, the next follows at once.
  void Note(bool streaming_won);

 private:
  void Try(std::byte* slot);

  int64_t until_trial_ = 0;  // In bytes.
  uint8_t wins_ = 0;         // Of streaming: a bit for each of the last trials.
  bool streams_ = false;
};

// After a short message, for the slot of the `next`, if `credit` shows that to be free. The next is
// likely to be as long, and then goes without a trip to the reader's core first.
inline void ClaimNextSlot(const RegionLayout& layout, std::byte* region, uint64_t next,
                          uint64_t credit, size_t last_bytes) {
  if (next >= credit + layout.depth) return;
  ClaimLines({reinterpret_cast<std::byte*>(layout.Header(region, 0, next)),
              layout.header_bytes + (last_bytes < SlotGauge::kLeastBytes ? last_bytes : 0)});
}

// For the wait for a short message: its data then comes with its flag, rather than a trip later.
inline void FetchSlot(const RegionLayout& layout, std::byte* region, uint64_t message,
                      size_t size_bytes) {
  // A longer one's lines would be taken from its writer again and again.
  if (size_bytes > 512) return;
  const auto* slot = reinterpret_cast<std::byte*>(layout.Header(region, 0, message));
  const size_t end = layout.header_bytes + size_bytes;
  for (size_t at = kCacheLineBytes; at < end; at += kCacheLineBytes) __builtin_prefetch(slot + at);
}

// From this size an output would push its own beginning out of the last cache, which `host_ranks`
// share, so fetching its lines gains nothing.
size_t LeastStreamedOutput(size_t host_ranks);

}  // namespace rccl
