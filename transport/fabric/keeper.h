// A thread that looks after connections while their owners do not.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "base/thread.h"
#include "transport/socket/poller.h"

namespace rccl {

// It sleeps unless a task's descriptor is ready or its time has come. Times are SteadyNow()'s.
// Thread-safe.
class Keeper : public std::enable_shared_from_this<Keeper> {
 public:
  // Returns when it wants to run next. It may call any Duty but destroy none.
  using Task = absl::AnyInvocable<absl::Time()>;

  // Once it is destroyed, its task is not running and never runs again.
  class Duty {
   public:
    Duty(std::shared_ptr<Keeper> keeper, uint64_t id) : keeper_(std::move(keeper)), id_(id) {}
    Duty(const Duty&) = delete;
    Duty& operator=(const Duty&) = delete;
    ~Duty();

    // Good for as long as the keeper lives.
    Watcher watcher() const { return {&keeper_->poller_, id_}; }
    void RunBy(absl::Time time) const;

   private:
    const std::shared_ptr<Keeper> keeper_;
    const uint64_t id_;
  };

  static absl::StatusOr<std::shared_ptr<Keeper>> Start();
  ~Keeper();

  // The task first runs when it is asked to.
  std::unique_ptr<Duty> Add(Task task);
  void RunAll();

 private:
  struct Entry {
    Task task;
    absl::Time due = absl::InfiniteFuture();
  };

  explicit Keeper(Poller poller) : poller_(std::move(poller)) {}
  void Run();

  Poller poller_;
  absl::Mutex mutex_;  // Not held while a task runs.
  std::map<uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Thread thread_;
};

}  // namespace rccl
