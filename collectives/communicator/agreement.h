// What ranks tell each other as they join, and what all of them conclude from it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/backend.h"
#include "base/device.h"
#include "collectives/wiring/geometry.h"
#include "topology/placement.h"

namespace rccl {

// A rank's device and settings.
struct Card {
  // Changes whenever ranks of two builds could not work together.
  static constexpr uint32_t kProtocol = 11;

  struct Facts {  // Travel as they are: no padding, and any bits are valid.
    uint32_t protocol = kProtocol;
    uint32_t compute_units = 0;   // Or the processors that a CPU rank may run on.
    uint64_t bytes_per_peer = 0;  // 0 if unset.
    uint16_t max_lanes = 1;
    uint8_t host_memory = 1;
    uint8_t stripes = 0;
    Backend backend = Backend::kCpu;
    uint8_t may_share_gpu = 0;
    uint8_t virtual_memory = 0;
    uint8_t peer_access = 0;
    std::array<uint8_t, 16> uuid = {};  // Or a digest of those.
    std::array<char, 16> pci_bus_id = {};
  } facts;
  std::string host_key;

  std::string Encode() const;
};

// Where ranks' wishes differ, the more careful one wins.
struct Agreement {
  Placement placement;
  Budget budget;
  std::vector<MemoryKind> kinds;
  std::vector<std::string> bus_ids = {};  // By rank, if all are on GPUs of one host.

  // For ranks that share no memory: each then counts as a host.
  void PartRanks();

  // `cards` are all ranks' encoded cards. Ranks that cannot work together are kFailedPrecondition.
  // A host of more than kMaxLocalRanks counts as several. `describe` names a rank.
  static absl::StatusOr<Agreement> Reach(std::span<const std::string_view> cards,
                                         absl::FunctionRef<std::string(int)> describe);
};

}  // namespace rccl
