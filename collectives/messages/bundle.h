// One rank's sends and receives of one group, sorted for its couriers.
#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call/call.h"
#include "collectives/messages/courier.h"
#include "topology/placement.h"

namespace rccl {

struct Bundle {
  // Reorders `calls`, though not those of one peer and direction. Messages to `rank` itself that do
  // not pair up are kFailedPrecondition.
  static absl::StatusOr<Bundle> Of(std::span<Call> calls, const Placement& placement, int rank);

  bool empty() const { return queues.empty(); }

  std::vector<Queue> queues;
  std::vector<Message> messages;
};

}  // namespace rccl
