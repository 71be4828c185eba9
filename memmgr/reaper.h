// Destroys, in the background, things whose destruction may wait for running kernels.
#pragma once

#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"
#include "memmgr/traffic.h"

namespace rccl {

// Has a thread only while it has work. Thread-safe. Copies share the thread.
//
// Destroying a reaper never waits: work that it was given still gets done. Once the process is
// exiting no more work starts, since the GPU runtime may be gone, and exit waits up to a second for
// work that is running.
class Reaper {
 public:
  Reaper();

  // Runs and then destroys `destroy` on the reaper's thread, after all that it was given earlier,
  // and waits at most `patience` for that. If no thread can be started, the work stays queued for
  // the next call.
  void Dispose(absl::AnyInvocable<void() &&> destroy, absl::Duration patience);

  // Calls `ready` on that thread now and then, holding up no other work, and destroys it there once
  // it has returned true.
  void DisposeWhen(absl::AnyInvocable<bool()> ready);

  // The same for GPU memory, which it destroys only while traffic() is quiet. Waits at most
  // `patience` for that.
  void FreeWhen(absl::AnyInvocable<bool()> ready, absl::Duration patience);
  const std::shared_ptr<Traffic>& traffic() const { return traffic_; }

 private:
  struct Queue;
  const std::shared_ptr<Queue> queue_;
  const std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
};

}  // namespace rccl
