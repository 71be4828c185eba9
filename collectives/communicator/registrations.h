// The buffers that an application has said it will use.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace rccl {

// One communicator's. Thread-safe. Data goes through staging whether or not it is registered.
class Registrations {
 public:
  // A handle is never 0, and never given twice in a process.
  uintptr_t Add(std::span<const std::byte> buffer) {
    static constinit std::atomic<uintptr_t> last_handle = 0;
    const absl::MutexLock lock(&mutex_);
    return buffers_.emplace(++last_handle, buffer).first->first;
  }

  bool Remove(uintptr_t handle) {
    const absl::MutexLock lock(&mutex_);
    return buffers_.erase(handle) != 0;
  }

 private:
  absl::Mutex mutex_;
  std::map<uintptr_t, std::span<const std::byte>> buffers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
