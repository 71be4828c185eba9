#include "collectives/gpu/packet_choice.h"

#include <algorithm>

#include "base/sizes.h"

namespace rccl {
namespace {

// Limits on the data that a rank sends: on all its links, at some 300 GB/s, and on each lane.
struct Allowance {
  uint64_t link_bytes;
  uint64_t lane_bytes;

  constexpr uint64_t For(uint32_t lanes) const { return std::min(link_bytes, lane_bytes * lanes); }
};

// Packets send each byte of a step twice. That may cost the 3 µs or so of a plan's fences.
constexpr Allowance kPackets = {1024 * kKiB, 64 * kKiB};
// What one step, in which everybody sends everything, may send beyond two: the time of a step.
constexpr Allowance kOneShot = {384 * kKiB, 24 * kKiB};
// A further block pays for each this much data that a rank sends.
constexpr uint64_t kBlockBytes = 2 * kKiB;

}  // namespace

std::optional<PacketLaunch> ChoosePackets(const Call& call, int rank, int ranks,
                                          const RegionLayout& layout) {
  const Collective collective = call.collective;
  if (layout.packet_bytes == 0 || ranks == 1 || collective == Collective::kAllToAllV ||
      call.op == ReduceOp::kPreMulSum || call.method.algorithm != Algorithm::kStandard) {
    return std::nullopt;
  }
  const uint64_t size_bytes = call.size_bytes();
  const uint64_t peers = ranks - 1;
  const uint64_t slice_bytes = DivideUp(size_bytes, uint64_t{16} * ranks) * 16;
  const bool sliced = collective == Collective::kAllReduce &&
                      size_bytes * peers > 2 * slice_bytes * peers + kOneShot.For(layout.lanes);
  const uint64_t block_bytes = sliced ? slice_bytes : size_bytes;
  const uint64_t words = DivideUp(block_bytes, 8);
  if (words * 16 * (sliced ? 2 : 1) > layout.packet_bytes ||
      block_bytes * peers > kPackets.For(layout.lanes)) {
    return std::nullopt;
  }

  const uint32_t everybody = (1U << ranks) - 1;
  const uint32_t root = 1U << call.root;
  const bool is_root = rank == call.root;
  const uint32_t send_to = ToRoot(collective)                 ? root
                           : FromRoot(collective) && !is_root ? 0
                                                              : everybody;
  const uint32_t receive_from = FromRoot(collective)             ? root
                                : ToRoot(collective) && !is_root ? 0
                                                                 : everybody;
  const auto block = static_cast<uint32_t>(block_bytes);
  const uint32_t most_blocks =
      call.max_blocks == 0 ? layout.lanes : std::min<uint32_t>(call.max_blocks, layout.lanes);
  const auto blocks = static_cast<uint32_t>(
      std::min<uint64_t>(DivideUp(block_bytes * peers, kBlockBytes), most_blocks));
  const bool strided = InputHasBlocks(collective) || OutputHasBlocks(collective);
  const uintptr_t skew = reinterpret_cast<uintptr_t>(call.input) |
                         reinterpret_cast<uintptr_t>(call.output) | (strided ? block : 0);
  const uint64_t shortest = sliced ? size_bytes - std::min(size_bytes, block_bytes * peers) : block;
  return PacketLaunch{
      .exchange = {.block_bytes = block,
                   .limit = sliced ? static_cast<uint32_t>(size_bytes) : UINT32_MAX,
                   .input_stride = sliced || InputHasBlocks(collective) ? block : 0,
                   .output_stride = sliced || OutputHasBlocks(collective) ? block : 0,
                   .plain_words = skew % 8 == 0 ? static_cast<uint32_t>(shortest / 8) : 0,
                   .send_to = send_to & ~(1U << rank),
                   .receive_from = receive_from,
                   .mode = sliced                ? Exchange::kFoldAndShare
                           : Reduces(collective) ? Exchange::kFold
                                                 : Exchange::kCopy},
      .blocks = blocks,
      .workers = static_cast<uint32_t>(DivideUp(words, blocks))};
}

}  // namespace rccl
