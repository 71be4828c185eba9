// A lane's side of region.h's flags and credits, for the kernels that run plans.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstddef>
#include <cstdint>

#include "transport/peer/region.h"

namespace rccl {

// This thread's number among those that do a kind of job, which begin at thread `first` so that
// different waves do different kinds. The block's size is a power of two.
DEVICE_FUNCTION uint32_t IndexFrom(uint32_t first) {
  return (device::ThreadIndex() - first) & (device::BlockSize() - 1);
}

// What a flow's `message` waits for: room if it is sent, else its flag.
class Turn {
 public:
  DEVICE_FUNCTION Turn(const RegionLayout& layout, std::byte* in, bool sends, uint64_t message)
      : flag_(sends ? RegionLayout::Credit(in, device::BlockIndex())
                    : &layout.Header(in, device::BlockIndex(), message)->sequence),
        least_(message + 1 - (sends ? layout.depth : 0)) {}

  // A ring's first messages have none.
  static DEVICE_FUNCTION bool Needed(const RegionLayout& layout, bool sends, uint64_t message) {
    return !sends || message >= layout.depth;
  }

  // Acquire: see region.h. The barrier that follows extends it to the block.
  DEVICE_FUNCTION bool HasCome() const { return device::LoadAcquire(flag_) >= least_; }

 private:
  const uint64_t* flag_;
  uint64_t least_;
};

// Tells the peer that a flow has had `count` messages. It covers the block's accesses before the
// last barrier.
DEVICE_FUNCTION void SignalFlow(const RegionLayout& layout, std::byte* out, bool sends,
                                uint64_t count) {
  const uint32_t lane = device::BlockIndex();
  if (!sends) return device::StoreAfterLoads(RegionLayout::Credit(out, lane), count);
  device::StoreRelease(&layout.Header(out, lane, count - 1)->sequence, count);
}

}  // namespace rccl
