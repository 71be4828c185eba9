// Runs the CPU ranks' calls of a group.
#pragma once

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "collectives/communicator/share.h"
#include "collectives/communicator/short_exchange.h"
#include "collectives/cpu/host_stream.h"

namespace rccl {

// `shares` are sealed, and `streams` are those that they name, each once. The shares run side by
// side, after the earlier work of their ranks and streams: on the first stream's thread, or on this
// one if any call has the null stream. They are left empty.
absl::Status RunOnCpu(std::span<Share> shares,
                      std::span<const std::shared_ptr<HostStream>> streams);

// Notes and runs it. What has to wait passes through `spare`, which is empty before and after.
absl::Status RunShortExchange(ShortExchange& exchange, Share& spare);

}  // namespace rccl
