#include "collectives/communicator/communicator.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/gpu/scopes.h"
#include "base/polling.h"
#include "base/status.h"

namespace rccl {
namespace {

absl::Status Aborted() { return absl::CancelledError("the communicator was aborted"); }
absl::Status Revoked() {
  return absl::FailedPreconditionError("the communicator has been revoked");
}

// Peers count on the work of a communicator that was destroyed, so exit waits for it, for a while.
void Linger(const std::shared_ptr<Communicator>& communicator) {
  using Lingering = AwaitedAtExit<Communicator>;
  Engine& engine = communicator->engine();
  engine.FreeWithoutWaiting();
  // The reaper's first work sets up its exit handler, which must run after this wait.
  engine.reaper().Dispose([] {}, absl::ZeroDuration());
  Lingering::Begin(2 * engine.orphan_patience());
  engine.reaper().DisposeWhen([communicator] {
    const bool idle = communicator->engine().Idle().value_or(true);
    if (idle) Lingering::End();
    return idle;
  });
}

}  // namespace

absl::Status Communicator::Settle(absl::StatusOr<std::unique_ptr<Engine>> engine) {
  // An engine that is not wanted any more ends with this function, outside the lock.
  const absl::MutexLock lock(&mutex_);
  unmade_ = engine.ok() ? cancellation_.cause() : engine.status();
  if (unmade_.ok() && *engine != nullptr) {
    engine_ = *std::move(engine);
    rank_ = engine_->wiring().rank;
    size_ = engine_->wiring().placement.rank_count();
    fnuz_ =
        engine_->gpu() != nullptr && engine_->gpu()->device().properties().architecture == "gfx942";
    for (const auto& [handle, buffer] : std::exchange(early_buffers_, {})) {
      engine_->wiring().registry->Add(handle, buffer, request_.settings.local_register);
    }
    made_.store(true, std::memory_order_release);
  }
  settled_ = true;
  return unmade_;
}

absl::Status Communicator::CheckMakings() {
  if (!made_.load(std::memory_order_acquire)) return WhyNotMade();
  if (blocking() || !MakesChildren()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      "comm is still making another communicator; poll ncclCommGetAsyncError until it is done");
}

absl::Status Communicator::AwaitReady() {
  PollUntil([&] { return settled_ && !MakesChildren(); }, absl::InfiniteDuration());
  return CheckReady();
}

uintptr_t Communicator::Register(std::span<const std::byte> buffer) {
  const uintptr_t handle = Registry::NewHandle();
  if (const absl::MutexLock lock(&mutex_); !made_) {
    early_buffers_[handle] = buffer;
    return handle;
  }
  Registry& registry = *engine_->wiring().registry;
  const bool alive = !stopped_ && !finalized_ && !engine_->health().failure().cancelled();
  registry.AwaitBriefly(registry.Add(handle, buffer, request_.settings.local_register && alive));
  return handle;
}

bool Communicator::Deregister(uintptr_t handle) {
  if (const absl::MutexLock lock(&mutex_); !made_) return early_buffers_.erase(handle) != 0;
  const Wiring& wiring = engine_->wiring();
  return wiring.windows->Find(handle) == nullptr && wiring.registry->Remove(handle);
}

absl::Status Communicator::Together(absl::FunctionRef<absl::Status(const WaitLimit&)> step) {
  const absl::MutexLock lock(&together_);
  RETURN_IF_ERROR(CheckAlive());
  Health& health = engine_->health();
  const absl::Status status = engine_->Watched(
      [&] { return step({absl::Now() + request_.settings.init_timeout, &health.failure()}); });
  if (status.ok()) return absl::OkStatus();
  // The ranks are out of step now.
  health.Fail(status).IgnoreError();
  return engine_->KnownFailure();
}

absl::StatusOr<uintptr_t> Communicator::OpenWindow(std::span<std::byte> buffer, bool symmetric) {
  uintptr_t handle = 0;
  RETURN_IF_ERROR(Together([&](const WaitLimit& limit) -> absl::Status {
    Team& team = engine_->team();
    Windows& windows = *engine_->wiring().windows;
    ASSIGN_OR_RETURN(handle, windows.Open(team, engine_->health(), buffer, symmetric, limit));
    const std::shared_ptr<const Window> window = windows.Find(handle);
    if (engine_->gpu() == nullptr || !window->symmetric || !window->shared) return absl::OkStatus();
    return engine_->gpu()->ConnectCopyEngines(team, engine_->ledger(), limit);
  }));
  return handle;
}

absl::Status Communicator::Suspend() {
  absl::Status refusal;
  RETURN_IF_ERROR(Together(
      [&](const WaitLimit& limit) { return suspension_.Suspend(*engine_, limit, refusal); }));
  return refusal;
}

absl::Status Communicator::Resume() {
  absl::Status refusal;
  RETURN_IF_ERROR(Together(
      [&](const WaitLimit& limit) { return suspension_.Resume(*engine_, limit, refusal); }));
  return refusal;
}

absl::Status Communicator::WhyNotMade() const {
  if (revoked_) return Revoked();
  const absl::MutexLock lock(&mutex_);
  if (settled_) return unmade_;
  return absl::InvalidArgumentError(
      "comm is still being made; end its group, and poll ncclCommGetAsyncError if it is "
      "non-blocking");
}

uint64_t Communicator::Adopt(const std::shared_ptr<Communicator>& child) {
  MakesChildren();  // Forgets those that are done.
  const absl::MutexLock lock(&mutex_);
  if (aborted_) child->cancellation_.Cancel(Aborted());
  children_.push_back(child);
  has_children_ = true;
  return lineage_.Take();
}

bool Communicator::MakesChildren() {
  if (!has_children_) return false;
  std::vector<std::shared_ptr<Communicator>>
      held;  // One may be the last, so they outlive the lock.
  const absl::MutexLock lock(&mutex_);
  std::erase_if(children_, [&](const std::weak_ptr<Communicator>& weak) {
    const std::shared_ptr<Communicator>& child = held.emplace_back(weak.lock());
    return child == nullptr || child->settled_;
  });
  return has_children_ = !children_.empty();
}

Engine* Communicator::CancelMakings(const absl::Status& cause) {
  std::vector<std::shared_ptr<Communicator>> held;
  const absl::MutexLock lock(&mutex_);
  cancellation_.Cancel(cause);
  for (const std::weak_ptr<Communicator>& weak : children_) {
    if (const auto& child = held.emplace_back(weak.lock())) child->cancellation_.Cancel(cause);
  }
  return engine_.get();
}

void Communicator::AwaitMakings() {
  PollUntil([&] { return settled_ && !MakesChildren(); }, kTeardownPatience);
}

absl::StatusOr<Completion> Communicator::State() {
  if (!settled_) return Completion::kInProgress;
  absl::Status failure = made_ ? engine_->Failure() : WhyNotMade();
  if (!failure.ok() && !stopped_) return failure;
  if (!made_ || blocking()) return Completion::kDone;
  if (MakesChildren()) return Completion::kInProgress;
  if (!finalized_) return Completion::kDone;
  ASSIGN_OR_RETURN(const bool idle, engine_->Idle());
  return idle ? Completion::kDone : Completion::kInProgress;
}

void Communicator::Abort() {
  aborted_ = true;
  if (Engine* engine = CancelMakings(Aborted())) engine->Abort();
  AwaitMakings();
}

absl::Status Communicator::Revoke() {
  if (finalized_) return absl::InvalidArgumentError("comm has been finalized");
  if (revoked_.exchange(true)) return absl::InvalidArgumentError("comm has been revoked already");
  StopWork();
  return absl::OkStatus();
}

void Communicator::StopWork() {
  const bool first = !stopped_.exchange(true);
  Engine* engine = CancelMakings(absl::CancelledError("the communicator was revoked"));
  if (first && engine != nullptr) engine->Revoke();
  AwaitMakings();
}

void Communicator::Destroy() {
  if (!made_) return Abort();
  finalized_ = true;
  engine_->Orphan();
  // A failure has been logged already, and does not stop the freeing.
  const auto over = [&] {
    return !engine_->Failure().ok() ||
           (engine_->cpu() != nullptr ? engine_->backlog() == 0 : engine_->Idle().value_or(true));
  };
  if (!PollUntil(over, kTeardownPatience)) return Linger(shared_from_this());
  // This also ends a call that another thread is waiting in.
  engine_->Abort();
}

absl::StatusOr<Completion> Communicator::Finalize() {
  if (revoked_) return Revoked();
  if (finalized_.exchange(true)) {
    return absl::InvalidArgumentError("comm has been finalized already");
  }
  if (stopped_) return Completion::kDone;
  absl::StatusOr<bool> idle;
  const auto over = [&] {
    idle = engine_->Idle();
    if (absl::Status failure = engine_->Failure(); !failure.ok()) idle = std::move(failure);
    return idle.value_or(true);
  };
  PollUntil(over, blocking() ? absl::InfiniteDuration() : absl::ZeroDuration());
  RETURN_IF_ERROR(idle.status());
  return *idle ? Completion::kDone : Completion::kInProgress;
}

bool Communicator::GpuReaches(const void* address) const {
  gpu::GpuDevice& device = engine_->gpu()->device();
  const gpu::SetupScope scope(device.driver(), device.context());
  return device.driver().IsAccessible(address);
}

absl::Status Communicator::WhyNotUsable() const {
  RETURN_IF_ERROR(CheckAlive());
  if (!suspension_.refuses_calls()) return absl::OkStatus();
  return absl::FailedPreconditionError("the communicator is suspended; call ncclCommResume first");
}

absl::Status Communicator::CheckAlive() const {
  if (stopped_) return Revoked();
  if (finalized_) return absl::FailedPreconditionError("the communicator has been finalized");
  return engine_->KnownFailure();
}

}  // namespace rccl
