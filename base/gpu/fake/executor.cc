#include "base/gpu/fake/executor.h"

#include <algorithm>
#include <cfenv>
#include <csignal>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/gpu/fake/block.h"
#include "base/thread.h"

namespace rccl::gpu::fake {
namespace {

// A kernel inherits no floating-point mode, and its crash gets the sanitizers' report.
void PrepareThread() {
  std::fesetenv(FE_DFL_ENV);
  sigset_t crashes;
  sigemptyset(&crashes);
  for (const int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigaddset(&crashes, number);
  pthread_sigmask(SIG_UNBLOCK, &crashes, nullptr);
}

}  // namespace

bool Task::Done() const {
  const absl::MutexLock lock(&mutex_);
  return done_;
}

void Task::Wait() const { const absl::MutexLock lock(&mutex_, absl::Condition(&done_)); }

std::chrono::steady_clock::time_point Task::finish_time() const {
  const absl::MutexLock lock(&mutex_);
  return finish_time_;
}

struct Executor::Worker {
  struct Job {
    Task* task = nullptr;  // Null ends the thread.
    uint32_t part = 0;
  };

  void Give(Job next) {
    const absl::MutexLock lock(&mutex);
    job = next;
    has_job = true;
  }

  Job Take() {
    const absl::MutexLock lock(&mutex, absl::Condition(&has_job));
    has_job = false;
    return job;
  }

  absl::Mutex mutex;
  bool has_job ABSL_GUARDED_BY(mutex) = false;
  Job job ABSL_GUARDED_BY(mutex);
  Thread thread;
};

struct Executor::Pool {
  absl::Mutex mutex;
  uint64_t serial ABSL_GUARDED_BY(mutex) = 0;
  absl::flat_hash_map<const Task*, TaskPtr> unfinished ABSL_GUARDED_BY(mutex);
  std::vector<Worker*> idle ABSL_GUARDED_BY(mutex);
  std::vector<std::unique_ptr<Worker>> workers ABSL_GUARDED_BY(mutex);
};

Executor::Executor(int device_count) : pools_(device_count) {}

Executor::~Executor() {
  for (size_t device = 0; device < pools_.size(); ++device) Drain(static_cast<int>(device));
  std::vector<std::unique_ptr<Worker>> workers;
  for (Pool& pool : pools_) {
    const absl::MutexLock lock(&pool.mutex);
    for (std::unique_ptr<Worker>& worker : pool.workers) workers.push_back(std::move(worker));
  }
  for (const std::unique_ptr<Worker>& worker : workers) worker->Give({});
  for (const std::unique_ptr<Worker>& worker : workers) worker->thread.Join();
}

TaskPtr Executor::Submit(WorkPtr work, std::span<const TaskPtr> after) {
  auto task = std::make_shared<Task>(std::move(work));
  if (task->work_ != nullptr) {
    if (task->work_->is_kernel) kernel_count_.fetch_add(1, std::memory_order_relaxed);
    Pool& pool = pools_[task->work_->device];
    const absl::MutexLock lock(&pool.mutex);
    task->serial_ = pool.serial++;
    pool.unfinished[task.get()] = task;
  }
  for (const TaskPtr& earlier : after) {
    if (earlier == nullptr) continue;
    const absl::MutexLock lock(&earlier->mutex_);
    if (earlier->done_) continue;
    ++task->unmet_;
    earlier->successors_.push_back(task);
  }
  if (--task->unmet_ != 0) return task;
  if (task->work_ != nullptr) {
    Start(*task);
  } else {
    Finish(task);
  }
  return task;
}

void Executor::Drain(int device) {
  Pool& pool = pools_[device];
  std::vector<TaskPtr> tasks;
  {
    const absl::MutexLock lock(&pool.mutex);
    for (const auto& [key, task] : pool.unfinished) tasks.push_back(task);
  }
  for (const TaskPtr& task : tasks) task->Wait();
}

void Executor::Start(Task& task) {
  Pool& pool = pools_[task.work_->device];
  const uint32_t count = std::min(task.work_->parts, kConcurrentParts);
  task.next_part_ = count;
  task.busy_threads_ = count;
  Worker* chosen[kConcurrentParts];
  {
    const absl::MutexLock lock(&pool.mutex);
    for (uint32_t part = 0; part < count; ++part) {
      if (!pool.idle.empty()) {
        chosen[part] = pool.idle.back();
        pool.idle.pop_back();
        continue;
      }
      Worker* worker = pool.workers.emplace_back(std::make_unique<Worker>()).get();
      absl::StatusOr<Thread> thread =
          Thread::Start("fake-gpu", [this, worker, &pool] { Serve(*worker, pool); });
      if (!thread.ok()) Fault("%s", thread.status().ToString().c_str());
      worker->thread = *std::move(thread);
      chosen[part] = worker;
    }
  }
  for (uint32_t part = 0; part < count; ++part) chosen[part]->Give({&task, part});
}

void Executor::Serve(Worker& worker, Pool& pool) {
  PrepareThread();
  while (true) {
    auto [task, part] = worker.Take();
    if (task == nullptr) return;
    const Work& work = *task->work_;
    // Relaxed: nothing orders the parts.
    for (; part < work.parts; part = task->next_part_.fetch_add(1, std::memory_order_relaxed)) {
      work.run(part, task->serial_);
    }
    TaskPtr finished;
    {
      // Idle before Finish, which then gives this thread the next task and need wake nobody.
      const absl::MutexLock lock(&pool.mutex);
      pool.idle.push_back(&worker);
      if (--task->busy_threads_ == 0) finished = pool.unfinished[task];
    }
    if (finished != nullptr) Finish(std::move(finished));
  }
}

void Executor::Finish(TaskPtr task) {
  std::vector<TaskPtr> finished;
  finished.push_back(std::move(task));
  while (!finished.empty()) {
    const TaskPtr next = std::move(finished.back());
    finished.pop_back();
    std::vector<TaskPtr> successors;
    {
      const absl::MutexLock lock(&next->mutex_);
      next->done_ = true;
      next->finish_time_ = std::chrono::steady_clock::now();
      successors.swap(next->successors_);
    }
    if (next->work_ != nullptr) {
      Pool& pool = pools_[next->work_->device];
      const absl::MutexLock lock(&pool.mutex);
      pool.unfinished.erase(next.get());
    }
    for (TaskPtr& successor : successors) {
      if (--successor->unmet_ != 0) continue;
      if (successor->work_ != nullptr) {
        Start(*successor);
      } else {
        finished.push_back(std::move(successor));
      }
    }
  }
}

}  // namespace rccl::gpu::fake
