// What the tests of all networks need.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "base/status.h"

namespace rccl {

using Bytes = std::vector<std::byte>;

inline Bytes Pattern(size_t size_bytes, uint32_t seed) {
  Bytes bytes(size_bytes);
  uint64_t state = seed;
  for (size_t at = 0; at < size_bytes; at += sizeof state) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    const uint64_t word = state ^ state >> 32;
    std::memcpy(&bytes[at], &word, std::min(sizeof word, size_bytes - at));
  }
  return bytes;
}

// Much faster than ==.
inline bool Same(const Bytes& a, const Bytes& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

// Repeats `step` until it is true or fails.
inline absl::Status Drive(absl::FunctionRef<absl::StatusOr<bool>()> step) {
  for (const absl::Time deadline = absl::Now() + absl::Seconds(90); absl::Now() < deadline;) {
    ASSIGN_OR_RETURN(const bool done, step());
    if (done) return absl::OkStatus();
    std::this_thread::yield();
  }
  return absl::DeadlineExceededError("no progress");
}

}  // namespace rccl
