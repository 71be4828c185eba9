#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "tools/perf/workspace.h"

namespace rccl::perf {

// Has room for the patterns of `ranks` ranks. `device` is the calling
// thread's current device for as long as the workspace lives. Making and destroying it may wait
// for every kernel on the device.
absl::StatusOr<std::unique_ptr<Workspace>> MakeGpuWorkspace(gpu::Driver& driver, int device,
                                                            int ranks);

}  // namespace rccl::perf
