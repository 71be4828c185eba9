// How finely a job's messages can be spread over its tree within the limits of a plan.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "collectives/schedule/tree.h"
#include "topology/placement.h"

namespace rccl {

// The most that one trip up, or down, the tree asks of any rank.
struct Load {
  int remote_links = 0;
  int moves = 0;
  int operands = 0;
  // In blocks that it sends, or receives.
  int local_blocks = 0;
  int remote_blocks = 0;
};

struct Spread {
  int blocks = 1;  // In one pass.
  int passes = 1;
  int per_pair = 1;  // Its BlocksPerPair.
  Load load = {};
};

// No rank sends another more than this many blocks in one trip. A pass takes every `passes`-th of
// the `blocks`.
int BlocksPerPair(const Tree& tree, int blocks, int passes);

// A function of the placement alone, in time that is linear in its ranks.
struct Spreads {
  // In one pass of an all-to-all, a gather or a scatter, so many ranks send to one at most.
  static constexpr int kDirectPeers = 16;

  static Spreads Of(const Placement& placement, const Tree& tree);

  // How many ranks of other hosts a plan may name. Over kMaxRemoteLinks if the job is too large.
  int remote_links = 0;
  // For buffers that have no blocks of their own, from the most slices to one.
  std::vector<Spread> sliced = {};
  Spread blocked = {};                // For those that have one for each rank.
  std::optional<Load> one_shot = {};  // If it fits. A block is the whole message.
  int direct_passes = 1;
  uint32_t least_slot_bytes = 0;  // That all of these need.
};

}  // namespace rccl
