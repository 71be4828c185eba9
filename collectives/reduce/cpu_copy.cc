#include "collectives/reduce/cpu_copy.h"

#include <cpuid.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

// Highway compiles this file once for each instruction set and picks one at run time.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/cpu_copy.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace rccl::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Each of these fetches ahead within the first `reach_bytes` of its source.

// Returns how much it copied: all but a tail.
size_t CopyVectors(const std::byte* source, std::span<std::byte* const> targets, size_t size_bytes,
                   size_t reach_bytes, bool claims) {
  const hn::ScalableTag<uint8_t> d;
  constexpr size_t kLanes = hn::MaxLanes(d);
  const auto* from = reinterpret_cast<const uint8_t*>(source);
  size_t at = 0;
  for (; at + 4 * kLanes <= size_bytes; at += 4 * kLanes) {
    FetchLines(source, reach_bytes, at + kAheadBytes, 4 * kLanes, claims);
    const auto v0 = hn::LoadU(d, from + at);
    const auto v1 = hn::LoadU(d, from + at + kLanes);
    const auto v2 = hn::LoadU(d, from + at + 2 * kLanes);
    const auto v3 = hn::LoadU(d, from + at + 3 * kLanes);
    for (std::byte* target : targets) {
      uint8_t* to = reinterpret_cast<uint8_t*>(target) + at;
      hn::StoreU(v0, d, to);
      hn::StoreU(v1, d, to + kLanes);
      hn::StoreU(v2, d, to + 2 * kLanes);
      hn::StoreU(v3, d, to + 3 * kLanes);
    }
  }
  return at;
}

void StreamLines(const std::byte* source, std::byte* target, size_t size_bytes, size_t reach_bytes,
                 bool claims) {
  const hn::ScalableTag<uint8_t> d;
  const size_t head = std::min(-reinterpret_cast<uintptr_t>(target) % kCacheLineBytes, size_bytes);
  const size_t end = size_bytes - (size_bytes - head) % kCacheLineBytes;
  for (size_t line = head; line < end; line += kCacheLineBytes) {
    FetchLines(source, reach_bytes, line + kAheadBytes, kCacheLineBytes, claims);
    for (size_t at = line; at < line + kCacheLineBytes; at += hn::Lanes(d)) {
      hn::Stream(hn::LoadU(d, reinterpret_cast<const uint8_t*>(source + at)), d,
                 reinterpret_cast<uint8_t*>(target + at));
    }
  }
  // Last, since they may have to wait for their lines.
  if (head != 0) std::memmove(target, source, head);
  if (end != size_bytes) std::memmove(target + end, source + end, size_bytes - end);
}

}  // namespace
}  // namespace rccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rccl {

HWY_EXPORT(CopyVectors);
HWY_EXPORT(StreamLines);

namespace {

void CopyByVectors(const std::byte* source, std::span<std::byte* const> targets, size_t size_bytes,
                   size_t reach_bytes, bool claims) {
  const size_t done =
      HWY_DYNAMIC_DISPATCH(CopyVectors)(source, targets, size_bytes, reach_bytes, claims);
  for (std::byte* target : targets) std::memmove(target + done, source + done, size_bytes - done);
}

// String instructions need not first fetch what they overwrite. But before Zen 5, AMD's are several
// times slower for some distances between source and target.
bool HasFastStrings() {
  // These would not see their accesses.
  if (__has_feature(address_sanitizer) || __has_feature(thread_sanitizer)) return false;
  return !IsAmdBeforeZen5();
}

// Not by memmove, which on AMD processors may avoid them. Later stores are ordered after these.
void CopyByStrings(const std::byte* source, std::byte* target, size_t size_bytes) {
  if (source == target) return;
  asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(size_bytes) : : "memory");
}

}  // namespace

bool IsAmdBeforeZen5() {
  constexpr uint32_t kZen5ExtendedFamily = 0xb;
  // In a virtual machine the question takes microseconds.
  static const bool answer = [] {
    __builtin_cpu_init();
    std::array<uint32_t, 4> words = {};
    __get_cpuid(1, &words[0], &words[1], &words[2], &words[3]);
    return __builtin_cpu_is("amd") && (words[0] >> 20 & 0xff) < kZen5ExtendedFamily;
  }();
  return answer;
}

void CopyLong(const std::byte* source, std::span<std::byte* const> targets, size_t size_bytes,
              Caching caching) {
  const bool claims = caching.claimed != 0;
  if (claims) ClaimLines({source, std::min(size_bytes, kAheadBytes)});
  if (caching.streamed == 0) {
    if (!HasFastStrings()) return CopyByVectors(source, targets, size_bytes, size_bytes, claims);
    for (std::byte* target : targets) CopyByStrings(source, target, size_bytes);
    return;
  }
  if (targets.size() == 1) {
    HWY_DYNAMIC_DISPATCH(StreamLines)(source, targets[0], size_bytes, size_bytes, claims);
    return hwy::FlushStream();
  }
  for (size_t begin = 0; begin < size_bytes; begin += kPieceBytes) {
    FetchLines(source, size_bytes, begin + kAheadBytes, kPieceBytes, claims);
    CopyPiece(source + begin, begin, targets, size_bytes, caching.streamed);
  }
}

void CopyPiece(const std::byte* piece, size_t begin, std::span<std::byte* const> targets,
               size_t size_bytes, uint32_t streamed) {
  const bool last = size_bytes - begin <= kPieceBytes;
  const size_t piece_bytes = last ? size_bytes - begin : kPieceBytes;
  for (size_t i = 0; i < targets.size(); ++i) {
    std::byte* const target = targets[i] + begin;
    if ((streamed >> i & 1) == 0) {
      CopyByVectors(piece, {&target, 1}, piece_bytes, 0, false);
      continue;
    }
    const size_t lag = reinterpret_cast<uintptr_t>(target) % kCacheLineBytes;
    const size_t owed = begin == 0 ? 0 : lag;
    HWY_DYNAMIC_DISPATCH(StreamLines)
    (piece - owed, target - owed, owed + piece_bytes - (last ? 0 : lag), 0, false);
  }
  if (last) hwy::FlushStream();
}

}  // namespace rccl
#endif
