// The memory that a job's ranks share with each other and with the process that forked them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>

#include "rccl/rccl.h"

namespace rccl::test {

inline constexpr int kMaxRanks = 64;

// Starts as zero pages. The parent reads the texts only after every child has ended.
struct Board {
  static constexpr uint32_t kLeft = std::numeric_limits<uint32_t>::max();
  static constexpr int kMaxFailures = 12;

  struct Seat {
    std::atomic<uint32_t> barriers;  // How many the rank has reached, or kLeft.
    std::atomic<uint32_t> steps;     // How many it has begun; the parent's sign of life.
    char step[512];                  // The latest.
    int64_t number;                  // For the other ranks, between two barriers.
  };

  Seat seats[kMaxRanks];
  ncclUniqueId id;
  std::byte message[sizeof(ncclUniqueId)];  // From one rank to the others, between two barriers.
  std::atomic<int> failure_count;           // May pass kMaxFailures.
  char failures[kMaxFailures][2048];
  char missing_hardware[1024];
};

}  // namespace rccl::test
