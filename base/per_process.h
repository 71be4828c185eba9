// State of which each process has its own.
#pragma once

#include <atomic>
#include <memory>

#include "base/unique_fd.h"

namespace rccl {

// The process's one T, made at first use and never destroyed. A forked child makes its own, and
// never touches its parent's, whose locks may be held. Threads that race may make spare ones.
template <typename T>
T& PerProcess() {
  struct Instance {
    const int generation = ForkGeneration();
    Instance* inherited = nullptr;  // So that it is not taken for a leak.
    T value;
  };
  static constinit std::atomic<Instance*> current = nullptr;
  // Acquire, and release below: the exchange publishes a finished instance.
  Instance* seen = current.load(std::memory_order_acquire);
  if (seen != nullptr && seen->generation == ForkGeneration()) return seen->value;
  auto made = std::make_unique<Instance>();
  made->inherited = seen;
  if (!current.compare_exchange_strong(seen, made.get(), std::memory_order_acq_rel)) {
    return seen->value;
  }
  return made.release()->value;
}

}  // namespace rccl
