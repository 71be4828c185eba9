// Which network the ranks of a communicator use between hosts.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "base/device.h"
#include "collectives/communicator/join_request.h"
#include "topology/link_costs.h"
#include "transport/control/team.h"
#include "transport/net/net.h"

namespace rccl {

struct ChosenNetwork {
  NetChoice nets;
  std::optional<topology::NicSpeeds> speeds;  // Nothing for TCP.
};

// Collective. The first that all ranks have: one plugin, verbs, or TCP. If NCCL_NET or the config
// names one that some rank lacks, that is kFailedPrecondition.
absl::StatusOr<ChosenNetwork> ChooseNetwork(const JoinRequest& request, Team& team,
                                            const DeviceIdentity& device, const WaitLimit& limit);

}  // namespace rccl
