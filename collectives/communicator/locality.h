// What a new rank does about its host's topology.
#pragma once

#include "absl/status/status.h"
#include "base/device.h"
#include "collectives/communicator/join_request.h"
#include "transport/progress/progress_thread.h"

namespace rccl {

// Reads NCCL_TOPO_FILE, whose faults are the only ones that fail; writes NCCL_TOPO_DUMP_FILE on
// rank 0; and moves `progress` near `device` if it will pump the network for that GPU. With none of
// these to do, it looks at no hardware. Discovery and each file cost a process only once.
// Thread-safe.
absl::Status ApplyTopology(const JoinRequest& request, int rank, const DeviceIdentity& device,
                           bool spans_hosts, ProgressThread& progress);

}  // namespace rccl
