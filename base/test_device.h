// What tests derive from to change how a device gives out memory.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/cpu_device.h"
#include "base/device_checks.h"

namespace rccl {

// Behaves as the CPU's.
class TestDevice : public Device {
 public:
  Backend backend() const override { return real_->backend(); }
  int ordinal() const override { return real_->ordinal(); }
  const DeviceIdentity& identity() const override { return real_->identity(); }

  MemoryOr Allocate(size_t size_bytes, MemoryKind kind) override {
    return real_->Allocate(size_bytes, kind);
  }
  MemoryOr Import(const MemoryHandle& handle) override { return real_->Import(handle); }
  absl::StatusOr<std::unique_ptr<Loan>> Lend(std::span<const std::byte> range) override {
    return real_->Lend(range);
  }
  MemoryOr Borrow(std::span<const MemoryHandle> pieces) override { return real_->Borrow(pieces); }
  absl::Status Write(std::byte* to, std::span<const std::byte> from) override {
    return real_->Write(to, from);
  }
  absl::Status Read(std::span<std::byte> to, const std::byte* from) override {
    return real_->Read(to, from);
  }

 private:
  const std::unique_ptr<Device> real_ = MakeCpuDevice();
};

}  // namespace rccl
