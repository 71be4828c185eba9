#include "collectives/schedule/schedule.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/sizes.h"
#include "collectives/schedule/plan_builder.h"

namespace rccl {
namespace {

constexpr uint64_t kMaxChunks = uint64_t{1} << 31;

// Writes one rank's plan for one shape.
class Schedule {
 public:
  Schedule(const Placement& placement, const Tree& tree, int rank, const Capacity& capacity,
           const Shape& shape, Plan& plan)
      : tree_(tree),
        rank_(rank),
        ranks_(tree.rank_count()),
        top_(tree.height()),
        capacity_(capacity),
        shape_(shape),
        out_(placement, rank, shape.size_bytes, plan) {}

  absl::Status Write(const Call& call) {
    switch (shape_.collective) {
      case Collective::kAllReduce:
      case Collective::kReduce:
      case Collective::kReduceScatter:
        if (ranks_ == 1 && !shape_.scales) {
          Direct();
        } else if (shape_.collective != Collective::kReduceScatter && OneShot()) {
          OneShotReduce();
        } else {
          TreeReduce();
        }
        break;
      case Collective::kBroadcast:
        // With two ranks the sliced form would send the same bytes, in more steps.
        OneShot() || ranks_ <= 2 ? Direct() : TreeBroadcast();
        break;
      case Collective::kAllGather:
        TreeAllGather();
        break;
      case Collective::kAllToAllV:
        AllToAllV(call.pairs, SizeBytes(call.type), call.input == call.output);
        break;
      default:
        Direct();
    }
    if (too_long_) {
      return absl::InvalidArgumentError(
          absl::StrCat("count is too large for staging slots of ", capacity_.slot_bytes, " bytes"));
    }
    return out_.Finish(lanes_, capacity_.slot_bytes);
  }

 private:
  bool OneShot() const {
    return top_ == 1 && shape_.size_bytes * (ranks_ - 1) <= capacity_.one_shot_bytes;
  }

  void ChooseLanes(uint64_t buffer_bytes) {
    lanes_ = std::min<uint64_t>(DivideUp(buffer_bytes, capacity_.lane_bytes), capacity_.max_lanes);
  }

  // Cuts `size_bytes` into equal chunks, as many for each lane, of which `per_slot` fit a slot.
  Cut CutEvenly(uint64_t size_bytes, uint32_t per_slot) {
    if (size_bytes == 0) return {};
    uint32_t most = capacity_.slot_bytes / per_slot;
    // Whole cache lines, where that wastes little.
    const uint32_t alignment = std::min<uint64_t>(most, size_bytes) >= 1024 ? 128 : kChunkAlignment;
    most -= most % alignment;
    const uint64_t rounds = DivideUp(size_bytes, uint64_t{lanes_} * most);
    const auto chunk =
        static_cast<uint32_t>(RoundUp(DivideUp(size_bytes, lanes_ * rounds), alignment));
    const uint64_t chunks = DivideUp(size_bytes, chunk);
    too_long_ |= chunks > kMaxChunks;
    return {size_bytes, chunk, chunk, static_cast<uint32_t>(chunks)};
  }

  // Every block goes straight from the rank that has it to the rank that wants it.
  void Direct() {
    const Collective collective = shape_.collective;
    const uint64_t input_stride = InputHasBlocks(collective) ? shape_.size_bytes : 0;
    const uint64_t output_stride = OutputHasBlocks(collective) ? shape_.size_bytes : 0;
    ChooseLanes(std::max(shape_.size_bytes, std::max(input_stride, output_stride) * ranks_));
    const Cut cut = CutEvenly(shape_.size_bytes, 1);
    const auto sends = [&](int from, int to) {
      return (!FromRoot(collective) || from == shape_.root) &&
             (!ToRoot(collective) || to == shape_.root);
    };
    for (int step = 1; step <= ranks_; ++step) {
      const int peer = (rank_ + step) % ranks_;
      if (!sends(rank_, peer) || (peer == rank_ && shape_.in_place)) continue;
      out_.Begin(0, cut);
      out_.FromInput(peer * input_stride);
      peer == rank_ ? out_.ToOutput(rank_ * output_stride) : out_.To(peer);
      out_.End();
    }
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_ && sends(peer, rank_)) Take(1, cut, peer, peer * output_stride);
    }
  }

