// The conformance suite on this machine's RDMA NICs, which must reach each other.
#include "base/status.h"
#include "transport/fabric/conformance.h"
#include "transport/verbs/verbs_fabric.h"

namespace rccl {
namespace {

absl::StatusOr<std::shared_ptr<Fabric>> Make(bool /*fresh*/) {
  ASSIGN_OR_RETURN(const Settings settings, ReadSettings());
  return MakeVerbsFabric(settings);
}

INSTANTIATE_TEST_SUITE_P(Verbs, FabricConformance, testing::Values(FabricFactory(Make)));

}  // namespace
}  // namespace rccl
