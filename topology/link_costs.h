// What moving data costs a rank. Modelled: round figures, and the speeds of its machine's links.
#pragma once

#include <cstdint>
#include <optional>

#include "topology/machine.h"

namespace rccl::topology {

struct LinkCosts {
  float launch_us = 0;
  float local_us = 1;  // One trip within a host.
  float local_gb_per_s = 1;
  float net_us = 1;      // One trip between hosts.
  float message_us = 0;  // What each message between hosts costs its sender.
  float net_gb_per_s = 1;
  float host_gb_per_s = 1;  // Of all of a host's ranks together.
};

LinkCosts CostsOfCpuRank(const Machine& machine);
// A GPU that is not known counts as one on PCIe.
LinkCosts CostsOfGpuRank(const Machine& machine, const std::optional<BusId>& gpu,
                         int ranks_on_host);

// Of the NICs of a network other than TCP.
struct NicSpeeds {
  int64_t rank_mbit_s = 0;
  int64_t host_mbit_s = 0;
};
LinkCosts OverRdma(LinkCosts over_tcp, const NicSpeeds& speeds);

LinkCosts Worst(const LinkCosts& a, const LinkCosts& b);

}  // namespace rccl::topology
