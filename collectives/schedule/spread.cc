#include "collectives/schedule/spread.h"

#include <algorithm>
#include <utility>

#include "absl/functional/function_ref.h"
#include "base/sizes.h"
#include "collectives/schedule/plan.h"

namespace rccl {
namespace {

// With more, a block's piece of a slot is too small to be worth a message.
constexpr int kMaxSlices = 512;
// Enough for three levels of hosts. Each has its slots in pinned memory.
constexpr int kUsualRemoteLinks = 32;
constexpr int kGreetingLinks = 2;

int SizeOf(const Tree::Node& node) { return static_cast<int>(node.owners.size()); }
int Quotient(int count, int parts) { return static_cast<int>(DivideUp(count, parts)); }

// Of a pass's blocks, what one owner in a node of `size` has at most.
int Share(int size, int blocks, int passes) { return Quotient(Quotient(blocks, size), passes); }

// With how many owners of a node of size `other` one of a node of size `own` has blocks in common.
int Overlap(int own, int other) {
  if (own % other == 0) return 1;
  return other / own + (other % own == 0 ? 0 : 2);
}

// A node and its children.
struct Family {
  const Tree::Node& node;
  const std::vector<Tree::Node>& below;

  int size() const { return SizeOf(node); }
  int siblings() const { return static_cast<int>(node.children.size()) - 1; }
  // Then a rank deals only with those that have its position in the other children.
  bool even() const {
    return std::ranges::all_of(node.children, [&](int child) {
      return SizeOf(below[child]) * (siblings() + 1) == size();
    });
  }
  int Sum(absl::FunctionRef<int(int child_size)> term) const {
    int sum = 0;
    for (const int child : node.children) sum += term(SizeOf(below[child]));
    return sum;
  }
};

// What the step between a family's node and one of its children adds for a rank of that child.
using Step = absl::FunctionRef<Load(const Family& family, int level, const Tree::Node& child)>;

// The most that the steps on any way from a leaf to the top come to.
Load Heaviest(const Tree& tree, Step step) {
  constexpr int Load::* kFields[] = {&Load::remote_links, &Load::moves, &Load::operands,
                                     &Load::local_blocks, &Load::remote_blocks};
  std::vector<Load> below(tree.rank_count());
  for (int level = 1; level <= tree.height(); ++level) {
    std::vector<Load> above;
    for (const Tree::Node& node : tree.nodes(level)) {
      Load& most = above.emplace_back();
      for (const int child : node.children) {
        Load added = step({node, tree.nodes(level - 1)}, level, tree.node(level - 1, child));
        if (level <= tree.host_level()) {
          added.remote_links = 0;
          added.local_blocks = std::exchange(added.remote_blocks, 0);
        }
        for (const auto field : kFields) {
          most.*field = std::max(most.*field, below[child].*field + added.*field);
        }
      }
    }
    below = std::move(above);
  }
  return below[0];
}

// Slices that follow each other and take the same way are one move.
Spread TreeSpread(const Tree& tree, int blocks, int passes, bool sliced) {
  const auto step = [&](const Family& family, int level, const Tree::Node& child) {
    const int size = SizeOf(child);
    const int own = Share(size, blocks, passes);
    const int parents = Share(family.size(), blocks, passes);
    int moves = own;
    if (sliced) {
      const int bounds = level == 1 ? 0 : Family{child, tree.nodes(level - 2)}.Sum([&](int below) {
        return Overlap(size, below) - 1;
      });
      moves = std::min(own, bounds + Overlap(size, family.size()));
    }
    Load load{.remote_links = family.siblings(),
              .moves = moves,
              .operands = moves * (std::max<int>(static_cast<int>(child.children.size()), 1) + 1),
              .remote_blocks = std::max(own - parents, parents * family.siblings())};
    if (!family.even()) {
      const int sources =
          family.Sum([&](int other) { return std::min(parents, Overlap(family.size(), other)); });
      load.remote_links =
          std::min(family.size() - 1, std::min(own, Overlap(size, family.size())) + sources);
    }
    return load;
  };
  Load load = Heaviest(tree, step);
  // The topmost move, and the copy of a rank's own block.
  load.moves += 2;
  load.operands += kMaxTargets + 3;
  return {Quotient(blocks, passes), passes, BlocksPerPair(tree, blocks, passes), load};
}

Load OneShotLoad(const Tree& tree) {
  return Heaviest(tree, [](const Family& family, int /*level*/, const Tree::Node& child) {
    const int targets = family.Sum([&](int other) { return Quotient(other, SizeOf(child)); }) - 1;
    return Load{.remote_links = targets + (family.even() ? 0 : family.siblings()),
                .remote_blocks = targets};
  });
}

}  // namespace

int BlocksPerPair(const Tree& tree, int blocks, int passes) {
  int sum = 0;
  for (int level = 1; level <= tree.height(); ++level) {
    // A pair carries at most what the parent's owner has.
    const int size = tree.smallest_node(level);
    if (size != 0) sum += Share(size, blocks, passes);
  }
  return std::max(sum, 1);
}

Spreads Spreads::Of(const Placement& placement, const Tree& tree) {
  const int ranks = tree.rank_count();
  const int remote = ranks - placement.smallest_host();
  Spreads spreads{.remote_links = remote};
  if (remote > kUsualRemoteLinks) {
    const int least = TreeSpread(tree, ranks, ranks, false).load.remote_links + kGreetingLinks;
    spreads.remote_links = std::min(remote, std::max(least, kUsualRemoteLinks));
  }
  const auto fits = [&](const Load& load, int trips) {
    return remote == 0 ||
           ((remote == spreads.remote_links ||
             load.remote_links + kGreetingLinks <= spreads.remote_links) &&
            trips * load.moves <= kMaxMoves && trips * load.operands <= kMaxOperands);
  };

  for (int slices = std::min(ranks, kMaxSlices);; slices = Quotient(slices, 2)) {
    const Spread spread = TreeSpread(tree, slices, 1, true);
    if (slices == 1 || fits(spread.load, 2)) spreads.sliced.push_back(spread);
    if (slices == 1 || remote == 0) break;
  }
  for (int passes = Quotient(ranks, kMaxMoves);;
       passes = std::min(ranks, passes + passes / 4 + 1)) {
    spreads.blocked = TreeSpread(tree, ranks, passes, false);
    if (passes == ranks || fits(spreads.blocked.load, 1)) break;
  }
  if (const Load load = OneShotLoad(tree); fits(load, 1)) spreads.one_shot = load;
  if (remote > kDirectPeers) spreads.direct_passes = Quotient(ranks, kDirectPeers);

  const int pieces =
      std::max({2 * spreads.sliced[0].per_pair, spreads.blocked.per_pair, tree.height()});
  spreads.least_slot_bytes = pieces * kChunkAlignment;
  return spreads;
}

}  // namespace rccl
