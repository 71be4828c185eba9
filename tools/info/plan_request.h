// The flags of `rccl-info plan`, as a job and a call.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call/call.h"

namespace rccl::info {

struct PlanRequest {
  // `flags` has values by names such as "--hosts". A bad one is kInvalidArgument.
  static absl::StatusOr<PlanRequest> Read(const std::map<std::string, std::string>& flags);

  std::vector<std::string> host_keys;  // By rank.
  Call call;                           // With no buffers.
  int rank = 0;
  std::optional<bool> on_gpu;
};

}  // namespace rccl::info
