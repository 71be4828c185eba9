// One of NCCL's or RCCL's net plugins as a fabric.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "transport/fabric/fabric.h"
#include "transport/plugin/abi.h"

namespace rccl::plugin {

// Starts the plugin, which has one context for each traffic class and is never finalized. Fails if
// it has no NIC, or one that needs code in kernels.
absl::StatusOr<std::unique_ptr<Fabric>> StartFabric(const Table& table, int version, bool on_amd);

}  // namespace rccl::plugin
