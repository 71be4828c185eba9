// Sums of 16 bytes at a time in the three common types, with the bits of device_fold.h's.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_fold.h"

namespace rccl {

template <typename Job>
DEVICE_FUNCTION void WithCommonType(DataType type, const Job& job) {
  if (type == DataType::kFloat32) {
    job.template operator()<DataType::kFloat32>();
  } else if (type == DataType::kBfloat16) {
    job.template operator()<DataType::kBfloat16>();
  } else {
    job.template operator()<DataType::kFloat16>();
  }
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

// Of each row. There are `count` terms, and more than half of kMost.
template <int kMost, uint32_t kRows>
DEVICE_FUNCTION void SumRows(DataType type, const device::Vector (&terms)[kMost][kRows], int count,
                             const uint64_t* weights, device::Vector (&sums)[kRows]) {
  WithCommonType(type, [&]<DataType T>() __attribute__((always_inline)) {
#pragma unroll
    for (uint32_t row = 0; row < kRows; ++row) {
      RunningSum<T> sum;
#pragma unroll
      for (int k = 0; k < kMost; ++k) {
        if (k <= kMost / 2 || k < count) sum.Add(terms[k][row], weights[k]);
      }
      sums[row] = sum.Result();
    }
  });
}

}  // namespace rccl
