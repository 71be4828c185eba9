// Copies on the CPU between memory that other cores have just used.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace rccl {

inline constexpr size_t kCacheLineBytes = 64;

// Such a core's string instructions and streamed stores are slow.
bool IsAmdBeforeZen5();

// What a copy or a fold does with the caches. Its result is the same.
struct Caching {
  // A bit for each target that is written straight to memory, so that its lines are neither fetched
  // first nor kept in the cache. Such stores are ordered before those that follow the call.
  uint32_t streamed = 0;
  // A bit for each source that this core will write next, and so may take from all others.
  uint32_t claimed = 0;
};

// Below this memmove uses vectors itself.
inline constexpr size_t kLongCopyBytes = 1024;
// CopyOnCpu's part from there on.
void CopyLong(const std::byte* source, std::span<std::byte* const> targets, size_t size_bytes,
              Caching caching);

// Writes `source` to each of `targets`, which may equal it but not overlap it otherwise. Any
// alignment.
inline void CopyOnCpu(const std::byte* source, std::span<std::byte* const> targets,
                      size_t size_bytes, Caching caching = {}) {
  if (size_bytes >= kLongCopyBytes || caching.streamed != 0) {
    return CopyLong(source, targets, size_bytes, caching);
  }
  for (std::byte* target : targets) std::memmove(target, source, size_bytes);
}

// Begins to take the lines of `memory` from other cores, so that stores to it need not wait.
inline void ClaimLines(std::span<const std::byte> memory) {
  for (size_t at = 0; at < memory.size(); at += kCacheLineBytes) {
    // Every x86-64 processor either has this or ignores it, which compilers do not assume.
    asm("prefetchw %0" : : "m"(memory[at]));
  }
}

// A processor's own prefetching stops at each page, so loops ask for their sources this far ahead.
inline constexpr size_t kAheadBytes = 2048;

// Begins to fetch the lines of a source of `size_bytes`, from `begin` on for `step_bytes`.
[[gnu::always_inline]] inline void FetchLines(const std::byte* source, size_t size_bytes,
                                              size_t begin, size_t step_bytes, bool claims) {
  if (begin + step_bytes > size_bytes) return;
  if (claims) return ClaimLines({source + begin, step_bytes});
  for (size_t at = 0; at < step_bytes; at += kCacheLineBytes) {
    __builtin_prefetch(source + begin + at);
  }
}

// Small enough for the first-level cache, from which each target then gets it.
inline constexpr size_t kPieceBytes = 2048;

// The same copy, for data that is made a piece at a time. `piece` has the bytes from `begin` on,
// which goes through the multiples of kPieceBytes. The line before `piece` must have those before
// `begin`: a line is streamed whole, with the piece that ends it.
void CopyPiece(const std::byte* piece, size_t begin, std::span<std::byte* const> targets,
               size_t size_bytes, uint32_t streamed);

}  // namespace rccl
