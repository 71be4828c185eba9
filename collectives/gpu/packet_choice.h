// Which calls the packet kernel serves, and how.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "collectives/call/call.h"
#include "collectives/gpu/kernel_arguments.h"
#include "transport/peer/region.h"

namespace rccl {

struct PacketLaunch {
  Exchange exchange;
  uint32_t blocks;
  uint32_t workers;  // Threads that a block could use for data.
  bool beats_in_place;
};

// Nothing if a plan is better. Whether there is a launch depends only on the call's signature.
// `layout` has no packets unless all `ranks` are on one host.
std::optional<PacketLaunch> ChoosePackets(const Call& call, int rank, int ranks,
                                          const RegionLayout& layout);

// Puts as many of the first `calls` into `batch` as it can hold, all but for its `call` and
// `ports`. Returns how many blocks they could use, or 0 if they make no batch.
uint32_t ChooseBatch(std::span<const Call> calls, int ranks, const RegionLayout& layout,
                     BatchArguments& batch);

}  // namespace rccl
