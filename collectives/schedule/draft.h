// A plan that is being written, and the algorithms that write one.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/status.h"
#include "collectives/schedule/plan_builder.h"
#include "collectives/schedule/shape.h"
#include "collectives/schedule/tree.h"

namespace rccl {

// Where buffers have a block for each rank, a chunk has a piece of each. Where they do not, each
// chunk is itself sliced into blocks.
struct Blocks {
  Cut cut;
  bool sliced;
  uint64_t size_bytes;  // The call's.

  uint64_t OffsetOf(int block) const { return (sliced ? cut.size_bytes : size_bytes) * block; }
  Cut CutOf(int block) const {
    Cut own = cut;
    if (sliced) own.limit = size_bytes - std::min(size_bytes, OffsetOf(block));
    return own;
  }
};

class Draft : public PlanBuilder {
 public:
  // Chunks are whole cache lines, where that wastes little.
  static constexpr uint32_t kLineBytes = 128;

  Draft(const Placement& placement, const Tree& of_tree, int own_rank, const Capacity& offered,
        const Shape& of_call, Plan& plan)
      : PlanBuilder(
            placement, own_rank, of_call.size_bytes,
            {.neighbours = !offered.greets_neighbours, .other_hosts = of_call.method.pass == 0},
            plan),
        tree(of_tree),
        rank(own_rank),
        ranks(of_tree.rank_count()),
        capacity(offered),
        shape(of_call) {}

  void ChooseLanes(uint64_t buffer_bytes);
  // Cuts `size_bytes` into equal chunks, as many for each lane, of which `per_slot` fit a slot.
  Cut CutEvenly(uint64_t size_bytes, uint32_t per_slot);
  // Both of those, for a plan that moves `count` blocks.
  Blocks CutIntoBlocks(int count, uint32_t per_slot);

  // A ring goes in the method's order, or else host by host.
  int PlaceInRing(int of_rank) const;
  // The rank so many `steps` on round the ring from `of_rank`, or back.
  int After(int of_rank, int steps) const;

  // A move from `peer` to the output.
  void Take(int stage, const Cut& cut, int peer, uint64_t output_offset);

  absl::Status Finish();

  const Tree& tree;
  const int rank;
  const int ranks;
  const Capacity& capacity;
  const Shape& shape;

 private:
  uint32_t lanes_ = 1;
  bool too_long_ = false;
};

// Every block goes straight from the rank that has it to the rank that wants it.
void WriteDirect(Draft& draft);
void WriteAllToAllV(Draft& draft, const PairCounts& pairs, uint64_t element_bytes);

// In the fixed order: the reductions, all-gather and broadcast. An all-reduce whose method
// has a ring must have a slice for each rank.
void WriteTree(Draft& draft);
// All-reduce; and reduce, if the tree is one node.
void WriteOneShot(Draft& draft);

// These fold in orders of their own, and without weights. They need two ranks.
void WriteRing(Draft& draft);
void WriteChain(Draft& draft);        // Broadcast and reduce.
void WriteBinaryTrees(Draft& draft);  // All-reduce.

}  // namespace rccl
