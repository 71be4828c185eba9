#pragma once

#include <memory>

#include "tools/perf/workspace.h"

namespace rccl::perf {

// Its buffers are ordinary, private memory.
std::unique_ptr<Workspace> MakeHostWorkspace();

}  // namespace rccl::perf
