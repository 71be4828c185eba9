#include "transport/fabric/keeper.h"

#include <algorithm>
#include <vector>

#include "base/status.h"

namespace rccl {

Keeper::Duty::~Duty() {
  Keeper& keeper = *keeper_;
  const auto idle = [&] {
    keeper.mutex_.AssertHeld();
    return keeper.running_ != id_;
  };
  const absl::MutexLock lock(&keeper.mutex_, absl::Condition(&idle));
  keeper.entries_.erase(id_);
}

void Keeper::Duty::RunBy(absl::Time time) const {
  const absl::MutexLock lock(&keeper_->mutex_);
  absl::Time& due = keeper_->entries_[id_].due;
  if (time >= due) return;
  due = time;
  keeper_->poller_.Wake();
}

absl::StatusOr<std::shared_ptr<Keeper>> Keeper::Start() {
  ASSIGN_OR_RETURN(Poller poller, Poller::Make());
  std::shared_ptr<Keeper> keeper(new Keeper(std::move(poller)));
  ASSIGN_OR_RETURN(keeper->thread_,
                   Thread::Start("rccl-keeper", [self = keeper.get()] { self->Run(); }));
  return keeper;
}

Keeper::~Keeper() {
  {
    const absl::MutexLock lock(&mutex_);
    stopping_ = true;
  }
  poller_.Wake();
  thread_.Join();
}

std::unique_ptr<Keeper::Duty> Keeper::Add(Task task) {
  const absl::MutexLock lock(&mutex_);
  entries_[++last_id_].task = std::move(task);
  return std::make_unique<Duty>(shared_from_this(), last_id_);
}

void Keeper::RunAll() {
  const absl::MutexLock lock(&mutex_);
  for (auto& [id, entry] : entries_) entry.due = absl::InfinitePast();
  poller_.Wake();
}

void Keeper::Run() {
  for (absl::Time next = absl::InfiniteFuture();;) {
    const std::vector<uint64_t> ready = poller_.Wait(next);
    const absl::MutexLock lock(&mutex_);
    if (stopping_) return;
    const absl::Time now = SteadyNow();
    next = absl::InfiniteFuture();
    for (auto& [id, entry] : entries_) {
      if (entry.due <= now || std::ranges::count(ready, id) != 0) {
        entry.due = absl::InfiniteFuture();
        running_ = id;
        mutex_.Unlock();
        const absl::Time wanted = entry.task();
        mutex_.Lock();
        running_ = 0;
        entry.due = std::min(entry.due, wanted);
      }
      next = std::min(next, entry.due);
    }
  }
}

}  // namespace rccl
