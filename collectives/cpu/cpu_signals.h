// One-sided calls on host buffers.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "collectives/call/health.h"
#include "collectives/messages/signals.h"
#include "collectives/wiring/wiring.h"

namespace rccl {

// Part of a CpuExecutor, from which it borrows its arguments.
class CpuSignals {
 public:
  CpuSignals(const Wiring& wiring, Health& health) : wiring_(wiring), health_(health) {}

  // Puts and sends at once, or begins to wait.
  void Start(const Signals& signals, Direction direction);
  // From Start until Step has returned true.
  bool active() const { return active_; }
  // Whether all that has been awaited has come.
  absl::StatusOr<bool> Step();

 private:
  const Wiring& wiring_;
  Health& health_;
  bool active_ = false;
  uint64_t totals_[kMaxLocalRanks][2] = {};
};

}  // namespace rccl
