// Sums of 16 bytes at a time in the three common types, with the bits of device_fold.h's.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_fold.h"

namespace rccl {

// Calls the template `job` for the type of a common sum.
template <typename Job>
DEVICE_FUNCTION auto WithSumType(DataType type, const Job& job) {
  if (type == DataType::kFloat32) return job.template operator()<DataType::kFloat32>();
  if (type == DataType::kBfloat16) return job.template operator()<DataType::kBfloat16>();
  return job.template operator()<DataType::kFloat16>();
}

template <DataType T>
class RunningSum {
 public:
  DEVICE_FUNCTION RunningSum() {
    // Adding to -0 changes no number.
#pragma unroll
    for (float& total : totals_) total = -0.0F;
  }

  DEVICE_FUNCTION void Add(device::Vector term, uint64_t weight) {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const uint32_t at = i * E::kBits;
      totals_[i] += E::Widen(term[at / 32] >> at % 32) * E::FromWeight(weight);
    }
  }

  DEVICE_FUNCTION device::Vector Result() const {
    device::Vector result;
#pragma unroll
    for (size_t i = 0; i < 4; ++i) {
      if constexpr (kCount == 4) {
        result[i] = E::Narrow(totals_[i]);
      } else {
        result[i] = NarrowTwo<T>(totals_[2 * i], totals_[2 * i + 1]);
      }
    }
    return result;
  }

 private:
  using E = Element<T>;
  static constexpr uint32_t kCount = 128 / E::kBits;

  float totals_[kCount];
};

}  // namespace rccl
