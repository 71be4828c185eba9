// Ordered messages over one NIC of a fabric.
#pragma once

#include <memory>
#include <optional>

#include "transport/fabric/fabric.h"
#include "transport/net/net.h"

namespace rccl {

// It needs registration.
std::unique_ptr<Net> MakeFabricNet(std::shared_ptr<Fabric> fabric, int nic,
                                   std::optional<int> traffic_class);

}  // namespace rccl