  // Ranks know only their own pairs, so every lane is used and a pair's size alone cuts it.
  void AllToAllV(const PairCounts& pairs, uint64_t element_bytes, bool same_buffer) {
    lanes_ = capacity_.max_lanes;
    const uint64_t least = std::min(capacity_.slot_bytes, capacity_.lane_bytes);
    const auto cut_pair = [&](uint64_t size_bytes) {
      Cut cut = CutEvenly(size_bytes, 1);
      if (cut.size_bytes >= least || size_bytes == 0) return cut;
      cut.size_bytes = cut.advance = RoundUp(std::min(least, size_bytes), kChunkAlignment);
      cut.chunks = DivideUp(size_bytes, cut.size_bytes);
      return cut;
    };
    for (int step = 1; step <= ranks_; ++step) {
      const int peer = (rank_ + step) % ranks_;
      const uint64_t send_bytes = pairs.send_counts[peer] * element_bytes;
      const uint64_t receive_bytes = pairs.receive_counts[peer] * element_bytes;
      const uint64_t from = pairs.send_offsets[peer] * element_bytes;
      const uint64_t to = pairs.receive_offsets[peer] * element_bytes;
      out_.SignPair(peer, send_bytes, receive_bytes);
      if (send_bytes > 0 && (peer != rank_ || !same_buffer || from != to)) {
        out_.Begin(0, cut_pair(send_bytes));
        out_.FromInput(from);
        peer == rank_ ? out_.ToOutput(to) : out_.To(peer);
        out_.End();
      }
      if (receive_bytes > 0 && peer != rank_) Take(1, cut_pair(receive_bytes), peer, to);
    }
  }

  void Take(int stage, const Cut& cut, int peer, uint64_t output_offset) {
    out_.Begin(stage, cut);
    out_.From(peer);
    out_.ToOutput(output_offset);
    out_.End();
  }

  // The tree is one node, and every rank that wants the result folds all of it.
  void OneShotReduce() {
    ChooseLanes(shape_.size_bytes * ranks_);
    const Cut cut = CutEvenly(shape_.size_bytes, 1);
    const auto wants = [&](int rank) { return !ToRoot(shape_.collective) || rank == shape_.root; };
    out_.Begin(0, cut);
    out_.FromInput(0);
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_ && wants(peer)) out_.To(peer);
    }
    out_.End();
    if (!wants(rank_)) return;
    out_.Begin(1, cut, Move::kFolds | Move::kLowest | Move::kTopmost);
    for (int peer = 0; peer < ranks_; ++peer) peer == rank_ ? out_.FromInput(0) : out_.From(peer);
    out_.ToOutput(0);
    out_.End();
  }

  // The tree schedules move blocks, one for each rank. Where the buffers have such blocks, a chunk
  // has a piece of each. Where they do not, each chunk is itself cut into blocks.

  void CutIntoBlocks(uint32_t blocks_per_slot) {
    const Collective collective = shape_.collective;
    sliced_ = !InputHasBlocks(collective) && !OutputHasBlocks(collective);
    ChooseLanes(sliced_ ? shape_.size_bytes : shape_.size_bytes * ranks_);
    cut_ = CutEvenly(sliced_ ? DivideUp(shape_.size_bytes, ranks_) : shape_.size_bytes,
                     std::max(blocks_per_slot, 1U));
    if (sliced_) cut_.advance *= ranks_;
  }

  int Owner(int level, int block) const { return tree_.Owner(tree_.NodeOf(level, rank_), block); }
  bool Owns(int level, int block) const { return Owner(level, block) == rank_; }

  uint64_t OffsetOf(int block) const {
    return sliced_ ? uint64_t{cut_.size_bytes} * block : shape_.size_bytes * Owner(top_, block);
  }

  Cut CutOf(int block) const {
    Cut cut = cut_;
    if (sliced_) cut.limit = shape_.size_bytes - std::min(shape_.size_bytes, OffsetOf(block));
    return cut;
  }

  void TreeReduce() {
    const Collective collective = shape_.collective;
    const int up = tree_.max_blocks_per_pair();
    CutIntoBlocks(collective == Collective::kAllReduce ? 2 * up
                  : collective == Collective::kReduce  ? up + 1
                                                       : up);
    for (int level = 0; level <= top_; ++level) {
      for (int block = 0; block < ranks_; ++block) {
        // The owner in a lowest node folds straight from its input.
        if (!Owns(level, block) || (level == 0 && Owns(1, block))) continue;
        BeginUpward(level, block);
        if (level < top_) {
          out_.To(Owner(level + 1, block));
        } else if (collective == Collective::kAllReduce) {
          ToChildren(level, block);
        } else if (collective == Collective::kReduce && rank_ != shape_.root) {
          out_.To(shape_.root);
        } else {
          out_.ToOutput(sliced_ ? OffsetOf(block) : 0);
        }
        out_.End();
      }
    }
    if (collective == Collective::kAllReduce) Descend(top_);
    if (collective != Collective::kReduce || rank_ != shape_.root) return;
    for (int block = 0; block < ranks_; ++block) {
      if (!Owns(top_, block)) Take(top_ + 1, CutOf(block), Owner(top_, block), OffsetOf(block));
    }
  }

  void BeginUpward(int level, int block) {
    const std::vector<int>& children = tree_.NodeOf(level, rank_).children;
    const int flags = (level == 1 || children.size() > 1 ? Move::kFolds : 0) |
                      (level == 1 ? Move::kLowest : 0) | (level == top_ ? Move::kTopmost : 0);
    out_.Begin(level, CutOf(block), flags);
    if (level == 0) out_.FromInput(OffsetOf(block));
    for (const int child : children) {
      const int owner = tree_.Owner(tree_.node(level - 1, child), block);
      level == 1 && owner == rank_ ? out_.FromInput(OffsetOf(block)) : out_.From(owner);
    }
  }

  // Whether `rank` needs no copy of `block` from its lowest node.
  bool Has(int rank, int block) const {
    if (shape_.collective == Collective::kBroadcast) return rank == shape_.root;
    return shape_.collective == Collective::kAllGather && rank == Owner(top_, block);
  }

  void ToChildren(int level, int block) {
    for (const int child : tree_.NodeOf(level, rank_).children) {
      const int owner = tree_.Owner(tree_.node(level - 1, child), block);
      if (level == 1 && Has(owner, block)) continue;
      level == 1 && owner == rank_ ? out_.ToOutput(OffsetOf(block)) : out_.To(owner);
    }
  }

  // Hands down the blocks that the topmost owners sent at `top_stage`.
  void Descend(int top_stage) {
    for (int level = top_ - 1; level >= 0; --level) {
      for (int block = 0; block < ranks_; ++block) {
        if (!Owns(level, block) || (level == 0 && (Owns(1, block) || Has(rank_, block)))) continue;
        out_.Begin(top_stage + top_ - level, CutOf(block));
        out_.From(Owner(level + 1, block));
        level == 0 ? out_.ToOutput(OffsetOf(block)) : ToChildren(level, block);
        out_.End();
      }
    }
  }

  void TreeAllGather() {
    CutIntoBlocks(tree_.max_blocks_per_pair());
    int block = 0;
    while (!Owns(top_, block)) ++block;
    // In a tree of one node the own block's copy joins the move that reads it anyway.
    out_.Begin(0, cut_);
    out_.FromInput(0);
    ToChildren(top_, block);
    if (top_ > 1) {
      out_.End();
      out_.Begin(0, cut_);
      out_.FromInput(0);
    }
    if (!shape_.in_place) out_.ToOutput(OffsetOf(block));
    out_.End();
    Descend(0);
  }

  // The root deals the blocks out to their topmost owners, so that it sends each byte about once.
  void TreeBroadcast() {
    CutIntoBlocks(tree_.max_blocks_per_pair() + 1);
    const bool is_root = rank_ == shape_.root;
    for (int block = 0; is_root && block < ranks_; ++block) {
      out_.Begin(0, CutOf(block));
      out_.FromInput(OffsetOf(block));
      if (!Owns(top_, block)) out_.To(Owner(top_, block));
      if (!shape_.in_place) out_.ToOutput(OffsetOf(block));
      out_.End();
    }
    for (int block = 0; block < ranks_; ++block) {
      if (!Owns(top_, block)) continue;
      out_.Begin(1, CutOf(block));
      is_root ? out_.FromInput(OffsetOf(block)) : out_.From(shape_.root);
      ToChildren(top_, block);
      out_.End();
    }
    Descend(1);
  }

  const Tree& tree_;
  const int rank_;
  const int ranks_;
  const int top_;
  const Capacity& capacity_;
  const Shape& shape_;
  PlanBuilder out_;
  uint32_t lanes_ = 1;
  bool too_long_ = false;
  bool sliced_ = false;
  Cut cut_;
};

}  // namespace

