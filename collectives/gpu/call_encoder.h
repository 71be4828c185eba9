// Turns collectives into the arguments of kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/status.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/gpu/loaded_kernels.h"
#include "collectives/gpu/packet_choice.h"
#include "collectives/gpu/parcel_choice.h"
#include "collectives/schedule/schedule.h"
#include "collectives/wiring/wiring.h"

namespace rccl {

// Whether a launch is captured, and if so whether its graph has one with guards yet.
enum class Replay : uint8_t { kNever, kWithoutGuards, kAfterGuards };

struct KernelLaunch {
  gpu::Kernel kernel = nullptr;  // Null if there is nothing to do.
  int blocks = 0;
  int threads = 0;
  std::span<const std::byte> arguments;
  std::span<const std::byte> long_arguments;  // For KernelState, ahead of the launch.
  bool has_guards = false;
};

// Borrows its arguments. A launch that it returns is valid until its next call. Not thread-safe.
// Allocates nothing.
class CallEncoder {
 public:
  CallEncoder(const LoadedKernels& kernels, const Wiring& wiring, KernelState* state,
              StatusPage* status, bool tally);
  CallEncoder(const CallEncoder&) = delete;
  CallEncoder& operator=(const CallEncoder&) = delete;

  // One launch for as many of `calls` as can share it, which are then dropped from the span. None
  // is empty. Only the first may have a launch event, and only the last a bias.
  absl::StatusOr<KernelLaunch> Encode(std::span<const Call>& calls, Replay replay);
  // For buffers that were looked up when so many registrations had ended.
  GuardArguments GuardsFor(Replay replay, uint64_t ended_registrations) const;

 private:
  // By packets or a plan, which other kernels can run too.
  absl::StatusOr<KernelLaunch> EncodeOne(const Call& call);
  // By any kernel.
  absl::StatusOr<KernelLaunch> EncodeAlone(const Call& call);
  std::optional<PacketLaunch> PacketsFor(const Call& call) const;
  bool MayHaveParcels(const Call& call) const;
  KernelLaunch EncodePackets(const Call& call, const PacketLaunch& packets);
  // The scheduler's, which is that of `call`.
  KernelLaunch EncodePlan(const Call& call);
  // Nothing if the first calls make no batch.
  std::optional<KernelLaunch> EncodeBatch(std::span<const Call>& calls);
  CallArguments ArgumentsOf(const Call& call) const;
  // Returns whether the rank offers to run the call in place.
  bool EncodeDirect(const Call& call, Replay replay);
  // Returns whether there was room.
  bool AddToGroup(const KernelLaunch& one, bool direct, KernelLaunch& group);
  void AddEntry(GroupArguments::Entry::Kind kind, int blocks, std::span<const std::byte> arguments);

  const LoadedKernels& kernels_;
  const Wiring& wiring_;
  KernelState* const state_;
  StatusPage* const status_;
  Scheduler scheduler_;
  const ParcelChooser parcel_chooser_;

  ParcelArguments parcels_ = {};
  ShortPlanArguments short_plan_ = {};
  BatchArguments batch_ = {};
  LoneDirectArguments lone_ = {};
  PacketArguments& packets_ = lone_.packets;
  PlanArguments& plan_ = lone_.plan;
  DirectArguments& direct_ = lone_.attempt;
  uint32_t long_plan_[kMaxPlanWords] = {};
  GroupArguments group_ = {};
};

}  // namespace rccl
