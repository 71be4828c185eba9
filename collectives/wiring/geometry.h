// How a communicator's fixed memory is divided.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "collectives/schedule/schedule.h"
#include "collectives/schedule/spread.h"
#include "collectives/schedule/tree.h"
#include "topology/placement.h"
#include "transport/peer/region.h"

namespace rccl {

// For each ring between CPU ranks of a host, and the messages that they serve. See cpu/shuttles.h.
inline constexpr uint32_t kShuttles = 2;
// About where a shuttle overtakes a claimed slot, between cores that share no cache.
inline constexpr uint32_t kLeastShuttleBytes = 2560;

struct Budget {
  // A minimum only lifts the default maximum: small calls are faster on fewer blocks.
  static uint32_t LanesFor(std::optional<int> min_ctas, std::optional<int> max_ctas);

  bool on_gpu = false;
  uint32_t max_lanes = 1;
  std::optional<size_t> bytes_per_peer = {};  // NCCL_BUFFSIZE. It can only shrink the staging.
  bool crowded = false;  // Some CPU ranks outnumber the processors that they share.
  bool striped = false;  // Some rank receives on several sockets for each connection.
};

// A function of what all ranks know, so the same on all.
struct Geometry {
  RegionLayout layout;
  // For sends and receives: after each region, and to ranks of other hosts. See courier.h.
  RegionLayout near_mail;
  RegionLayout far_mail;
  // Of each shuttle, or 0. Those of a ring follow it.
  uint32_t shuttle_bytes = 0;
  uint32_t mail_shuttle_bytes = 0;
  Capacity capacity;
  Spreads spreads;
  bool self_region = false;
  bool crowded = false;             // The budget's.
  uint64_t least_direct_bytes = 0;  // See DirectLimits.
  // Packet flags repeat after twice this many calls. A power of two, at least 4.
  uint32_t packet_period = 1 << 30;

  size_t mail_offset() const { return layout.size_bytes() + size_t{kShuttles} * shuttle_bytes; }
  // With its mail.
  size_t region_bytes() const {
    return mail_offset() + near_mail.size_bytes() + size_t{kShuttles} * mail_shuttle_bytes;
  }

  // A rank's regions come to at most 30 MiB for every placement within the limits of plan.h.
  static Geometry Choose(const Placement& placement, const Tree& tree, const Budget& budget);

  // kFailedPrecondition for the few very large and unequal jobs whose plans would not fit.
  absl::Status CheckLimits() const;
};

}  // namespace rccl
