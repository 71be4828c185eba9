// The kernels' side of collectives/windows/guard.h.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/kernel_arguments.h"
#include "collectives/windows/guard.h"

namespace rccl {

// The table is across the host's bus, so a replay looks at it once if nothing has ended.
DEVICE_FUNCTION bool GuardHolds(const GuardArguments& guards, KernelState& state, uint64_t guard) {
  const uint64_t* table = guards.table;
  if (table == nullptr) return true;
  uint64_t* seen = &state.ended_registrations;
  const bool first = guards.first_in_graph;
  if (!first && device::LoadRelaxed(seen) == guards.ended_registrations) return true;
  const uint64_t word = device::LoadSettled(table + Guard::Slot(guard));
  if (first) device::StoreRelaxed(seen, device::LoadSettled(table + Guard::kEndedCount));
  return Guard::Holds(guard, word);
}

}  // namespace rccl
