// Lets a kernel that was launched, or captured, with a registered buffer learn that the
// registration has ended since. Also compiled into kernels.
#pragma once

#include <cstdint>

namespace rccl {

// So many of a communicator's registrations are shared with peers at a time.
inline constexpr uint32_t kMaxSharedRegistrations = 4096;

// A registration has a slot in a table of words, and a guard that is larger than those of the
// slot's earlier ones. When it ends, its guard is stored there.
struct Guard {
  // The word after the slots: how many guards have been stored.
  static constexpr uint32_t kEndedCount = kMaxSharedRegistrations;

  // `serial` counts a communicator's registrations from 1.
  static constexpr uint64_t Of(uint64_t serial, uint32_t slot) {
    return serial * kMaxSharedRegistrations + slot;
  }
  static constexpr uint32_t Slot(uint64_t guard) { return guard % kMaxSharedRegistrations; }
  // `word` is the slot's. The guard 0 stands for no registration, and always holds.
  static constexpr bool Holds(uint64_t guard, uint64_t word) { return guard == 0 || word < guard; }
};

}  // namespace rccl
