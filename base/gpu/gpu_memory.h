// The kinds of block that a GpuDevice has. Each function expects the device's context to be
// current, and leaves nothing behind when it fails. New plain memory is not zeroed.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/device.h"
#include "base/device_checks.h"
#include "base/gpu/driver.h"
#include "base/gpu/scopes.h"
#include "base/status.h"

namespace rccl::gpu {

// What a block needs of its device.
struct Home {
  Driver& driver;
  Context context;
  int ordinal;
  Stream stream;
  std::shared_ptr<const Device> keep_alive;

  SetupScope Enter() const { return {driver, context}; }

  absl::Status Zero(const Memory& memory) const {
    RETURN_IF_ERROR(driver.Fill(memory.data(), 0, memory.size_bytes(), stream));
    return driver.Synchronize(stream);
  }
};

// kHost: makes a block of host memory visible to kernels.
MemoryOr Pin(const Home& home, std::unique_ptr<Memory> host);

MemoryOr AllocateVirtual(const Home& home, size_t size_bytes, Coherence coherence);
// Maps the pieces side by side.
MemoryOr ImportVirtual(const Home& home, std::span<const MemoryHandle> pieces);

// kIpc or kPrivate.
MemoryOr AllocatePlain(const Home& home, size_t size_bytes, MemoryKind kind);
MemoryOr ImportIpc(const Home& home, const MemoryHandle& handle);

// The application's memory.
absl::StatusOr<std::unique_ptr<Loan>> LendAllocations(const Home& home,
                                                      std::span<const std::byte> range);
// The handle of a whole plain allocation of the application's, whose AllocationId is `id`.
absl::StatusOr<MemoryHandle> ExportLentPlain(const Home& home, const Allocation& allocation,
                                             uint64_t id);
MemoryOr BorrowPlain(const Home& home, const MemoryHandle& handle);

// The accessors of a block that the host cannot address.
class DeviceMemory : public Memory {
 public:
  std::byte* host_data() const final { return nullptr; }
  size_t size_bytes() const final { return size_bytes_; }
  MemoryKind kind() const final { return kind_; }

 protected:
  DeviceMemory(size_t size_bytes, MemoryKind kind) : size_bytes_(size_bytes), kind_(kind) {}

 private:
  const size_t size_bytes_;
  const MemoryKind kind_;
};

}  // namespace rccl::gpu
