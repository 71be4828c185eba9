// What a plan depends on, beside the placement and the rank.
#pragma once

#include <cstdint>

#include "collectives/call/arithmetic.h"
#include "collectives/call/call.h"

namespace rccl {

// A call without its addresses, and without an all-to-all-v's counts.
struct Shape {
  Collective collective = Collective::kAllReduce;
  // This rank's own block is where it belongs already.
  bool in_place = false;
  // The operator changes the values even of a communicator's only rank.
  bool scales = false;
  bool alters_lone_values = false;
  int root = 0;
  uint64_t size_bytes = 0;  // The call's count, in bytes.
  uint32_t max_lanes = 0;   // Below the executor's, if not 0.
  Method method = {};

  static Shape Of(const Call& call, int rank) {
    const uint64_t own_block = call.size_bytes() * rank;
    // As numbers: a pointer that this rank does not use may be null.
    const uint64_t from =
        reinterpret_cast<uintptr_t>(call.input) + (InputHasBlocks(call.collective) ? own_block : 0);
    const uint64_t to = reinterpret_cast<uintptr_t>(call.output) +
                        (OutputHasBlocks(call.collective) ? own_block : 0);
    return {.collective = call.collective,
            .in_place = from == to,
            .scales = call.op == ReduceOp::kPreMulSum,
            .alters_lone_values = Reduces(call.collective) && AltersLoneValues(call),
            .root = call.root,
            .size_bytes = call.size_bytes(),
            .max_lanes = call.max_blocks,
            .method = call.method};
  }

  friend bool operator==(const Shape&, const Shape&) = default;
};

// What an executor offers and prefers. The same on all ranks.
struct Capacity {
  uint32_t max_lanes = 1;
  uint32_t slot_bytes = 0;  // At least Spreads::least_slot_bytes.
  // A further lane pays when each has this much of a rank's larger buffer.
  uint32_t lane_bytes = 1;
  // If not 0, what goes straight to or from a root is cut into a few chunks of about this or more,
  // so that its reader works while its writer does.
  uint32_t relay_bytes = 0;
  // While a rank would send no more than this, all ranks of a lone node get the whole message in
  // one step.
  uint64_t one_shot_bytes = 0;
  // The same for a broadcast, if it is more.
  uint64_t one_shot_broadcast_bytes = 0;
  // The executor moves the pairs of an all-to-all-v that have at most this much. Plans only sign
  // them.
  uint32_t unplanned_pair_bytes = 0;
  bool greets_neighbours = false;  // By itself, so that plans need not.
};

}  // namespace rccl
