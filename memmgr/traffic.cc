#include "memmgr/traffic.h"

#include <algorithm>
#include <utility>

namespace rccl {

void Traffic::Remover::operator()(Traffic* traffic) const {
  const absl::MutexLock lock(&traffic->mutex_);
  traffic->sources_.erase(source);
}

Traffic::Registration Traffic::Add(std::function<bool()> idle) {
  const absl::MutexLock lock(&mutex_);
  return Registration(this, {sources_.insert(sources_.end(), std::move(idle))});
}

bool Traffic::Quiet() {
  const absl::MutexLock lock(&mutex_);
  return std::ranges::all_of(sources_, [](const std::function<bool()>& idle) { return idle(); });
}

bool Traffic::IfQuiet(absl::FunctionRef<void()> action) {
  // A launch may itself be waiting for a kernel.
  if (!launching_.TryLock()) return false;
  const bool quiet = Quiet();
  if (quiet) action();
  launching_.Unlock();
  return quiet;
}

}  // namespace rccl
