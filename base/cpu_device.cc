#include "base/cpu_device.h"

#include <algorithm>
#include <utility>

#include "base/device_checks.h"
#include "base/mapping.h"
#include "base/status.h"

namespace rccl {
namespace {

constexpr char kFileName[] = "rccl";

class HostMemory final : public Memory {
 public:
  // An imported block keeps no descriptor: many ranks in one process would run out of them.
  HostMemory(Mapping mapping, UniqueFd fd)
      : mapping_(std::move(mapping)), fd_(std::move(fd)), own_(fd_.valid()) {}

  std::byte* data() const override { return mapping_.data(); }
  std::byte* host_data() const override { return mapping_.data(); }
  size_t size_bytes() const override { return mapping_.size_bytes(); }
  MemoryKind kind() const override { return MemoryKind::kHost; }

  absl::StatusOr<MemoryHandle> Export() const override {
    if (!fd_.valid()) return NotExportable();
    ASSIGN_OR_RETURN(UniqueFd fd, fd_.Duplicate());
    return MemoryHandle{{.size_bytes = size_bytes(), .kind = kind()}, std::move(fd)};
  }

  bool releasable() const override { return true; }

  void Release() override {
    mapping_.Vacate();
    fd_.Reset();
    released_ = true;
  }

  absl::Status Restore(const MemoryHandle* handle) override {
    RETURN_IF_ERROR(CheckRestore(*this, own_, released_, handle));
    UniqueFd fd;
    if (handle == nullptr) {
      ASSIGN_OR_RETURN(fd, CreateSealedMemfd(kFileName, size_bytes()));
    }
    RETURN_IF_ERROR(mapping_.Refill((handle == nullptr ? fd : handle->fd).get()));
    fd_ = std::move(fd);
    released_ = false;
    return absl::OkStatus();
  }

 private:
  Mapping mapping_;
  UniqueFd fd_;
  const bool own_;
  bool released_ = false;
};

absl::Status CheckKind(MemoryKind kind) {
  if (kind == MemoryKind::kHost) return absl::OkStatus();
  RETURN_IF_ERROR(CheckKindExists(kind));
  return absl::UnimplementedError("the CPU has only host memory");
}

MemoryOr AllocateHost(size_t size_bytes, MemoryKind kind) {
  RETURN_IF_ERROR(CheckKind(kind));
  ASSIGN_OR_RETURN(size_bytes, BlockBytes(size_bytes, PageBytes()));
  ASSIGN_OR_RETURN(UniqueFd fd, CreateSealedMemfd(kFileName, size_bytes));
  ASSIGN_OR_RETURN(Mapping mapping, Mapping::OfSealedMemfd(fd.get(), size_bytes));
  return std::make_unique<HostMemory>(std::move(mapping), std::move(fd));
}

MemoryOr ImportHost(const MemoryHandle& handle) {
  RETURN_IF_ERROR(CheckKind(handle.description.kind));
  RETURN_IF_ERROR(CheckBlockBytes(handle.description.size_bytes, PageBytes()));
  ASSIGN_OR_RETURN(Mapping mapping,
                   Mapping::OfSealedMemfd(handle.fd.get(), handle.description.size_bytes));
  return std::make_unique<HostMemory>(std::move(mapping), UniqueFd());
}

class CpuDevice final : public Device {
 public:
  Backend backend() const override { return Backend::kCpu; }
  int ordinal() const override { return 0; }
  const DeviceIdentity& identity() const override { return identity_; }

  MemoryOr Allocate(size_t size_bytes, MemoryKind kind) override {
    return Described(AllocateHost(size_bytes, kind), "allocating", size_bytes, kind);
  }
  MemoryOr Import(const MemoryHandle& handle) override {
    return Described(ImportHost(handle), "importing", handle.description.size_bytes,
                     handle.description.kind);
  }

  absl::StatusOr<std::unique_ptr<Loan>> Lend(std::span<const std::byte> /*range*/) override {
    return absl::UnimplementedError("host memory is shared only if the library allocated it");
  }
  MemoryOr Borrow(std::span<const MemoryHandle> pieces) override {
    RETURN_IF_ERROR(CheckPieces(pieces));
    return Import(pieces.front());
  }

  absl::Status Write(std::byte* to, std::span<const std::byte> from) override {
    std::copy(from.begin(), from.end(), to);
    return absl::OkStatus();
  }
  absl::Status Read(std::span<std::byte> to, const std::byte* from) override {
    std::copy_n(from, to.size(), to.begin());
    return absl::OkStatus();
  }

 private:
  const DeviceIdentity identity_;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice() { return std::make_unique<CpuDevice>(); }

}  // namespace rccl
