#include "collectives/schedule/schedule.h"

#include <algorithm>
#include <span>

#include "collectives/schedule/draft.h"

namespace rccl {
namespace {

// Returns whether a rank's output may come before its peers have its input.
bool Write(Draft& draft, const Call& call) {
  const Shape& shape = draft.shape;
  const Collective collective = shape.collective;
  const Algorithm algorithm = shape.method.algorithm;
  const uint64_t one_shot_bytes =
      std::max(draft.capacity.one_shot_bytes,
               collective == Collective::kBroadcast ? draft.capacity.one_shot_broadcast_bytes : 0);
  const bool small =
      draft.tree.height() == 1 && shape.size_bytes * (draft.ranks - 1) <= one_shot_bytes;
  if (collective == Collective::kAllToAllV) {
    WriteAllToAllV(draft, call.pairs, SizeBytes(call.type));
    return true;
  }
  if (algorithm == Algorithm::kRing) {
    HasRoot(collective) ? WriteChain(draft) : WriteRing(draft);
  } else if (algorithm == Algorithm::kBinaryTrees) {
    WriteBinaryTrees(draft);
  } else if (Reduces(collective) && (draft.ranks > 1 || shape.scales)) {
    if (algorithm == Algorithm::kOneShot || (small && !InputHasBlocks(collective))) {
      WriteOneShot(draft);
      return true;
    }
    WriteTree(draft);
  } else if (collective == Collective::kAllGather ||
             // With two ranks the sliced form would send the same bytes, in more steps.
             (collective == Collective::kBroadcast && !small && draft.ranks > 2)) {
    WriteTree(draft);
  } else {
    WriteDirect(draft);
  }
  return collective == Collective::kAllToAll;
}

bool IsExchange(const Plan& plan, int rank) {
  if (plan.last_stage != 1 || plan.chunks > 1) return false;
  return std::ranges::all_of(std::span(plan.links, plan.link_count), [&](const Link& link) {
    const auto& [sends, receives] = link.flows;
    const bool other = link.peer != rank;
    return sends.Active({}, 0) == other && !sends.Active({}, 1) && !receives.Active({}, 0) &&
           receives.Active({}, 1) == other;
  });
}

}  // namespace

absl::Status Scheduler::MakeAnew(const Call& call) {
  const Shape shape = Shape::Of(call, rank_);
  Capacity capacity = capacity_;
  if (shape.max_lanes != 0) capacity.max_lanes = std::min(capacity.max_lanes, shape.max_lanes);
  Draft draft(placement_, tree_, rank_, capacity, shape, plan_);
  overwrites_input_ = Write(draft, call) && shape.in_place;
  absl::Status status = draft.Finish();
  planned_ = status.ok() ? shape : Shape();
  is_exchange_ = status.ok() && placement_.host_count() == 1 && IsExchange(plan_, rank_);
  return status;
}

}  // namespace rccl
