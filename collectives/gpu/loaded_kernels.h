// The library's kernels on one device.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/gpu/gpu_device.h"
#include "base/gpu/owned.h"

namespace rccl {

// A kernel's arguments as Driver::Launch takes them.
template <typename T>
std::span<const std::byte> BytesOf(const T& arguments) {
  return std::as_bytes(std::span(&arguments, 1));
}

// Loading and destroying it may wait for running kernels; launching from it never does.
struct LoadedKernels {
  static absl::StatusOr<std::shared_ptr<const LoadedKernels>> Load(gpu::Driver& driver,
                                                                   int ordinal);

  // Of `packets` and `batches`, the smallest that serves `ranks`, which is at most kMaxPacketRanks.
  static int WidthFor(int ranks) { return ranks <= 2 ? 0 : ranks <= 4 ? 1 : 2; }

  std::shared_ptr<gpu::GpuDevice> device;
  gpu::OwnedModule module;
  int block_threads = 0;  // The most that a launch may have. A power of two.
  gpu::Kernel packets[3] = {};
  gpu::Kernel parcels = nullptr;
  gpu::Kernel parcel_sums = nullptr;
  gpu::Kernel batches[3] = {};
  gpu::Kernel plan = nullptr;
  gpu::Kernel short_plan = nullptr;
  gpu::Kernel direct = nullptr;
  gpu::Kernel group = nullptr;
  gpu::Kernel messages = nullptr;
  gpu::Kernel mail = nullptr;
  gpu::Kernel signals = nullptr;
  gpu::Kernel root_copies = nullptr;
  gpu::Kernel bias = nullptr;
  gpu::Kernel argument_piece = nullptr;
};

}  // namespace rccl
