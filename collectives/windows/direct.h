// A collective that runs in place, on the ranks' registered buffers. Also compiled into kernels.
//
// No rank knows beforehand what its peers have registered. So each one that could run in place
// sends an offer with its greeting, and waits for all greetings. If one has no offer, all run the
// usual plan. Otherwise each rank folds or copies what it was offered to read into what it was
// offered to write, tells the others that it has finished, and waits until they have too.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/call/signature.h"
#include "collectives/reduce/fold.h"
#include "collectives/schedule/plan.h"

namespace rccl {

inline constexpr int kMaxDirectRanks = kMaxFoldSources;

// What one rank may read and write of another's buffers, in its own addresses. Either may be null.
struct Offer {
  const std::byte* input;
  std::byte* output;
};

struct Direct {
  // Of an all-to-all, with each rank.
  struct Pair {
    uint64_t input_offset;
    uint64_t send_bytes;
    uint64_t receive_bytes;
  };

  // A fold of several sources, or a copy of one.
  struct Job {
    uint64_t size_bytes;
    uint8_t source_count;
    uint8_t target_count;
    uint8_t skew;  // The low four bits of its addresses, or-ed.
  };

  // Jobs' sources and targets together.
  static constexpr int kMaxAddresses = 2 * kMaxDirectRanks;
  // Ranks divide their work at multiples of this, so that they share no cache line.
  static constexpr uint64_t kGrain = 128;

  constexpr uint32_t job_count() const { return pairwise ? ranks : 1; }
  // Of the addresses that job `index` has.
  static constexpr uint32_t FirstAddress(uint32_t index) { return 2 * index; }

  // What is left of job `index` after `begin` bytes. `heard` has each rank's offer to this one.
  // Fills the job's `addresses`: the sources in the order of their ranks, then the targets.
  constexpr Job JobAt(uint32_t index, uint64_t begin, const Offer* heard,
                      std::byte** addresses) const {
    // Each rank starts on another peer.
    const uint32_t next = self + 1 + index;
    const uint32_t peer = next < ranks ? next : next - ranks;
    // Both are read: a choice between their addresses would slow all of a kernel's arguments.
    const uint64_t sizes[] = {size_bytes, pairs[peer].send_bytes};
    const uint64_t end = pairwise ? sizes[1] : sizes[0];
    if (begin >= end || (pairwise && heard[peer].output == nullptr)) return {0, 1, 0, 0};
    uint8_t count = 0;
    uintptr_t bits = 0;
    const auto add = [&](const std::byte* start) {
      if (start == nullptr) return;
      addresses[count++] = const_cast<std::byte*>(start) + begin;
      bits |= __builtin_bit_cast(uintptr_t, start);
    };
    uint8_t sources = 1;
    if (pairwise) {
      add(heard[self].input + pairs[peer].input_offset);
      add(heard[peer].output);
    } else {
      for (uint32_t rank = 0; rank < ranks; ++rank) add(heard[rank].input);
      sources = count;
      for (uint32_t rank = 0; rank < ranks; ++rank) add(heard[rank].output);
    }
    return {count == sources ? 0 : end - begin, sources, static_cast<uint8_t>(count - sources),
            static_cast<uint8_t>(bits % 16)};
  }

  // What the call's signature is for one pair and direction.
  constexpr Signature SignatureWith(uint32_t rank, Direction direction, Signature call) const {
    const uint64_t own = direction == kSend ? pairs[rank].send_bytes : pairs[rank].receive_bytes;
    return {call.collective() == Collective::kAllToAllV ? own : call.size_bytes, call.kind};
  }

  // Only the receiver of a pair sees that its signatures differ, but the sender writes. So an
  // all-to-all greets with the room that it has in place of a weight, and the sender of another
  // size moves nothing. It then hears of the receiver's failure.
  constexpr uint64_t WeightFor(uint32_t rank, uint64_t weight) const {
    return pairwise ? pairs[rank].receive_bytes : weight;
  }
  constexpr Offer Vetted(uint32_t rank, Offer offer, uint64_t their_weight) const {
    if (pairwise && rank != self && their_weight != pairs[rank].send_bytes) offer.output = nullptr;
    return offer;
  }

  Offer offers[kMaxDirectRanks];  // To each rank, this one too.
  uint64_t guards[2];
  uint64_t size_bytes;  // Of this rank's largest job.
  uint8_t ranks;
  uint8_t self;
  uint8_t lanes;  // The same on all ranks.
  bool folds;
  bool pairwise;
  Pair pairs[kMaxDirectRanks];  // Last, since only an all-to-all needs them.
};

}  // namespace rccl
