#include "base/cancellation.h"

#include "absl/time/clock.h"

namespace rccl {

bool Cancellation::Cancel(absl::Status cause) {
  {
    const absl::MutexLock lock(&mutex_);
    if (!cause_.ok()) return false;
    cause_ = std::move(cause);
    // Relaxed: readers take the mutex before they read the cause.
    cancelled_.store(true, std::memory_order_relaxed);
  }
  const absl::MutexLock lock(&hook_mutex_);
  if (action_) action_();
  return true;
}

Cancellation::Hook::Hook(const Cancellation* cancellation, std::function<void()> action)
    : cancellation_(cancellation) {
  if (cancellation_ == nullptr) return;
  const absl::MutexLock lock(&cancellation_->hook_mutex_);
  cancellation_->action_ = std::move(action);
  if (cancellation_->cancelled()) cancellation_->action_();
}

Cancellation::Hook::~Hook() {
  if (cancellation_ == nullptr) return;
  const absl::MutexLock lock(&cancellation_->hook_mutex_);
  cancellation_->action_ = nullptr;
}

absl::Status WaitLimit::Check() const {
  if (cancellation != nullptr && cancellation->cancelled()) return cancellation->cause();
  if (absl::Now() >= deadline) return absl::DeadlineExceededError("timed out");
  return absl::OkStatus();
}

}  // namespace rccl
