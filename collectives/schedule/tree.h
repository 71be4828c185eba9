// The fixed order of a reduction, and who computes each part of it.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "topology/placement.h"

namespace rccl {

// Level 0 has a node for each rank. Above it come a host's ranks by eights until each host is one
// node, and then hosts by eights. A node folds its children in order. A value.
//
// A message is cut into blocks, and each node spreads its result for those blocks evenly over its
// own ranks: every block has one owner in every node.
class Tree {
 public:
  struct Node {
    std::vector<int> children;  // Indices in the level below.
    // Its ranks, interleaved from its children's lists. Equal hosts thus give a block to the same
    // local rank on each of them.
    std::vector<int> owners;
  };

  explicit Tree(const Placement& placement);

  int rank_count() const { return static_cast<int>(levels_[0].nodes.size()); }
  // The level of the one topmost node: at least 1.
  int height() const { return static_cast<int>(levels_.size()) - 1; }
  // The level whose nodes are the hosts.
  int host_level() const { return host_level_; }
  const std::vector<Node>& nodes(int level) const { return levels_[level].nodes; }
  const Node& node(int level, int index) const { return levels_[level].nodes[index]; }
  // How many ranks the level's smallest node has, of those in which a rank may send. 0 if none.
  int smallest_node(int level) const { return levels_[level].smallest_node; }
  int IndexOf(int level, int rank) const { return levels_[level].seats[rank].node; }
  const Node& NodeOf(int level, int rank) const { return node(level, IndexOf(level, rank)); }
  // Where `rank` is among its node's owners.
  int PositionOf(int level, int rank) const { return levels_[level].seats[rank].position; }

  static int Owner(const Node& node, int block, int blocks) {
    const auto size = static_cast<int64_t>(node.owners.size());
    return node.owners[size == blocks ? block : block * size / blocks];
  }

  // The leaves from left to right: host by host.
  int RankAt(int place) const { return ranks_by_place_[place]; }
  int PlaceOf(int rank) const { return places_[rank]; }

 private:
  struct Seat {
    int node;
    int position;
  };
  struct Level {
    std::vector<Node> nodes;
    std::vector<Seat> seats;  // By rank.
    int smallest_node = 0;
  };

  // Adds a level that joins each run of nodes by eights, and returns the runs of the new nodes.
  std::vector<std::vector<int>> AddLevel(const std::vector<std::vector<int>>& runs);

  std::vector<Level> levels_;
  int host_level_ = 0;
  std::vector<int> ranks_by_place_;
  std::vector<int> places_;
};

}  // namespace rccl
