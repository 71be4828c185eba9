// Which calls go as parcels: see device_parcels.h.
#pragma once

#include <cstdint>

#include "collectives/call/call.h"
#include "collectives/gpu/exchange.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// For one of 2 to kMaxPacketRanks ranks on one host.
struct ParcelChooser {
  // Whether parcels can do this exchange, and are faster.
  bool FromExchange(const Call& call, const Exchange& exchange, Parcels& parcels) const;
  // Takes the pairs of an all-to-all-v that have at most `largest_pair` bytes. Returns whether that
  // is all of them.
  bool FromPairs(const Call& call, Parcels& parcels) const;
  // For a launch that has only parcels.
  uint32_t ThreadsFor(const Parcels& parcels) const;

  uint32_t rank;
  uint32_t ranks;
  uint32_t lanes;
  uint32_t block_threads;
  uint32_t wave_size;
  uint32_t largest_pair;
};

}  // namespace rccl
