// One rank of a communicator, through its whole life.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/turns.h"
#include "collectives/communicator/engine.h"
#include "collectives/communicator/join_request.h"
#include "collectives/communicator/operators.h"
#include "collectives/communicator/suspension.h"

namespace rccl {

// What a call of a non-blocking communicator may leave behind.
enum class Completion : uint8_t { kDone, kInProgress };

// It begins with no engine, and a Making settles it. Thread-safe.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  explicit Communicator(JoinRequest request) : request_(std::move(request)) {}

  const JoinRequest& request() const { return request_; }
  int device() const { return request_.device; }
  bool blocking() const { return request_.settings.blocking.value_or(request_.config.blocking); }
  // At any time, as Registry's. A window's handle is unknown here.
  uintptr_t Register(std::span<const std::byte> buffer);
  bool Deregister(uintptr_t handle);

  // Ends the waits of its making.
  const Cancellation& cancellation() const { return cancellation_; }
  // Once. The engine is null for a rank that took part in a split and has no colour. Returns
  // the making's outcome.
  absl::Status Settle(absl::StatusOr<std::unique_ptr<Engine>> engine);
  bool made() const { return made_; }
  // OK once it has an engine, unless it is non-blocking and a child of it is being made.
  absl::Status CheckReady() { return made_ && !has_children_ ? absl::OkStatus() : CheckMakings(); }

  // The same, once its own making and its children's are over.
  absl::Status AwaitReady();

  // At any time. The first failure, if any, since the last revoke.
  absl::StatusOr<Completion> State();
  // None of these three needs a peer, or takes a second. The last two also cancel the making of
  // this communicator and of its children.
  void Destroy();
  void Abort();
  absl::Status Revoke();

  // The rest is for one that has been ready.

  Engine& engine() const { return *engine_; }
  int rank() const { return rank_; }
  int size() const { return size_; }
  // The same on all ranks.
  uint64_t id() const { return engine_->team().id(); }
  // What `type` means on this rank's device.
  DataType DeviceType(DataType type) const {
    if (fnuz_ && type == DataType::kFloat8E4M3) return DataType::kFloat8E4M3Fnuz;
    if (fnuz_ && type == DataType::kFloat8E5M2) return DataType::kFloat8E5M2Fnuz;
    return type;
  }
  // False only if NCCL_CHECK_POINTERS is set and kernels cannot reach `address`.
  bool MayAccess(const void* address) const {
    return !request_.settings.check_pointers || engine_->gpu() == nullptr || GpuReaches(address);
  }
  Operators& operators() { return operators_; }

  // OK if the communicator takes calls.
  absl::Status CheckUsable() const {
    const bool refuses = stopped_ || finalized_ || engine_->health().failure().cancelled() ||
                         suspension_.refuses_calls();
    return refuses ? WhyNotUsable() : absl::OkStatus();
  }
  // Refuses calls from now on. A blocking one waits for the work issued so far, or a failure.
  absl::StatusOr<Completion> Finalize();
  // What a revoke does to the work and the makings.
  void StopWork();

  // These three are collective, and wait for the other ranks even if it is non-blocking.
  absl::StatusOr<uintptr_t> OpenWindow(std::span<std::byte> buffer, bool symmetric);
  absl::Status Suspend();
  absl::Status Resume();
  bool suspended() const { return suspension_.suspended(); }

  // Children are made one after the other, in the order of their tickets. Until `child` is settled
  // this communicator is in progress too.
  uint64_t Adopt(const std::shared_ptr<Communicator>& child);
  Turns& lineage() { return lineage_; }

 private:
  absl::Status CheckMakings();
  absl::Status WhyNotMade() const;
  absl::Status WhyNotUsable() const;
  bool GpuReaches(const void* address) const;
  absl::Status CheckAlive() const;
  // Runs a collective `step` over the control plane. Its error becomes the communicator's failure.
  absl::Status Together(absl::FunctionRef<absl::Status(const WaitLimit&)> step);
  // Returns the engine, if there is one or will ever be.
  Engine* CancelMakings(const absl::Status& cause);
  // Briefly, so that they leave no driver call behind that would wait for the next kernel.
  void AwaitMakings();
  bool MakesChildren();

  const JoinRequest request_;
  Cancellation cancellation_;
  Operators operators_;
  Suspension suspension_;
  absl::Mutex together_;
  Turns lineage_;

  mutable absl::Mutex mutex_;
  absl::Status unmade_ ABSL_GUARDED_BY(mutex_);  // Why its making failed.
  std::map<uintptr_t, std::span<const std::byte>> early_buffers_
      ABSL_GUARDED_BY(mutex_);  // Registered before it had an engine.
  std::vector<std::weak_ptr<Communicator>> children_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Engine> engine_;  // With the next three, set once, before `made_`.
  int rank_ = 0;
  int size_ = 0;
  bool fnuz_ = false;
  std::atomic<bool> made_ = false;
  std::atomic<bool> settled_ = false;
  std::atomic<bool> has_children_ = false;  // Whether `children_` has any.
  std::atomic<bool> finalized_ = false;
  std::atomic<bool> stopped_ = false;  // By a revoke or an aborting shrink.
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> aborted_ = false;
};

}  // namespace rccl
