#include "transport/fabric/tcp_fabric.h"

#include "base/status.h"
#include "transport/fabric/conformance.h"

namespace rccl {
namespace {

FabricFactory WithSockets(int sockets) {
  return [sockets](bool /*fresh*/) -> absl::StatusOr<std::shared_ptr<Fabric>> {
    ASSIGN_OR_RETURN(Settings settings, ReadSettings());
    settings.sockets_per_thread = sockets;
    return MakeTcpFabric(settings);
  };
}

INSTANTIATE_TEST_SUITE_P(Tcp, FabricConformance, testing::Values(WithSockets(1), WithSockets(3)));

}  // namespace
}  // namespace rccl
