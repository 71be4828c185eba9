#include <algorithm>

#include "base/sizes.h"
#include "collectives/schedule/draft.h"

namespace rccl {
namespace {

// Those that the rank may exchange blocks with in this pass, itself included. Ranks start at
// different peers. Without a root, pairs go by the sum of their ranks: each pass then gives every
// rank as many senders, and has both directions of a pair, as a call in place needs.
template <typename Visit>
void ForEachPeer(const Draft& draft, const Visit& visit) {
  const Shape& shape = draft.shape;
  const int width = static_cast<int>(DivideUp(draft.ranks, shape.method.passes));
  const int first = width * static_cast<int>(shape.method.pass);
  const int count = std::min(width, draft.ranks - first);
  if (HasRoot(shape.collective) && draft.rank != shape.root) {
    if (draft.rank >= first && draft.rank < first + count) visit(shape.root);
    return;
  }
  const int shift = HasRoot(shape.collective) ? 0 : draft.rank;
  for (int step = 1; step <= count; ++step) {
    visit((first + (draft.rank + shift + step) % count + draft.ranks - shift) % draft.ranks);
  }
}

uint32_t ChunksPerSlot(const Draft& draft) {
  // More would cost more flags than they hide of the first chunk's time.
  constexpr uint64_t kRelayChunks = 4;
  const Capacity& capacity = draft.capacity;
  if (!HasRoot(draft.shape.collective) || capacity.relay_bytes == 0) return 1;
  const uint64_t size_bytes = std::max<uint64_t>(draft.shape.size_bytes, capacity.relay_bytes);
  const uint64_t chunks = std::min(size_bytes / capacity.relay_bytes, kRelayChunks);
  // With whole slots a broadcast's lines at times leave the cache before they are read, and it
  // takes 1.5 times as long. The other calls would lose more by the flags.
  const uint64_t least = draft.shape.collective == Collective::kBroadcast ? 2 : 1;
  return std::max<uint64_t>(
      capacity.slot_bytes / RoundUp(DivideUp(size_bytes, chunks), Draft::kLineBytes), least);
}

}  // namespace

void WriteDirect(Draft& draft) {
  const Shape& shape = draft.shape;
  const Collective collective = shape.collective;
  const int rank = draft.rank;
  const uint64_t input_stride = InputHasBlocks(collective) ? shape.size_bytes : 0;
  const uint64_t output_stride = OutputHasBlocks(collective) ? shape.size_bytes : 0;
  draft.ChooseLanes(std::max(shape.size_bytes, std::max(input_stride, output_stride) *
                                                   DivideUp(draft.ranks, shape.method.passes)));
  const Cut cut = draft.CutEvenly(shape.size_bytes, ChunksPerSlot(draft));
  const auto sends = [&](int from, int to) {
    return (!FromRoot(collective) || from == shape.root) &&
           (!ToRoot(collective) || to == shape.root);
  };
  ForEachPeer(draft, [&](int peer) {
    if (!sends(rank, peer) || (peer == rank && shape.in_place)) return;
    draft.Begin(0, cut);
    draft.FromInput(peer * input_stride);
    peer == rank ? draft.ToOutput(rank * output_stride) : draft.To(peer);
    draft.End();
  });
  ForEachPeer(draft, [&](int peer) {
    if (peer != rank && sends(peer, rank)) draft.Take(1, cut, peer, peer * output_stride);
  });
}

// Ranks know only their own pairs, so every lane is used and a pair's size alone cuts it.
void WriteAllToAllV(Draft& draft, const PairCounts& pairs, uint64_t element_bytes) {
  draft.ChooseLanes(kMaxBufferBytes);
  const uint64_t least = std::min(draft.capacity.slot_bytes, draft.capacity.lane_bytes);
  const auto cut_pair = [&](uint64_t size_bytes) {
    Cut cut = draft.CutEvenly(size_bytes, 1);
    if (cut.size_bytes >= least || size_bytes == 0) return cut;
    cut.size_bytes = cut.advance = RoundUp(std::min(least, size_bytes), kChunkAlignment);
    cut.chunks = DivideUp(size_bytes, cut.size_bytes);
    return cut;
  };
  ForEachPeer(draft, [&](int peer) {
    const bool self = peer == draft.rank;
    const uint64_t send_bytes = pairs.send_counts[peer] * element_bytes;
    const uint64_t receive_bytes = pairs.receive_counts[peer] * element_bytes;
    const uint64_t from = pairs.send_offsets[peer] * element_bytes;
    const uint64_t to = pairs.receive_offsets[peer] * element_bytes;
    draft.SignPair(peer, send_bytes, receive_bytes);
    const uint64_t unplanned = draft.capacity.unplanned_pair_bytes;
    if (send_bytes > unplanned && (!self || !draft.shape.in_place || from != to)) {
      draft.Begin(0, cut_pair(send_bytes));
      draft.FromInput(from);
      self ? draft.ToOutput(to) : draft.To(peer);
      draft.End();
    }
    if (receive_bytes > unplanned && !self) draft.Take(1, cut_pair(receive_bytes), peer, to);
  });
}

}  // namespace rccl
