#include "collectives/cpu/host_stream.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "base/status.h"

namespace rccl {

struct HostStream::Queue {
  void Drain() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return closed || !jobs.empty(); });
      if (jobs.empty()) return;
      absl::AnyInvocable<void() &&> job = std::move(jobs.front());
      lock.unlock();
      std::exchange(job, nullptr)();
      lock.lock();
      jobs.pop_front();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<absl::AnyInvocable<void() &&>> jobs;  // The first is running.
  bool closed = false;
};

void HostStream::Order::Fail(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  failure_.Update(cause);
}

absl::Status HostStream::Order::TakeFailure() {
  const std::lock_guard lock(mutex_);
  return std::exchange(failure_, {});
}

HostStream::HostStream() : queue_(std::make_shared<Queue>()) {}

absl::StatusOr<std::shared_ptr<HostStream>> HostStream::Create() {
  std::shared_ptr<HostStream> stream(new HostStream);
  ASSIGN_OR_RETURN(stream->thread_,
                   Thread::Start("rccl-stream", [queue = stream->queue_] { queue->Drain(); }));
  return stream;
}

HostStream::~HostStream() {
  const std::lock_guard lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_one();
  if (!queue_->jobs.empty()) thread_.Detach();
}

void HostStream::Post(absl::AnyInvocable<void() &&> job) {
  const std::lock_guard lock(queue_->mutex);
  queue_->jobs.push_back(std::move(job));
  queue_->changed.notify_one();
}

}  // namespace rccl
