// What the host works out for a call in place, so that its kernel need not.
#pragma once

#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// Sets the tiles and the forecast from the rest of `arguments`.
void PrepareDirect(DirectArguments& arguments, int block_threads, int wave_size);

// Whether the call stores to every rank what it has loaded from its own. Loads in flight beyond a
// quarter of the usual then only crowd the memory, so it has half the threads and half the tiles.
constexpr bool FansOut(const CallArguments& call) {
  return call.signature.collective() == Collective::kAllGather;
}

}  // namespace rccl
