// The thread that does for ranks what no caller is there to do.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/thread.h"

namespace rccl {

// Polls opaque tasks. The thread starts with the first task, and sleeps while there are none.
// Thread-safe; must outlive its registrations.
class ProgressThread {
 public:
  // Does what can be done without blocking, and returns how long the next poll may wait.
  using Task = absl::AnyInvocable<absl::Duration()>;

  struct Remover {
    uint64_t id;
    void operator()(ProgressThread* thread) const { thread->Remove(id); }
  };
  // Once it is destroyed, its task is not running and never runs again.
  using Registration = std::unique_ptr<ProgressThread, Remover>;

  ~ProgressThread();

  absl::StatusOr<Registration> Add(Task task);

 private:
  void Remove(uint64_t id);
  void Run();

  // Callers that want the mutex, which the thread would otherwise take again and again.
  std::atomic<int> callers_ = 0;
  absl::Mutex mutex_;  // Held while tasks run.
  std::map<uint64_t, Task> tasks_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Thread thread_;
};

}  // namespace rccl
