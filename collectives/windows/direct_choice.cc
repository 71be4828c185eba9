#include "collectives/windows/direct_choice.h"

#include <algorithm>
#include <span>

#include "base/sizes.h"

namespace rccl {
namespace {

using Range = std::span<const std::byte>;

// A further lane pays when each has this much of a rank's work.
constexpr uint64_t kLaneBytes = 4 * kKiB;

// From the first block of an all-to-all-v to the end of the last.
Range Cover(const std::byte* buffer, const size_t* counts, const size_t* offsets, int ranks,
            uint64_t unit) {
  uint64_t begin = UINT64_MAX;
  uint64_t end = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    if (counts[rank] == 0) continue;
    begin = std::min<uint64_t>(begin, offsets[rank]);
    end = std::max<uint64_t>(end, offsets[rank] + counts[rank]);
  }
  return end == 0 ? Range() : Range(buffer + begin * unit, (end - begin) * unit);
}

// Fills a Direct with offers in this rank's own addresses.
class Chooser {
 public:
  Chooser(const Call& call, int rank, int ranks, Direct& direct)
      : call_(call), rank_(rank), ranks_(ranks), size_(call.size_bytes()), direct_(direct) {
    const Collective collective = call.collective;
    if (collective == Collective::kAllToAllV) {
      const PairCounts& pairs = call.pairs;
      const uint64_t unit = SizeBytes(call.type);
      input_ = Cover(call.input, pairs.send_counts, pairs.send_offsets, ranks, unit);
      output_ = Cover(call.output, pairs.receive_counts, pairs.receive_offsets, ranks, unit);
      return;
    }
    if (rank == call.root || !FromRoot(collective)) {
      input_ = {call.input, size_ * (InputHasBlocks(collective) ? ranks : 1)};
    }
    if (rank == call.root || !ToRoot(collective)) {
      output_ = {call.output, size_ * (OutputHasBlocks(collective) ? ranks : 1)};
    }
  }

  Range input() const { return input_; }
  Range output() const { return output_; }

  // Each of these returns the work of a rank that has any.

  // Every rank reads a slice of the inputs and writes it to the outputs. A root whose links carry
  // the whole message already takes none.
  uint64_t InSlices() const {
    const bool root_rests = HasRoot(call_.collective) && ranks_ > 2;
    const uint64_t slice = RoundUp(DivideUp(size_, ranks_ - (root_rests ? 1 : 0)), Direct::kGrain);
    const bool has_it =
        call_.collective == Collective::kBroadcast && input_.data() == output_.data();
    uint64_t begin = 0;
    for (int peer = 0; peer < ranks_ && begin < size_; ++peer) {
      if (root_rests && peer == call_.root) continue;
      direct_.offers[peer] = {input_.empty() ? nullptr : call_.input + begin,
                              output_.empty() || has_it ? nullptr : call_.output + begin};
      if (peer == rank_) direct_.size_bytes = std::min(slice, size_ - begin);
      begin += slice;
    }
    return slice;
  }

  // Every rank reads its block of the buffers that have blocks, or writes it.
  uint64_t InBlocks() const {
    const bool reads = InputHasBlocks(call_.collective);
    for (int peer = 0; peer < ranks_; ++peer) {
      if (reads && !input_.empty()) direct_.offers[peer].input = call_.input + peer * size_;
      if (!reads && !output_.empty()) direct_.offers[peer].output = call_.output + peer * size_;
    }
    Offer& own = direct_.offers[rank_];
    if (reads) own.output = call_.output;
    if (!reads) own.input = call_.input;
    if (!direct_.folds && own.input == own.output) own.output = nullptr;
    return direct_.size_bytes = size_;
  }

  uint64_t InPairs() const {
    direct_.pairwise = true;
    const bool even = call_.collective == Collective::kAllToAll;
    const PairCounts& counts = call_.pairs;
    const uint64_t unit = SizeBytes(call_.type);
    for (int peer = 0; peer < ranks_; ++peer) {
      Direct::Pair& pair = direct_.pairs[peer];
      pair = even ? Direct::Pair{peer * size_, size_, size_}
                  : Direct::Pair{counts.send_offsets[peer] * unit, counts.send_counts[peer] * unit,
                                 counts.receive_counts[peer] * unit};
      if (pair.receive_bytes != 0) {
        direct_.offers[peer].output =
            call_.output + (even ? peer * size_ : counts.receive_offsets[peer] * unit);
      }
      direct_.size_bytes = std::max(direct_.size_bytes, pair.send_bytes);
    }
    direct_.offers[rank_].input = call_.input;
    // No rank knows the others' counts.
    return even ? size_ : kMaxBufferBytes;
  }

 private:
  const Call& call_;
  const int rank_;
  const int ranks_;
  const uint64_t size_;
  Direct& direct_;
  Range input_;
  Range output_;
};

// Turns the offers of one buffer into the peers' addresses. Returns false if it is not registered.
template <typename Pointer>
bool Translate(Pointer Offer::* field, Range buffer, const Registry& registry, Direct& direct,
               uint64_t& guard) {
  std::shared_ptr<const Registration> registration;
  for (int peer = 0; peer < direct.ranks; ++peer) {
    Pointer& address = direct.offers[peer].*field;
    if (peer == direct.self || address == nullptr) continue;
    if (registration == nullptr) registration = registry.Find(buffer);
    if (registration == nullptr) return false;
    address = registration->AddressIn(peer, address);
    guard = registration->guard();
  }
  return true;
}

}  // namespace

bool ChooseDirect(const Call& call, int rank, int ranks, const Registry& registry,
                  const DirectLimits& limits, Direct& direct) {
  const Collective collective = call.collective;
  const bool uneven = collective == Collective::kAllToAllV;
  const bool pairwise = uneven || collective == Collective::kAllToAll;
  const bool blocks = InputHasBlocks(collective) || OutputHasBlocks(collective);
  if (!registry.any() || ranks < 2 || ranks > kMaxDirectRanks ||
      (!uneven && call.size_bytes() * (blocks ? ranks : 1) < limits.least_bytes)) {
    return false;
  }
  direct = {};
  direct.ranks = ranks;
  direct.self = rank;
  direct.folds = Reduces(collective);
  const Chooser chooser(call, rank, ranks, direct);
  // Peers would overwrite what has not been sent yet.
  if (pairwise && Overlap(chooser.input(), chooser.output())) return false;
  const uint64_t work = pairwise ? chooser.InPairs()
                        : blocks ? chooser.InBlocks()
                                 : chooser.InSlices();
  direct.lanes = std::min<uint64_t>({DivideUp(work, kLaneBytes), limits.max_lanes,
                                     call.max_blocks == 0 ? limits.max_lanes : call.max_blocks});
  return Translate(&Offer::input, chooser.input(), registry, direct, direct.guards[0]) &&
         Translate(&Offer::output, chooser.output(), registry, direct, direct.guards[1]);
}

}  // namespace rccl
