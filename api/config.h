// Reads the versioned structs, of any version.
#pragma once

#include "absl/status/statusor.h"
#include "collectives/call/call.h"
#include "collectives/communicator/join_request.h"
#include "rccl/rccl.h"

namespace rccl {

// `config` may be null. Reads no byte past its `size` and no field newer than its `version`, since
// new fields reuse old padding.
absl::StatusOr<CommunicatorConfig> ReadConfig(const ncclConfig_t* config);

// The same, into `call`, and into `policy` if it has NCCL_CTA_POLICY_ flags.
absl::Status ReadCollConfig(const ncclCollConfig_t* config, Call& call, int& policy);

}  // namespace rccl
