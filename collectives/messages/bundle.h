// One rank's sends and receives of one group, sorted for its couriers.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/call/call.h"
#include "collectives/messages/courier.h"
#include "topology/placement.h"

namespace rccl {

struct Bundle {
  // The offer to make to a neighbour for a receive, if any.
  using Offers = absl::FunctionRef<std::optional<Message>(int neighbour, const Message& receive)>;

  // Reorders `calls`, though not those of one peer and direction. Messages to `rank` itself that do
  // not pair up are kFailedPrecondition. A call's root is as in a NetAddress.
  //
  // With more than kMaxFarQueues peers on other hosts there are several, to be run in turn. They go
  // by how far a message's receiver is after its sender, which is one order for all ranks.
  static absl::Status Append(std::span<Call> calls, const Placement& placement, int rank,
                             Offers offers, std::vector<Bundle>& bundles);

  // An exchange among eight ranks allocates nothing.
  static constexpr size_t kInlineQueues = 16;
  absl::InlinedVector<Queue, kInlineQueues> queues;
  absl::InlinedVector<Message, 2 * kInlineQueues> messages;
  uint64_t ended_registrations = 0;  // The registry's count before the offers were made.
};

}  // namespace rccl
