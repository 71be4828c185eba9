// Runs work on pooled threads as soon as what it depends on is done. Streams, events and graphs
// are only ways of saying what that is.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace rccl::gpu::fake {

// A kernel, a copy, a fill or word steps.
struct Work {
  int device = 0;
  uint32_t parts = 1;  // The first Executor::kConcurrentParts have a thread each.
  // `serial` counts the work that the device has been given.
  std::function<void(uint32_t part, uint64_t serial)> run;
  bool is_kernel = false;
};
using WorkPtr = std::shared_ptr<const Work>;

class Task;
using TaskPtr = std::shared_ptr<Task>;

// One run of some work, or a mere point in the order. Thread-safe.
class Task {
 public:
  explicit Task(WorkPtr work) : work_(std::move(work)) {}

  bool Done() const;
  void Wait() const;
  std::chrono::steady_clock::time_point finish_time() const;

 private:
  friend class Executor;

  const WorkPtr work_;
  uint64_t serial_ = 0;
  std::atomic<uint32_t> unmet_ = 1;  // Dependencies, and one until it has been submitted.
  std::atomic<uint32_t> next_part_ = 0;
  std::atomic<uint32_t> busy_threads_ = 0;

  mutable absl::Mutex mutex_;
  bool done_ ABSL_GUARDED_BY(mutex_) = false;
  std::chrono::steady_clock::time_point finish_time_ ABSL_GUARDED_BY(mutex_);
  std::vector<TaskPtr> successors_ ABSL_GUARDED_BY(mutex_);
};

// Devices share no thread and no lock, and neither do the parts of a task while they run:
// ThreadSanitizer would take that for synchronisation and miss their races. Thread-safe.
class Executor {
 public:
  static constexpr uint32_t kConcurrentParts = 64;

  explicit Executor(int device_count);
  // Waits for all work.
  ~Executor();

  // `work` and any of `after` may be null.
  TaskPtr Submit(WorkPtr work, std::span<const TaskPtr> after);
  // Waits for the work that `device` has been given so far.
  void Drain(int device);
  // How many kernels have been submitted. Relaxed, so that it orders nothing.
  uint64_t kernel_count() const { return kernel_count_.load(std::memory_order_relaxed); }

 private:
  struct Worker;
  struct Pool;

  void Start(Task& task);
  void Serve(Worker& worker, Pool& pool);
  void Finish(TaskPtr task);

  std::vector<Pool> pools_;
  std::atomic<uint64_t> kernel_count_ = 0;
};

}  // namespace rccl::gpu::fake
