// Runs all ranks' plans on symbols instead of numbers.
#pragma once

#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call/call.h"
#include "collectives/schedule/plan.h"
#include "topology/placement.h"

namespace rccl {

// The memory that a rank has for its plans.
struct PlanBounds {
  uint32_t lanes;
  uint32_t slot_bytes;
  int remote_links;
};

// OK if the plans compute `calls`, which are by rank:
// - every output unit holds the right input unit, or the fold of all ranks' in the fixed order (for
//   a ring or binary trees: of each rank's once), and nothing else is written;
// - each message is received in the round after it was sent, so no rank waits for ever and no slot
//   is used again early, and its SlotRange has all of it;
// - no move of a round reads or writes what another writes;
// - the plans keep within `bounds`.
//
// `plans_of` gives a pass's plans by rank, once for each pass. A unit is kChunkAlignment bytes;
// sizes and addresses must be multiples of it. The calls' buffers lie in `addresses`, which is
// never touched.
absl::Status VerifyPlans(const Placement& placement, std::span<const Call> calls,
                         std::span<const std::byte> addresses, const PlanBounds& bounds,
                         absl::FunctionRef<std::span<const Plan* const>(uint32_t pass)> plans_of);

}  // namespace rccl
