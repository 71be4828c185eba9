// Gives a communicator's buffers back for a while.
#pragma once

#include <atomic>

#include "absl/status/status.h"
#include "base/cancellation.h"
#include "collectives/communicator/engine.h"

namespace rccl {

// The two functions are collective, for one thread at a time; the rest is thread-safe. Their result
// is a failure of the communicator. What only refuses the call, on all ranks alike, goes to
// `refusal`.
class Suspension {
 public:
  bool suspended() const { return state_ == State::kSuspended; }
  // Already while it waits for the last work.
  bool refuses_calls() const { return state_ != State::kActive; }

  absl::Status Suspend(Engine& engine, const WaitLimit& limit, absl::Status& refusal);
  absl::Status Resume(Engine& engine, const WaitLimit& limit, absl::Status& refusal);

 private:
  enum class State : uint8_t { kActive, kDraining, kSuspended };

  std::atomic<State> state_ = State::kActive;
};

}  // namespace rccl
