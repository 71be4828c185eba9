// Waits for things of which nobody gives notice.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "base/unique_fd.h"

namespace rccl {

// Polls `done` until it is true or `limit` has passed. Returns its last answer.
bool PollUntil(absl::FunctionRef<bool()> done, absl::Duration limit);

// Counts background work of one `Kind`, for which the process's exit waits a while. Thread-safe.
// Exit handlers run newest first, so the wait precedes those that were there at the first Begin.
template <typename Kind>
class AwaitedAtExit {
 public:
  static void Begin(absl::Duration patience) {
    patience_ns_ = absl::ToInt64Nanoseconds(patience);
    // A forked child has none of its parent's work.
    if (generation_.exchange(ForkGeneration()) != ForkGeneration()) {
      count_ = 0;
      std::atexit([] {
        if (generation_ == ForkGeneration()) {
          PollUntil([] { return count_ <= 0; }, absl::Nanoseconds(patience_ns_.exchange(0)));
        }
      });
    }
    ++count_;
  }
  static void End() { --count_; }

 private:
  static inline constinit std::atomic<int> count_ = 0;
  static inline constinit std::atomic<int> generation_ = -1;
  static inline constinit std::atomic<int64_t> patience_ns_ = 0;
};

}  // namespace rccl