Shape Shape::Of(const Call& call, int rank) {
  const uint64_t own_block = call.size_bytes() * rank;
  // As numbers: a pointer that this rank does not use may be null.
  const uint64_t from =
      reinterpret_cast<uintptr_t>(call.input) + (InputHasBlocks(call.collective) ? own_block : 0);
  const uint64_t to =
      reinterpret_cast<uintptr_t>(call.output) + (OutputHasBlocks(call.collective) ? own_block : 0);
  return {.collective = call.collective,
          .in_place = from == to,
          .scales = call.op == ReduceOp::kPreMulSum,
          .root = call.root,
          .size_bytes = call.size_bytes(),
          .max_lanes = call.max_blocks};
}

uint32_t MinSlotBytes(const Tree& tree) {
  return (2 * tree.max_blocks_per_pair() + 1) * kChunkAlignment;
}

absl::Status Scheduler::Make(const Call& call) {
  const Shape shape = Shape::Of(call, rank_);
  if (shape == planned_ && shape.size_bytes != 0) return absl::OkStatus();
  Capacity capacity = capacity_;
  if (shape.max_lanes != 0) capacity.max_lanes = std::min(capacity.max_lanes, shape.max_lanes);
  absl::Status status = Schedule(placement_, tree_, rank_, capacity, shape, plan_).Write(call);
  planned_ = status.ok() ? shape : Shape();
  return status;
}

}  // namespace rccl
