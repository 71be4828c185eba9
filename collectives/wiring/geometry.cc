#include "collectives/wiring/geometry.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "base/sizes.h"

namespace rccl {
namespace {

constexpr size_t kStagingBytes = 23 * kMiB;
constexpr size_t kPacketBytes = 6 * kMiB;
constexpr size_t kMailBytes = 896 * kKiB;

// Larger slots no longer stay in the cache between their writer and their reader. A GPU with few
// peers or lanes may have larger ones than usual, as far as they all come to kCachedGpuBytes.
constexpr size_t kUsualGpuSlot = 64 * kKiB;
constexpr size_t kLargestGpuSlot = 512 * kKiB;
constexpr size_t kCachedGpuBytes = 8 * kMiB;
constexpr size_t kLargestCpuSlot = 128 * kKiB;
// CPU ranks that share a core share its cache too. Each step of a plan costs them a turn on it, in
// which they could have added up or copied this much.
constexpr size_t kLargestCrowdedSlot = 64 * kKiB;
constexpr size_t kCrowdedOneShotBytes = 32 * kKiB;
constexpr size_t kCrowdedBroadcastBytes = 512 * kKiB;
// A lane whose slots are smaller spends its time on flags.
constexpr size_t kLeastUsefulSlot = 32 * kKiB;
// Larger messages are faster on several lanes, even with a trip more.
constexpr size_t kLargestMailSlot = 32 * kKiB;
// Running in place takes two trips and, on a GPU, two fences. Below these a single trip is faster.
constexpr size_t kLeastDirectOnGpu = 256 * kKiB;
constexpr size_t kLeastDirectOnCpu = 16 * kKiB;
// Each lane has its own connections.
constexpr uint32_t kMaxLanesAcrossHosts = 4;
// A lane waits for the network once a round, so there larger slots pay. Those for it are in host
// memory.
constexpr size_t kLargestNetSlot = 512 * kKiB;
constexpr size_t kLeastNetSlot = 128 * kKiB;
// A further lane pays for each this much of a buffer. Between hosts it adds a message to each peer.
constexpr size_t kLaneBytes = 16 * kKiB;
constexpr size_t kLaneBytesAcrossHosts = 256 * kKiB;
// A lane moves this much as packets in the time of a plan's fence and flags.
constexpr size_t kParcelLaneBytes = 32 * kKiB;
// A CPU copies this much in the time of a flag's trip.
constexpr size_t kRelayBytes = 8 * kKiB;
constexpr size_t kNetBytes = 32 * kMiB;
constexpr size_t kFarMailBytes = 16 * kMiB;

// Only a slot of whole lines has room at its end for a message that a label has pushed back.
uint32_t ShuttleBytes(const RegionLayout& ring) {
  const bool whole_lines = ring.slot_bytes % RegionLayout::kLine == 0;
  return whole_lines && ring.slot_bytes >= kLeastShuttleBytes ? ring.slot_stride() : 0;
}

}  // namespace

uint32_t Budget::LanesFor(std::optional<int> min_ctas, std::optional<int> max_ctas) {
  constexpr int kDefault = 32;
  return std::min(max_ctas.value_or(std::max(min_ctas.value_or(1), kDefault)), kMaxLanes);
}

absl::Status Geometry::CheckLimits() const {
  if (spreads.remote_links <= kMaxRemoteLinks) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("on these unequal hosts a rank would need ", spreads.remote_links,
                   " peers at once; the limit is ", kMaxRemoteLinks));
}

