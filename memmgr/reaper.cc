#include "memmgr/reaper.h"

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/debugging/leak_check.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/log.h"
#include "base/polling.h"
#include "base/thread.h"
#include "base/unique_fd.h"

namespace rccl {
namespace {

constexpr absl::Duration kExitPatience = absl::Seconds(1);
constexpr absl::Duration kRetryInterval = absl::Milliseconds(20);

// Keeps reapers' work apart from exit handlers, which destroy what that work uses. The atomics are
// sequentially consistent: either Begin sees `exiting_`, or the handler sees Begin's count.
class ExitGate {
 public:
  // Handlers run newest first, so arming after the GPU runtime has started puts this before its.
  void Arm() {
    if (armed_generation_.exchange(ForkGeneration()) == ForkGeneration()) return;
    running_ = 0;  // A forked child has none of its parent's threads.
    std::atexit([] { Get().Close(); });
  }

  // Whether a piece of work may run; if so, End must follow.
  bool Begin() {
    ++running_;
    if (!exiting_) return true;
    End();
    return false;
  }
  void End() { --running_; }

  bool exiting() const { return exiting_; }

  static ExitGate& Get() {
    static constinit ExitGate gate;
    return gate;
  }

 private:
  void Close() {
    if (armed_generation_ != ForkGeneration() || exiting_.exchange(true)) return;
    const absl::Time deadline = absl::Now() + kExitPatience;
    while (running_ > 0 && absl::Now() < deadline) absl::SleepFor(absl::Milliseconds(1));
  }

  std::atomic<int> armed_generation_ = -1;
  std::atomic<int> running_ = 0;
  std::atomic<bool> exiting_ = false;
};

}  // namespace

struct Reaper::Queue {
  void Drain() {
    while (ExitGate::Get().Begin()) {
      RunOne();
      ExitGate::Get().End();
      if (!AwaitWork()) return;
    }
    absl::IgnoreLeak(this);  // The process is exiting, and what is queued is left to it.
  }

  // False if the thread is to end.
  bool AwaitWork() {
    std::shared_ptr<Queue> released;
    const absl::MutexLock lock(&mutex);
    const auto has_work = [this] {
      mutex.AssertReaderHeld();
      return !work.empty();
    };
    if (!has_work() && not_ready.empty()) {
      has_thread = false;
      released = std::move(self);
      return false;
    }
    if (mutex.AwaitWithTimeout(absl::Condition(&has_work), kRetryInterval)) return true;
    for (auto& ready : std::exchange(not_ready, {})) {
      work.push_back(Attempt(std::move(ready)));
      ++given;
    }
    return true;
  }

  absl::AnyInvocable<void() &&> Attempt(absl::AnyInvocable<bool()> ready) {
    return [this, ready = std::move(ready)]() mutable {
      if (ready()) return;
      const absl::MutexLock lock(&mutex);
      not_ready.push_back(std::move(ready));
    };
  }

  // There is work.
  void RunOne() {
    absl::AnyInvocable<void() &&> destroy;
    {
      const absl::MutexLock lock(&mutex);
      destroy = std::move(work.front());
      work.pop_front();
    }
    if (destroy) std::move(destroy)();
    destroy = nullptr;
    const absl::MutexLock lock(&mutex);
    ++finished;
  }

  absl::Mutex mutex;
  std::deque<absl::AnyInvocable<void() &&>> work ABSL_GUARDED_BY(mutex);
  std::deque<absl::AnyInvocable<bool()>> not_ready ABSL_GUARDED_BY(mutex);
  uint64_t given ABSL_GUARDED_BY(mutex) = 0;
  uint64_t finished ABSL_GUARDED_BY(mutex) = 0;
  bool has_thread ABSL_GUARDED_BY(mutex) = false;
  // Set while there is work, so that work which no thread will run is never destroyed either.
  std::shared_ptr<Queue> self ABSL_GUARDED_BY(mutex);
};

Reaper::Reaper() : queue_(std::make_shared<Queue>()) {}

void Reaper::Dispose(absl::AnyInvocable<void() &&> destroy, absl::Duration patience) {
  ExitGate::Get().Arm();
  // A copy, because the work may destroy this reaper.
  const std::shared_ptr<Queue> queue = queue_;
  const absl::MutexLock lock(&queue->mutex);
  queue->work.push_back(std::move(destroy));
  queue->self = queue;
  const uint64_t ticket = ++queue->given;
  if (ExitGate::Get().exiting()) {
    absl::IgnoreLeak(queue.get());
    return;
  }
  if (!queue->has_thread) {
    absl::StatusOr<Thread> thread = Thread::Start("rccl-reaper", [queue] { queue->Drain(); });
    if (!thread.ok()) {
      Log(LogLevel::kWarn, absl::StrCat("memory stays allocated: ", thread.status().message()));
      return;
    }
    thread->Detach();
    queue->has_thread = true;
  }
  const auto done = [&] {
    queue->mutex.AssertReaderHeld();
    return queue->finished >= ticket;
  };
  queue->mutex.AwaitWithTimeout(absl::Condition(&done), patience);
}

void Reaper::DisposeWhen(absl::AnyInvocable<bool()> ready) {
  Dispose(queue_->Attempt(std::move(ready)), absl::ZeroDuration());
}

void Reaper::FreeWhen(absl::AnyInvocable<bool()> ready, absl::Duration patience) {
  const absl::Time deadline = absl::Now() + patience;
  // Here, since the thread tries again only now and then.
  PollUntil([&] { return traffic_->Quiet(); }, patience);
  auto attempt = [traffic = traffic_, ready = std::move(ready)]() mutable {
    return ready() && traffic->IfQuiet([&] { ready = nullptr; });
  };
  Dispose(queue_->Attempt(std::move(attempt)), deadline - absl::Now());
}

}  // namespace rccl
