#include "collectives/gpu/parcel_choice.h"

#include <algorithm>
#include <bit>
#include <span>

#include "base/sizes.h"

namespace rccl {
namespace {

// A thread moves one word at a time, where the packet kernel's move one for every rank at once,
// unless the words are not aligned.
constexpr uint32_t kMostWordsForThread = 4;

// Sets the blocks and their runs. Returns how many words the busiest thread has.
uint64_t Deal(const ParcelChooser& chooser, const Call& call, Parcels& parcels) {
  uint32_t largest = 0;
  for (const Parcel& parcel : std::span(parcels.by_rank, chooser.ranks)) {
    largest = std::max({largest, parcel.send_bytes, parcel.receive_bytes});
  }
  const uint64_t words = DivideUp(largest, 8);
  const uint32_t blocks =
      std::min<uint32_t>(chooser.lanes, call.max_blocks == 0 ? kMaxLanes : call.max_blocks);
  const uint64_t run = std::min<uint64_t>(
      std::bit_ceil(std::max<uint64_t>(DivideUp(words, blocks), chooser.wave_size)),
      std::bit_floor(chooser.block_threads / chooser.ranks));
  parcels.run_shift = std::countr_zero(run);
  parcels.blocks = std::min<uint64_t>(blocks, DivideUp(words, run));
  return DivideUp(words, run * blocks);
}

}  // namespace

bool ParcelChooser::FromExchange(const Call& call, const Exchange& exchange,
                                 Parcels& parcels) const {
  // With one peer, the packet kernel's threads have no more to do.
  const bool sums = exchange.mode == Exchange::kFold && ranks > 2 &&
                    IsCommonSum(Arithmetic::Of(call, static_cast<int>(ranks)), ranks, /*skew=*/0);
  if (exchange.mode != Exchange::kCopy && !sums) return false;
  const uint32_t size_bytes = exchange.block_bytes;
  const bool reads = exchange.send_to != 0;
  const bool writes = exchange.receive_from != 0;
  for (size_t peer = 0; peer < ranks; ++peer) {
    const bool receives = (exchange.receive_from >> peer & 1) != 0;
    const bool sends = peer == rank ? receives : (exchange.send_to >> peer & 1) != 0;
    parcels.by_rank[peer] = {sends ? call.input + peer * exchange.input_stride : nullptr,
                             receives ? call.output + peer * exchange.output_stride : nullptr,
                             sends ? size_bytes : 0, receives ? size_bytes : 0};
  }
  if (sums) return Deal(*this, call, parcels) == 1;
  Parcel& own = parcels.by_rank[rank];
  if (own.from == own.to) {
    own = {};
  } else if (reads && writes &&
             Overlap({call.input, size_bytes + size_t{ranks - 1} * exchange.input_stride},
                     {call.output, size_bytes + size_t{ranks - 1} * exchange.output_stride})) {
    // One rank's threads would write what another's have yet to read.
    return false;
  }
  return Deal(*this, call, parcels) <= kMostWordsForThread || exchange.plain_words == 0;
}

bool ParcelChooser::FromPairs(const Call& call, Parcels& parcels) const {
  const PairCounts& pairs = call.pairs;
  const uint64_t unit = SizeBytes(call.type);
  bool all = true;
  const auto taken = [&](size_t count) -> uint32_t {
    all &= count * unit <= largest_pair;
    return count * unit <= largest_pair ? count * unit : 0;
  };
  for (uint32_t peer = 0; peer < ranks; ++peer) {
    Parcel& parcel = parcels.by_rank[peer];
    parcel = {nullptr, nullptr, taken(pairs.send_counts[peer]), taken(pairs.receive_counts[peer])};
    if (parcel.send_bytes != 0) parcel.from = call.input + pairs.send_offsets[peer] * unit;
    if (parcel.receive_bytes != 0) parcel.to = call.output + pairs.receive_offsets[peer] * unit;
  }
  Deal(*this, call, parcels);
  return all;
}

uint32_t ParcelChooser::ThreadsFor(const Parcels& parcels) const {
  // If there is room, a wave more for the greetings.
  return std::min<uint32_t>(block_threads,
                            RoundUp(ranks << parcels.run_shift, wave_size) + wave_size);
}

}  // namespace rccl
