// Turns calls into kernel launches on the caller's stream.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "collectives/gpu/call_encoder.h"
#include "collectives/gpu/copy_engines.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/gpu/kernel_monitor.h"
#include "collectives/gpu/launch_order.h"
#include "collectives/gpu/loaded_kernels.h"
#include "collectives/messages/bundle.h"
#include "collectives/messages/signals.h"
#include "collectives/wiring/wiring.h"

namespace rccl {

// Thread-safe. A launch waits for no peer and allocates nothing.
class GpuExecutor {
 public:
  // May wait for running kernels.
  static absl::StatusOr<std::unique_ptr<GpuExecutor>> Create(
      std::shared_ptr<const LoadedKernels> kernels, Ledger& ledger, std::unique_ptr<Wiring> wiring);
  // Stops the kernels and waits until they have ended, then frees their memory. That may wait for
  // any kernel of the device.
  ~GpuExecutor();

  gpu::GpuDevice& device() const { return *kernels_->device; }
  const KernelMonitor& monitor() const { return monitor_; }
  const Wiring& wiring() const { return *wiring_; }
  Arena& arena() { return wiring_->arena; }
  // Only if the log has INFO lines.
  Tally tally() const;

  // Collective, and not beside another such call. Does nothing the second time, nor for a
  // communicator that cannot use them.
  absl::Status ConnectCopyEngines(Team& team, Ledger& ledger, const WaitLimit& limit);
  // As KernelMonitor's, for the copy engines too.
  void Poll(Health& health) const;
  void Stop() const;
  // While it is idle. Kernels of a suspended executor touch no arena, and report that they ran.
  absl::Status SetSuspended(bool suspended) const;

  // For a collective that is not empty.
  absl::Status Launch(const Call& call, gpu::Stream stream);
  // Launches as many of them as can share a kernel, and drops those from `calls`.
  absl::Status LaunchSome(std::span<const Call>& calls, gpu::Stream stream);
  // For a bundle that is not empty.
  absl::Status Launch(const Bundle& bundle, gpu::Stream stream);
  // Those of one direction, which it has.
  absl::Status Launch(const Signals& signals, Direction direction, gpu::Stream stream);
  // Makes later work on `waiter` wait for what is on `stream` now.
  absl::Status Chain(gpu::Stream stream, gpu::Stream waiter);
  // Whether every launch and replay so far has finished.
  absl::StatusOr<bool> Idle() const;
  // Whether a launch may have chosen registered buffers, but does not count for Idle yet.
  bool launching() const { return launching_ > 0; }

 private:
  GpuExecutor(std::shared_ptr<const LoadedKernels> kernels, std::unique_ptr<Wiring> wiring,
              std::shared_ptr<Traffic> traffic, Block state, Block status, gpu::OwnedEvent latest,
              gpu::OwnedEvent chain);

  KernelState* state() const { return reinterpret_cast<KernelState*>(state_.data()); }
  StatusPage* status() const { return reinterpret_cast<StatusPage*>(status_.data()); }
  // Runs `launch`, which puts something on the stream, in the communicator's order.
  absl::Status InOrder(gpu::Stream stream, absl::FunctionRef<absl::Status()> launch);
  // Nothing if the call takes a kernel.
  std::optional<CopyPlan> PlanCopies(const Call& call, gpu::Stream stream) const;
  absl::Status LaunchKernel(std::span<const Call>& calls, gpu::Stream stream);
  absl::Status LaunchCouriers(const Bundle& bundle, const MailLayouts& layouts, gpu::Stream stream);
  Replay ReplayOf(std::optional<uint64_t> capture) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t WavesFor(uint64_t copied_bytes) const;
  int ThreadsFor(uint64_t waves) const;
  // Between the order's Before and After.
  absl::Status Start(gpu::Kernel kernel, int blocks, int threads,
                     std::span<const std::byte> arguments, gpu::Stream stream) const;
  absl::Status NoteLaunch(const Call& call, gpu::Stream stream) const;
  absl::Status SendAhead(std::span<const std::byte> bytes, size_t offset, gpu::Stream stream) const;
  absl::Status AddBias(const Call& call, gpu::Stream stream) const;

  const std::shared_ptr<const LoadedKernels> kernels_;
  gpu::Driver& driver_;
  const std::unique_ptr<Wiring> wiring_;
  const Block state_;   // A KernelState.
  const Block status_;  // A StatusPage.
  const KernelMonitor monitor_;
  const gpu::OwnedEvent chain_;
  const bool tallies_;
  std::atomic<int> launching_ = 0;
  bool tried_copy_engines_ = false;
  std::unique_ptr<CopyEngines> own_copy_engines_;
  std::atomic<CopyEngines*> copy_engines_ = nullptr;  // The same, for all threads.

  absl::Mutex mutex_;
  LaunchOrder order_;  // Under the mutex, but for Idle.
  CallEncoder encoder_ ABSL_GUARDED_BY(mutex_);
  // The last capture that got a launch with guards.
  std::optional<uint64_t> guarded_capture_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<Traffic> traffic_;
  const Traffic::Registration source_;
};

}  // namespace rccl
