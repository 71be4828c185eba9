// The device of a GPU rank, for either vendor.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "base/device.h"
#include "base/gpu/driver.h"
#include "base/gpu/owned.h"

namespace rccl::gpu {

struct Home;

// Works on a stream of its own. It never uses the null stream or synchronises the device, on which
// other ranks' kernels may be waiting for this rank.
class GpuDevice final : public Device, public std::enable_shared_from_this<GpuDevice> {
 public:
  // Retains the device's context. `driver` must outlive the device and its memory. An ordinal that
  // the process does not have is kInvalidArgument.
  static absl::StatusOr<std::shared_ptr<GpuDevice>> Open(Driver& driver, int ordinal);
  ~GpuDevice() override;

  Driver& driver() const { return driver_; }
  Context context() const { return context_; }
  const DeviceProperties& properties() const { return properties_; }

  Backend backend() const override { return driver_.backend(); }
  int ordinal() const override { return ordinal_; }
  const DeviceIdentity& identity() const override { return identity_; }
  absl::StatusOr<std::unique_ptr<Memory>> Allocate(size_t size_bytes, MemoryKind kind) override;
  absl::StatusOr<std::unique_ptr<Memory>> Import(const MemoryHandle& handle) override;
  absl::StatusOr<std::unique_ptr<Loan>> Lend(std::span<const std::byte> range) override;
  absl::StatusOr<std::unique_ptr<Memory>> Borrow(std::span<const MemoryHandle> pieces) override;
  absl::Status Write(std::byte* to, std::span<const std::byte> from) override;
  absl::Status Read(std::span<std::byte> to, const std::byte* from) override;

 private:
  GpuDevice(Driver& driver, int ordinal, Context context, DeviceProperties properties);

  Home home() const;
  absl::StatusOr<std::unique_ptr<Memory>> AllocateZeroed(size_t size_bytes, MemoryKind kind);
  absl::Status Copy(void* to, const void* from, size_t size_bytes);

  Driver& driver_;
  const int ordinal_;
  Context context_;
  const DeviceProperties properties_;
  const DeviceIdentity identity_;
  const std::unique_ptr<Device> host_;  // The source of kHost blocks, which are then pinned.
  OwnedStream stream_;
};

}  // namespace rccl::gpu
