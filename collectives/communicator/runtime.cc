#include "collectives/communicator/runtime.h"

#include <atomic>

#include "base/status.h"
#include "base/unique_fd.h"

namespace rccl {
namespace {

struct Current {
  int generation = ForkGeneration();
  Current* parents = nullptr;
  absl::Mutex mutex;
  std::weak_ptr<Runtime> runtime ABSL_GUARDED_BY(mutex);
};

// A forked child starts over, since a thread that it lost may hold the parent's mutex.
Current& ThisProcess() {
  static std::atomic<Current*> newest = nullptr;
  Current* current = newest.load();
  while (current == nullptr || current->generation != ForkGeneration()) {
    auto fresh = std::make_unique<Current>();
    fresh->parents = current;
    if (newest.compare_exchange_strong(current, fresh.get())) return *fresh.release();
  }
  return *current;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Runtime>> Runtime::Acquire(const Settings& settings) {
  Current& current = ThisProcess();
  const absl::MutexLock lock(&current.mutex);
  if (std::shared_ptr<Runtime> runtime = current.runtime.lock()) return runtime;
  const LinkOptions options = {.peer_timeout = settings.peer_timeout,
                               .warn_after = settings.warn_after};
  ASSIGN_OR_RETURN(std::unique_ptr<ControlPlane> control,
                   ControlPlane::Start(settings.socket_ifname, options));
  std::shared_ptr<Runtime> runtime(
      new Runtime(std::move(control), Trace::Open(settings.trace_file)));
  current.runtime = runtime;
  return runtime;
}

absl::StatusOr<UniqueId> Runtime::MakeId() {
  const absl::MutexLock lock(&mutex_);
  ASSIGN_OR_RETURN(const UniqueId id, control_->MakeId());
  held_for_ids_ = shared_from_this();
  return id;
}

void Runtime::ForgetServedIds() {
  // The caller owns a reference, so this is never the last.
  const absl::MutexLock lock(&mutex_);
  if (!control_->HasOpenRendezvous()) held_for_ids_.reset();
}

absl::StatusOr<std::shared_ptr<const LoadedKernels>> Runtime::KernelsOn(gpu::Driver& driver,
                                                                        int ordinal) {
  mutex_.Lock();
  KernelSlot& slot = kernels_[{&driver, ordinal}];
  mutex_.Unlock();
  const absl::MutexLock lock(&slot.mutex);
  if (std::shared_ptr<const LoadedKernels> kernels = slot.kernels.lock()) return kernels;
  ASSIGN_OR_RETURN(std::shared_ptr<const LoadedKernels> kernels,
                   LoadedKernels::Load(driver, ordinal));
  slot.kernels = kernels;
  return kernels;
}

}  // namespace rccl
