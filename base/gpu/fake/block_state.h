// What kernel code sees of the block that is running it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rccl::gpu::fake {

// Addresses that a device may touch.
struct Window {
  uintptr_t begin = 0;
  uintptr_t end = 0;
  // Added to an address before its use. ThreadSanitizer knows memory by its address, so under it
  // all mappings of the same pages lead to one.
  uintptr_t shift = 0;
  // Another device caches this memory, so its running kernel might never see a flag stored here.
  bool cached_by_peer = false;
};

struct BlockState {
  static constexpr size_t kWindows = 128;

  uint32_t thread_index = 0;
  uint32_t block_index = 0;
  uint32_t block_size = 0;
  uint32_t block_count = 0;
  uint32_t wave_size = 0;
  bool stored = false;       // Tells a block that gets on from one that only waits.
  Window windows[kWindows];  // Those last used, by a hash of the address.
};

extern constinit thread_local BlockState block_state __attribute__((tls_model("initial-exec")));

using LaneValue = uint32_t __attribute__((vector_size(16)));

// These run the block's other threads. It is a fault if only a part of a wave waits for it.
void WaitAtBarrier();
void WaitForWave();
LaneValue PassAlongWave(LaneValue value);  // Returns that of the lane before.
void PauseThread();

// Sets `window` to the one that holds these bytes. Aborts if there is none, or if `address` is not
// a multiple of `size_bytes`.
void FindWindow(uintptr_t address, size_t size_bytes, Window& window);

// Aborts, for a store at system scope to a window that is cached_by_peer.
[[noreturn]] void FaultOnCachedFlag(uintptr_t address);

}  // namespace rccl::gpu::fake
