// Whether a rank offers to run a collective in place, and what.
#pragma once

#include <cstdint>

#include "collectives/call/call.h"
#include "collectives/windows/direct.h"
#include "collectives/windows/registry.h"

namespace rccl {

// What an executor has and prefers. The same on all ranks.
struct DirectLimits {
  uint32_t max_lanes;
  uint64_t least_bytes;  // Of a rank's larger buffer. Smaller calls are faster with one trip less.
};

// For a communicator on one host. Returns whether it filled `direct`. Allocates nothing.
bool ChooseDirect(const Call& call, int rank, int ranks, const Registry& registry,
                  const DirectLimits& limits, Direct& direct);

}  // namespace rccl