Geometry Geometry::Choose(const Placement& placement, const Tree& tree, const Budget& budget) {
  Geometry geometry;
  RegionLayout& layout = geometry.layout;
  geometry.spreads = Spreads::Of(placement, tree);
  geometry.crowded = budget.crowded;
  geometry.self_region = tree.height() > 1;
  const size_t regions = std::max(placement.largest_host() - (geometry.self_region ? 0 : 1), 1);

  size_t largest_slot = budget.crowded ? kLargestCrowdedSlot : kLargestCpuSlot;
  if (budget.on_gpu) {
    layout.header_bytes = RegionLayout::kLine;
    layout.lanes = std::min<size_t>(budget.max_lanes,
                                    kStagingBytes / regions / layout.depth / kLeastUsefulSlot);
    if (placement.host_count() > 1) layout.lanes = std::min(layout.lanes, kMaxLanesAcrossHosts);
    largest_slot = std::clamp<size_t>(
        RoundDown(kCachedGpuBytes / regions / layout.lanes / layout.depth, 4 * kKiB), kUsualGpuSlot,
        kLargestGpuSlot);
  } else {
    layout.depth = 4;
  }

  if (const size_t ports = geometry.spreads.remote_links; ports > 0) {
    const size_t port_slots_bytes = kNetBytes / (2 * ports * layout.depth);
    layout.lanes =
        std::min<size_t>(layout.lanes, std::max<size_t>(port_slots_bytes / kLeastNetSlot, 2));
    largest_slot = std::min(kLargestNetSlot, port_slots_bytes / layout.lanes);
  }

  const auto share = [&](size_t total) {
    return std::min(total / regions, budget.bytes_per_peer.value_or(total));
  };
  const bool shuttles =
      !budget.on_gpu && share(kStagingBytes) / (layout.depth + kShuttles) >= kLeastShuttleBytes;
  const size_t slots = layout.lanes * layout.depth + (shuttles ? kShuttles : 0);
  const size_t slot = std::min(share(kStagingBytes) / slots, largest_slot);
  layout.slot_bytes =
      std::max<size_t>({RoundDown(slot, 256), 256, geometry.spreads.least_slot_bytes});
  if (budget.on_gpu && tree.height() == 1) {
    layout.packet_bytes = RoundDown(share(kPacketBytes) / 2, RegionLayout::kLine);
  }

  RegionLayout& near = geometry.near_mail = {.depth = 4, .header_bytes = layout.header_bytes};
  near.slot_bytes =
      std::clamp<size_t>(RoundDown(share(kMailBytes) / near.depth, 256), 256, kLargestMailSlot);
  if (shuttles) {
    geometry.shuttle_bytes = ShuttleBytes(layout);
    geometry.mail_shuttle_bytes = ShuttleBytes(near);
  }
  RegionLayout& far = geometry.far_mail = {.header_bytes = layout.header_bytes};
  // A CPU rank's message is one system call for each slot. Few peers leave room for larger ones.
  const uint32_t far_slots = 2 * far.depth * std::max(placement.rank_count() - 1, 1);
  far.slot_bytes = budget.on_gpu ? kLeastNetSlot
                                 : std::clamp(std::bit_floor(kFarMailBytes / far_slots),
                                              kLeastNetSlot, kLargestNetSlot);

  const size_t lane_bytes = placement.host_count() > 1 ? kLaneBytesAcrossHosts : kLaneBytes;
  geometry.capacity = {.max_lanes = layout.lanes,
                       .slot_bytes = layout.slot_bytes,
                       .lane_bytes = std::min<uint32_t>(lane_bytes, layout.slot_bytes),
                       .one_shot_bytes = std::min<uint64_t>(8 * kKiB, layout.slot_bytes),
                       .greets_neighbours = budget.on_gpu};
  const bool cpus_of_one_host = !budget.on_gpu && placement.host_count() == 1;
  if (cpus_of_one_host && budget.crowded) {
    geometry.capacity.one_shot_bytes = std::min<uint64_t>(kCrowdedOneShotBytes, layout.slot_bytes);
    geometry.capacity.one_shot_broadcast_bytes = kCrowdedBroadcastBytes;
  } else if (cpus_of_one_host) {
    geometry.capacity.relay_bytes = kRelayBytes;
  }
  if (placement.rank_count() > 1) {
    const size_t ranks = std::bit_ceil<size_t>(placement.rank_count());
    // A packet is half data.
    geometry.capacity.unplanned_pair_bytes =
        std::min<size_t>(layout.packet_bytes / 2, kParcelLaneBytes * layout.lanes / ranks);
  }
  geometry.least_direct_bytes = budget.on_gpu ? kLeastDirectOnGpu : kLeastDirectOnCpu;
  return geometry;
}

}  // namespace rccl
