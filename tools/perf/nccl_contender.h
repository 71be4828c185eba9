#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "tools/perf/contender.h"
#include "tools/perf/options.h"
#include "tools/perf/team.h"

namespace rccl::perf {

// Opens a library with NCCL's ABI and makes a communicator on the current device. Collective.
// It has a registrar unless the buffers are plain.
absl::StatusOr<std::unique_ptr<Contender>> MakeNcclContender(const ContenderSpec& spec,
                                                             const Options& options, Team& team);

}  // namespace rccl::perf
