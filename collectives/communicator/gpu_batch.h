// Launches the GPU ranks' calls of a group.
#pragma once

#include <span>

#include "absl/status/status.h"
#include "collectives/communicator/share.h"

namespace rccl {

// `shares` are sealed, and in an order of communicators that is the same on all ranks. A rank's
// kernels all go to its first stream, which waits for its others, and they for it.
absl::Status LaunchOnGpus(std::span<const Share> shares);

}  // namespace rccl
