// How a message is shared among paths.
#pragma once

#include <cstddef>
#include <span>

namespace rccl::verbs {

// Some protocols of NCCL need each such block of a message to arrive in one write.
inline constexpr size_t kStripeUnit = 128;

// Where stripe `index` ends. Stripes are in proportion to `speeds`, as far as whole units allow.
constexpr size_t StripeEnd(size_t size_bytes, std::span<const double> speeds, size_t index) {
  if (index + 1 == speeds.size()) return size_bytes;
  double before = 0;
  double all = 0;
  for (size_t i = 0; i < speeds.size(); ++i) {
    all += speeds[i];
    if (i == index) before = all;
  }
  return static_cast<size_t>(static_cast<double>(size_bytes) * before / all) / kStripeUnit *
         kStripeUnit;
}

}  // namespace rccl::verbs
