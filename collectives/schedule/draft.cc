#include "collectives/schedule/draft.h"

#include "absl/strings/str_cat.h"
#include "base/sizes.h"

namespace rccl {
namespace {

constexpr uint64_t kMaxChunks = uint64_t{1} << 31;

}  // namespace

void Draft::ChooseLanes(uint64_t buffer_bytes) {
  lanes_ = std::min<uint64_t>(DivideUp(buffer_bytes, capacity.lane_bytes), capacity.max_lanes);
}

Cut Draft::CutEvenly(uint64_t size_bytes, uint32_t per_slot) {
  if (size_bytes == 0) return {};
  uint32_t most = capacity.slot_bytes / per_slot;
  const uint32_t alignment =
      std::min<uint64_t>(most, size_bytes) >= 1024 ? kLineBytes : kChunkAlignment;
  most = std::max(most - most % alignment, alignment);
  const uint64_t rounds = DivideUp(size_bytes, uint64_t{lanes_} * most);
  const auto chunk =
      static_cast<uint32_t>(RoundUp(DivideUp(size_bytes, lanes_ * rounds), alignment));
  const uint64_t chunks = DivideUp(size_bytes, chunk);
  too_long_ |= chunks > kMaxChunks;
  return {size_bytes, chunk, chunk, static_cast<uint32_t>(chunks)};
}

Blocks Draft::CutIntoBlocks(int count, uint32_t per_slot) {
  const bool sliced = !InputHasBlocks(shape.collective) && !OutputHasBlocks(shape.collective);
  ChooseLanes(sliced ? shape.size_bytes : shape.size_bytes * count);
  Cut cut = CutEvenly(sliced ? DivideUp(shape.size_bytes, count) : shape.size_bytes, per_slot);
  if (sliced) cut.advance *= count;
  return {cut, sliced, shape.size_bytes};
}

int Draft::PlaceInRing(int of_rank) const {
  const RingOrder& ring = shape.method.ring;
  return ring.empty() ? tree.PlaceOf(of_rank) : ring.PlaceOf(of_rank);
}

int Draft::After(int of_rank, int steps) const {
  const RingOrder& ring = shape.method.ring;
  const int place = (PlaceInRing(of_rank) + steps + ranks) % ranks;
  return ring.empty() ? tree.RankAt(place) : ring.RankAt(place);
}

void Draft::Take(int stage, const Cut& cut, int peer, uint64_t output_offset) {
  Begin(stage, cut);
  From(peer);
  ToOutput(output_offset);
  End();
}

absl::Status Draft::Finish() {
  if (too_long_) {
    return absl::InvalidArgumentError(
        absl::StrCat("count is too large for staging slots of ", capacity.slot_bytes, " bytes"));
  }
  return PlanBuilder::Finish(lanes_, capacity.slot_bytes);
}

}  // namespace rccl
