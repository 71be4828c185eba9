#include "collectives/gpu/packet_choice.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/sizes.h"

namespace rccl {
namespace {

// Limits on the data that a rank sends: on all its links, at some 300 GB/s, and on each lane.
struct Allowance {
  uint64_t link_bytes;
  uint64_t lane_bytes;

  constexpr uint64_t For(uint32_t lanes) const { return std::min(link_bytes, lane_bytes * lanes); }
};

// Packets send each byte twice. That may cost the 3 µs or so that a plan takes more: on the links
// in all steps together, and on a lane in each.
constexpr Allowance kPackets = {1024 * kKiB, 64 * kKiB};
// Likewise against running in place, which has one fence, for what all steps send.
constexpr Allowance kOverInPlace = {1024 * kKiB, 32 * kKiB};
// What one step, in which everybody sends everything, may send beyond two: the time of a step.
constexpr Allowance kOneShot = {384 * kKiB, 24 * kKiB};
// A further block pays for each this much data that a rank sends.
constexpr uint64_t kBlockBytes = 2 * kKiB;
// Fewer like calls, with others after them, do not pay for a launch of their own.
constexpr size_t kLeastBatch = 4;

// SplitMix64's finalizer. Unlike Abseil's hashes, it is the same in every process.
uint64_t Mix(uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

// Whether a call of `size_bytes` had better take two steps, with slices of `slice_bytes`.
bool Slices(uint64_t size_bytes, uint64_t slice_bytes, uint64_t peers, const RegionLayout& layout) {
  return size_bytes * peers > 2 * slice_bytes * peers + kOneShot.For(layout.lanes);
}

bool Fits(uint64_t words, bool sliced, const RegionLayout& layout) {
  return words * 16 * (sliced ? 2 : 1) <= layout.packet_bytes;
}

// 0 if a plan is better.
int PacketSteps(const Call& call, int ranks, const RegionLayout& layout) {
  const Collective collective = call.collective;
  const uint64_t peers = ranks - 1;
  if (call.size_bytes() >= uint64_t{layout.packet_bytes} * ranks || ranks == 1 ||
      collective == Collective::kAllToAllV || call.op == ReduceOp::kPreMulSum ||
      call.method.algorithm != Algorithm::kStandard) {
    return 0;
  }
  const auto size_bytes = static_cast<uint32_t>(call.size_bytes());
  const uint32_t slice_bytes = Exchange::SliceBytes(size_bytes, ranks);
  const bool sliced =
      (collective == Collective::kAllReduce || collective == Collective::kBroadcast) &&
      Slices(size_bytes, slice_bytes, peers, layout);
  const uint32_t block_bytes = sliced ? slice_bytes : size_bytes;
  const int steps = sliced ? 2 : 1;
  if (!Fits(DivideUp(block_bytes, 8), sliced, layout) ||
      block_bytes * peers * steps > kPackets.link_bytes ||
      block_bytes * peers > kPackets.For(layout.lanes)) {
    return 0;
  }
  return steps;
}

// For Exchange::Of. Slices have many words, and the kernel's straight code for even addresses then
// beats its loop over wider pieces.
uint32_t SkewOf(const Call& call, int steps) {
  const uint32_t skew =
      (reinterpret_cast<uintptr_t>(call.input) | reinterpret_cast<uintptr_t>(call.output)) % 8;
  return steps == 2 && skew == 4 ? 2 : skew;
}

uint32_t BlocksFor(uint64_t sent_bytes, const Call& call, const RegionLayout& layout) {
  return std::min<uint64_t>({DivideUp(sent_bytes, kBlockBytes), layout.lanes,
                             call.max_blocks == 0 ? layout.lanes : call.max_blocks});
}

using Range = std::span<const std::byte>;

// The least that holds both.
Range Cover(Range a, Range b) {
  const std::byte* begin = std::min(a.data(), b.data(), std::less());
  const std::byte* end = std::max(a.data() + a.size(), b.data() + b.size(), std::less());
  return {begin, reinterpret_cast<uintptr_t>(end) - reinterpret_cast<uintptr_t>(begin)};
}

// What calls read and write.
struct Footprint {
  Range input;
  Range output;

  static Footprint Of(const Call& call, uint64_t ranks) {
    const auto range = [&](const std::byte* data, bool has_blocks) {
      return Range(data, call.size_bytes() * (has_blocks ? ranks : 1));
    };
    return {range(call.input, InputHasBlocks(call.collective)),
            range(call.output, OutputHasBlocks(call.collective))};
  }

  bool Conflicts(const Footprint& other) const {
    return Overlap(output, other.output) || Overlap(output, other.input) ||
           Overlap(input, other.output);
  }
};

// How many of the first calls are of one kind, take one step each when alone, and are independent.
size_t LikeCalls(std::span<const Call> calls, int ranks, const RegionLayout& layout) {
  const uint64_t kind = Signature::Of(calls[0]).kind;
  std::array<Footprint, BatchArguments::kMaxCalls> footprints;
  Footprint hull;
  size_t count = 0;
  for (; count < std::min(calls.size(), footprints.size()); ++count) {
    const Call& call = calls[count];
    if (Signature::Of(call).kind != kind || call.bias != nullptr ||
        (count > 0 && call.launch_event != nullptr)) {
      break;
    }
    if (PacketSteps(call, ranks, layout) != 1) break;
    const Footprint own = footprints[count] = Footprint::Of(call, ranks);
    const auto conflicts = [&](const Footprint& other) { return own.Conflicts(other); };
    if (conflicts(hull) && std::ranges::any_of(std::span(footprints).first(count), conflicts)) {
      break;
    }
    hull =
        count == 0 ? own : Footprint{Cover(hull.input, own.input), Cover(hull.output, own.output)};
  }
  return count;
}

}  // namespace

std::optional<PacketLaunch> ChoosePackets(const Call& call, int rank, int ranks,
                                          const RegionLayout& layout) {
  const int steps = PacketSteps(call, ranks, layout);
  if (steps == 0) return std::nullopt;
  const Exchange exchange = Exchange::Of(
      {call.collective, static_cast<uint32_t>(call.root), static_cast<uint32_t>(rank),
       static_cast<uint32_t>(ranks)},
      static_cast<uint32_t>(call.size_bytes()), /*sliced=*/steps == 2, SkewOf(call, steps));
  const uint64_t sent_bytes = uint64_t{exchange.block_bytes} * (ranks - 1);
  const uint32_t blocks = BlocksFor(sent_bytes, call, layout);
  return PacketLaunch{exchange, blocks, static_cast<uint32_t>(DivideUp(exchange.words(), blocks)),
                      sent_bytes * steps <= kOverInPlace.For(layout.lanes)};
}

uint32_t ChooseBatch(std::span<const Call> calls, int ranks, const RegionLayout& layout,
                     BatchArguments& batch) {
  if (calls.size() < 2 || HasRoot(calls[0].collective)) return 0;
  const bool may_slice = calls[0].collective == Collective::kAllReduce;
  const auto words_of = [&](const Call& call, bool sliced) -> uint32_t {
    return DivideUp(sliced ? Exchange::SliceBytes(call.size_bytes(), ranks) : call.size_bytes(), 8);
  };
  size_t count = 0;
  uint64_t whole = 0;
  uint64_t slices = 0;
  for (const Call& call : calls.first(LikeCalls(calls, ranks, layout))) {
    whole += words_of(call, false);
    slices += words_of(call, true);
    const bool sliced = may_slice && (Slices(8 * whole, 8 * slices, ranks - 1, layout) ||
                                      !Fits(whole, false, layout));
    if (!Fits(sliced ? slices : whole, sliced, layout)) break;
    batch.sliced = sliced;
    ++count;
  }
  if (count < std::min(calls.size(), kLeastBatch)) return 0;

  batch.call_count = count;
  batch.word_count = 0;
  batch.digest = 0;
  for (size_t i = 0; i < count; ++i) {
    const Call& call = calls[i];
    batch.items[i] = {call.input, call.output, static_cast<uint32_t>(call.size_bytes()),
                      batch.word_count};
    batch.word_count += words_of(call, batch.sliced);
    batch.digest = Mix(batch.digest + call.size_bytes());
  }
  batch.digest |= 1;
  return BlocksFor(uint64_t{8} * batch.word_count * (ranks - 1), calls[0], layout);
}

}  // namespace rccl
