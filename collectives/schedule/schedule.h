// The algorithms: pure functions from a collective and a rank to that rank's plan.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/call/call.h"
#include "collectives/schedule/plan.h"
#include "collectives/schedule/tree.h"
#include "topology/placement.h"

namespace rccl {

// A call without its addresses: all that a plan depends on, but for an all-to-all-v's counts.
struct Shape {
  Collective collective = Collective::kAllReduce;
  // This rank's own block is where it belongs already.
  bool in_place = false;
  // The operator changes even a single rank's values.
  bool scales = false;
  int root = 0;
  uint64_t size_bytes = 0;  // The call's count, in bytes.
  uint32_t max_lanes = 0;   // Below the executor's, if not 0.

  static Shape Of(const Call& call, int rank);
  friend bool operator==(const Shape&, const Shape&) = default;
};

// What an executor offers and prefers. The same on all ranks.
struct Capacity {
  uint32_t max_lanes = 1;
  uint32_t slot_bytes = 0;  // At least MinSlotBytes.
  // A further lane pays when each has this much of a rank's larger buffer.
  uint32_t lane_bytes = 1;
  // While a rank would send no more than this, every rank gets the whole message in one step.
  uint64_t one_shot_bytes = 0;
};

// The least slot in which every schedule over `tree` fits.
uint32_t MinSlotBytes(const Tree& tree);

// Makes the plans of one rank. Not thread-safe. Allocates nothing after construction.
class Scheduler {
 public:
  // Borrows `placement` and `tree`.
  Scheduler(const Placement& placement, const Tree& tree, int rank, const Capacity& capacity)
      : placement_(placement), tree_(tree), rank_(rank), capacity_(capacity) {}

  // The plan of a call that is not empty, valid until the next Make.
  absl::Status Make(const Call& call);
  const Plan& plan() const { return plan_; }

 private:
  const Placement& placement_;
  const Tree& tree_;
  const int rank_;
  const Capacity capacity_;
  Shape planned_;  // Of `plan_`, if its size is not 0: loops repeat their calls.
  Plan plan_;
};

}  // namespace rccl
