// The kernels' side of the status page.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

#if defined(__HIP__) || defined(__CUDA__)
inline constexpr uint32_t kSpinsPerLook = 1024;
inline constexpr uint32_t kLingeringLooks = 65536;  // Of 1 to 2 µs.
#else
inline constexpr uint32_t kSpinsPerLook = 8;  // The fake GPU sleeps for up to 4 ms in each.
inline constexpr uint32_t kLingeringLooks = 32;
#endif

// Whether a wait that has spun so often looks at the page, which is across the host's bus.
DEVICE_FUNCTION bool TimeToLook(uint32_t spins) {
  return spins % kSpinsPerLook == kSpinsPerLook / 4;
}

// Returns false if the kernel must end. Else `departed` gets a bit for each neighbour that has.
DEVICE_FUNCTION bool LookAtStatus(StatusPage* status, uint32_t spins, uint64_t& departed) {
  const uint64_t order = device::LoadRelaxed(&status->order);
  if (order == StatusPage::kStop) return false;
  if (order == StatusPage::kTellOfWaits) {
    device::StoreRelaxed(&status->waits[spins < kSpinsPerLook ? 0 : 1], 1);
  }
  departed = device::LoadAcquire(&status->departed);
  return true;
}

// A kernel that gives up waits some 100 ms for a peer that may still be using the rank's buffers.
template <typename Gone>
DEVICE_FUNCTION void Linger(StatusPage* status, const Gone& gone) {
#pragma unroll 1
  for (uint32_t looks = 0; looks < kLingeringLooks && !gone(); ++looks) {
    // The trip to the host is the clock.
    static_cast<void>(device::LoadAcquire(&status->order));
    device::Pause();
  }
}

// For a kernel that does nothing because of KernelState::abandoned.
DEVICE_FUNCTION void NoteIfSuspended(StatusPage* status, uint64_t abandoned) {
  if (abandoned == KernelState::kSuspended) device::StoreRelaxed(&status->ran_suspended, 1);
}

// Tells the host, and holds the stream so that no later kernel consumes half a result.
DEVICE_FUNCTION void ReportAndHold(StatusPage* status, uint32_t link, const KernelReport& what) {
  KernelReport& report = status->reports[link];
  // Relaxed: threads that race here store the same values, and `kind` publishes them.
  device::StoreRelaxed(&report.peer, what.peer);
  device::StoreRelaxed(&report.sequence, what.sequence);
  device::StoreRelaxed(&report.own.size_bytes, what.own.size_bytes);
  device::StoreRelaxed(&report.own.kind, what.own.kind);
  if (what.kind == KernelReport::kMismatch) {
    device::StoreRelaxed(&report.theirs.size_bytes, what.theirs.size_bytes);
    device::StoreRelaxed(&report.theirs.kind, what.theirs.kind);
  }
  device::StoreRelease(&report.kind, what.kind);
  device::StoreRelease(&status->reported, 1);
  while (device::LoadRelaxed(&status->order) != StatusPage::kStop) device::Pause();
}

}  // namespace rccl
