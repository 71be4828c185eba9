// Ends waits from another thread.
#pragma once

#include <atomic>
#include <functional>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace rccl {

// A wait that watches a Cancellation looks at it at least this often.
inline constexpr absl::Duration kCancellationPollInterval = absl::Milliseconds(20);

// A sticky error: the first cause stays. Thread-safe.
class Cancellation {
 public:
  // Returns whether this was the first cause. `cause` must not be OK.
  bool Cancel(absl::Status cause);

  // For a thread that may be where it cannot look. While a hook lives, the first Cancel calls
  // `action`; so does its constructor if that is past. One at a time, and `action` may run twice.
  class Hook {
   public:
    Hook(const Cancellation* cancellation, std::function<void()> action);
    Hook(const Hook&) = delete;
    Hook& operator=(const Hook&) = delete;
    ~Hook();

   private:
    const Cancellation* cancellation_;  // May be null.
  };

  // Cheap enough for a spin loop.
  bool cancelled() const { return cancelled_.load(std::memory_order_relaxed); }

  // OK until cancelled.
  absl::Status cause() const {
    if (!cancelled()) return absl::OkStatus();
    const absl::MutexLock lock(&mutex_);
    return cause_;
  }

 private:
  std::atomic<bool> cancelled_ = false;
  mutable absl::Mutex mutex_;
  absl::Status cause_ ABSL_GUARDED_BY(mutex_);
  mutable absl::Mutex hook_mutex_;  // Its own, since the action may read the cause.
  mutable std::function<void()> action_ ABSL_GUARDED_BY(hook_mutex_);
};

// What ends a wait early. The cancellation is borrowed, and may be null.
struct WaitLimit {
  absl::Time deadline = absl::InfiniteFuture();
  const Cancellation* cancellation = nullptr;

  // OK while the wait may go on; else the cancellation's cause, or kDeadlineExceeded.
  absl::Status Check() const;
};

}  // namespace rccl
