// What a CPU rank does between two looks at its flags.
#pragma once

#include <sched.h>

#include <optional>

#include "absl/time/time.h"
#include "transport/peer/doorbell.h"

namespace rccl {

// The beginning of a wait. A crowded rank's peer may need its processor, so it yields instead.
class Spinner {
 public:
  explicit Spinner(bool crowded) : crowded_(crowded), left_(crowded ? kYields : kSpins) {}

  // False once it has spun for long enough.
  bool Spin() {
    if (left_ == 0) return false;
    --left_;
    if (crowded_) {
      sched_yield();
    } else {
      __builtin_ia32_pause();
    }
    return true;
  }

 private:
  static constexpr int kSpins = 256;
  static constexpr int kYields = 8;

  bool crowded_;
  int left_;
};

// Spins briefly, then yields, then sleeps. Never sleeps past kCancellationPollInterval.
class Waiter {
 public:
  // Without a doorbell, sleeps are short.
  Waiter(bool crowded, std::optional<Doorbell> doorbell) : crowded_(crowded), doorbell_(doorbell) {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;
  ~Waiter() { Reset(); }

  // `moved` says whether the last look got anything done.
  void Wait(bool moved) {
    if (moved) Reset();
    if (!spinner_.Spin()) Rest();
  }

 private:
  void Reset() {
    spinner_ = Spinner(crowded_);
    yield_until_.reset();
    if (doorbell_ && nap_ > absl::ZeroDuration()) doorbell_->Disarm();
    nap_ = absl::ZeroDuration();
  }
  void Rest();

  const bool crowded_;
  const std::optional<Doorbell> doorbell_;
  Spinner spinner_{crowded_};
  std::optional<absl::Time> yield_until_;
  absl::Duration nap_;  // Zero unless the doorbell is armed.
};

}  // namespace rccl
