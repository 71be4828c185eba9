// Runs collectives with copies and stream memory operations, and no kernel.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/gpu/gpu_device.h"
#include "collectives/call/health.h"
#include "collectives/gpu/copy_plan.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/gpu/kernel_monitor.h"
#include "transport/peer/arena.h"

namespace rccl {

// A stream can only write a constant, or wait for one. So each rank posts a hash of its call to
// every peer and waits for the same hash from each; copies; says that it is done, and waits until
// all are. It clears each flag once all have come, which makes a graph's replays work.
//
// The flags are in host memory. The host thus finds a mismatch or a missing peer, and releases a
// stream, with no call of the driver, which might queue behind that very stream.
//
// For a communicator on one host, of at most kMaxDirectRanks. Thread-safe.
class CopyEngines {
 public:
  // Collective. Null, with a line in the log, unless it works on all ranks. `monitor` is borrowed.
  static absl::StatusOr<std::unique_ptr<CopyEngines>> Connect(Team& team, Ledger& ledger,
                                                              gpu::GpuDevice& device,
                                                              const KernelMonitor& monitor,
                                                              const WaitLimit& limit);

  // The device's context must be current, and `status` is in its addresses. `launch` is for a plan
  // that has a `max_offset`.
  absl::Status Launch(const CopyPlan& plan, Signature signature, StatusPage* status,
                      gpu::Stream stream, absl::FunctionRef<absl::Status(RootArguments&)> launch);
  uint64_t launches() const { return launches_; }

  // Reports why the running call cannot end, if so. Once the monitor has stopped the kernels,
  // Releases.
  void Poll(Health& health);
  // Lets the stream past its waits for as long as it follows, up to 0.1 s. No peer believes what it
  // then signals.
  void Release();

 private:
  struct Slate;
  struct Flags;

  CopyEngines(gpu::Driver& driver, const KernelMonitor& monitor, Arena arena, int rank)
      : driver_(driver),
        monitor_(monitor),
        arena_(std::move(arena)),
        rank_(rank),
        ranks_(static_cast<int>(arena_.ports().size())) {}

  // In the device's addresses.
  Slate* SlateOf(int rank) const;
  Flags* From(int peer) const;
  Flags* To(int peer) const;
  template <typename T>
  T& OnHost(T* address) const {
    return *reinterpret_cast<T*>(arena_.OnHost(reinterpret_cast<std::byte*>(address)));
  }

  absl::Status Prove(gpu::GpuDevice& device, const WaitLimit& limit) const;
  RootArguments ArgumentsOf(const CopyPlan& plan, bool gathers) const;
  void Examine(Health& health);

  gpu::Driver& driver_;
  const KernelMonitor& monitor_;
  const Arena arena_;
  const int rank_;
  const int ranks_;
  std::atomic<uint64_t> launches_ = 0;
  absl::Mutex examining_;
};

}  // namespace rccl
