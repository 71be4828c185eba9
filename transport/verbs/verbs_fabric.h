// InfiniBand and RoCE as a fabric.
#pragma once

#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/settings.h"
#include "transport/fabric/fabric.h"

namespace rccl {
namespace verbs {
struct Library;
}  // namespace verbs

// Whether Linux lists any RDMA device, usable or not.
bool HostHasRdmaNics();

// Has a NIC for each active port that NCCL_IB_HCA allows. With none it is kNotFound, and says why.
absl::StatusOr<std::unique_ptr<Fabric>> MakeVerbsFabric(const Settings& settings);

// A connection with no path fails after `patience`: by default as long as a packet is retried,
// and at least 10 s.
absl::StatusOr<std::unique_ptr<Fabric>> MakeVerbsFabric(const Settings& settings,
                                                        const verbs::Library& library,
                                                        std::optional<absl::Duration> patience);

}  // namespace rccl
