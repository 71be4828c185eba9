// Finds the moments at which freeing GPU memory can hold nothing up.
#pragma once

#include <functional>
#include <list>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"

namespace rccl {

// CUDA's cuMemFree and cuMemHostUnregister wait for every running kernel, and meanwhile block the
// launches and copies of all threads. Beside a kernel that waits for a peer, that may be for ever.
//
// Thread-safe. Must outlive its registrations.
class Traffic {
 public:
  using Sources = std::list<std::function<bool()>>;
  struct Remover {
    Sources::iterator source;
    void operator()(Traffic* traffic) const;
  };
  using Registration = std::unique_ptr<Traffic, Remover>;

  // `idle` says whether all kernels of a source have ended. It must not block.
  Registration Add(std::function<bool()> idle);
  // A source holds this as a reader while it launches.
  absl::Mutex* launching() ABSL_LOCK_RETURNED(launching_) { return &launching_; }

  bool Quiet();
  // Runs `action` if it is quiet, and lets no launch begin meanwhile. Returns whether it did.
  bool IfQuiet(absl::FunctionRef<void()> action);

 private:
  absl::Mutex launching_;
  absl::Mutex mutex_;
  Sources sources_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
