// TCP as a fabric, for programs that load it as a net plugin.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/settings.h"
#include "transport/fabric/fabric.h"

namespace rccl {

// It has one NIC, which stands for all interfaces that NCCL_SOCKET_IFNAME allows.
absl::StatusOr<std::unique_ptr<Fabric>> MakeTcpFabric(const Settings& settings);

}  // namespace rccl
