#include "collectives/schedule/tree.h"

#include <algorithm>
#include <utility>

#include "collectives/reduce/fold.h"

namespace rccl {
namespace {

// Merges the children's owners by the middle of the share of the blocks that each has.
std::vector<int> Interleave(std::span<const Tree::Node> below, std::span<const int> children) {
  struct Share {
    int64_t numerator;
    int64_t denominator;
    int rank;
  };
  std::vector<Share> shares;
  for (const int child : children) {
    const std::vector<int>& owners = below[child].owners;
    for (int64_t i = 0; i < std::ssize(owners); ++i) {
      shares.push_back({2 * i + 1, std::ssize(owners), owners[i]});
    }
  }
  std::ranges::stable_sort(shares, [](const Share& a, const Share& b) {
    return a.numerator * b.denominator < b.numerator * a.denominator;
  });
  std::vector<int> merged;
  merged.reserve(shares.size());
  for (const Share& share : shares) merged.push_back(share.rank);
  return merged;
}

}  // namespace

Tree::Tree(const Placement& placement) : levels_(1), places_(placement.rank_count()) {
  for (int rank = 0; rank < placement.rank_count(); ++rank) {
    levels_[0].nodes.push_back({.children = {}, .owners = {rank}});
    levels_[0].seats.push_back({rank, 0});
  }
  std::vector<std::vector<int>> runs;
  runs.reserve(placement.host_count());
  for (int host = 0; host < placement.host_count(); ++host) {
    runs.emplace_back(placement.ranks_on(host).begin(), placement.ranks_on(host).end());
    for (const int rank : runs.back()) {
      places_[rank] = static_cast<int>(ranks_by_place_.size());
      ranks_by_place_.push_back(rank);
    }
  }
  // A host that is one node already gets nodes of one child, which change no value.
  do {
    runs = AddLevel(runs);
  } while (levels_.back().nodes.size() > runs.size());
  host_level_ = height();

  std::vector<int> hosts;
  hosts.reserve(runs.size());
  for (const std::vector<int>& run : runs) hosts.push_back(run[0]);
  runs = {hosts};
  while (runs[0].size() > 1) runs = AddLevel(runs);
}

std::vector<std::vector<int>> Tree::AddLevel(const std::vector<std::vector<int>>& runs) {
  Level level{.nodes = {}, .seats = std::vector<Seat>(rank_count())};
  std::vector<std::vector<int>> joined;
  for (const std::span<const int> run : runs) {
    joined.emplace_back();
    for (size_t first = 0; first < run.size(); first += kMaxFoldSources) {
      const auto children =
          run.subspan(first, std::min<size_t>(kMaxFoldSources, run.size() - first));
      Node node{{children.begin(), children.end()}, Interleave(levels_.back().nodes, children)};
      const int index = static_cast<int>(level.nodes.size());
      for (int i = 0; i < std::ssize(node.owners); ++i) level.seats[node.owners[i]] = {index, i};
      // Within a lowest node a rank sends itself nothing.
      const int size = static_cast<int>(node.owners.size());
      if ((size > 1 || height() > 0) && (level.smallest_node == 0 || size < level.smallest_node)) {
        level.smallest_node = size;
      }
      joined.back().push_back(index);
      level.nodes.push_back(std::move(node));
    }
  }
  levels_.push_back(std::move(level));
  return joined;
}

}  // namespace rccl
