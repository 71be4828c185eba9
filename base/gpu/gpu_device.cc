#include "base/gpu/gpu_device.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "base/cpu_device.h"
#include "base/device_checks.h"
#include "base/gpu/gpu_memory.h"
#include "base/gpu/scopes.h"
#include "base/status.h"

namespace rccl::gpu {
namespace {

absl::Status CheckKind(const DeviceProperties& properties, MemoryKind kind) {
  RETURN_IF_ERROR(CheckKindExists(kind));
  if ((kind == MemoryKind::kVirtual || kind == MemoryKind::kOrdinaryVirtual) &&
      !properties.virtual_memory) {
    return absl::UnimplementedError("this GPU has no shareable virtual memory");
  }
  return absl::OkStatus();
}

// Device memory of any kind. `map_plain` is for kIpc.
MemoryOr MapKind(const Home& home, const DeviceProperties& properties,
                 std::span<const MemoryHandle> pieces,
                 MemoryOr (*map_plain)(const Home&, const MemoryHandle&)) {
  const MemoryKind kind = pieces.front().description.kind;
  RETURN_IF_ERROR(CheckKind(properties, kind));
  if (kind == MemoryKind::kVirtual) return ImportVirtual(home, pieces);
  if (kind == MemoryKind::kIpc) return map_plain(home, pieces.front());
  return absl::InvalidArgumentError("that kind is never shared");
}

}  // namespace

absl::StatusOr<std::shared_ptr<GpuDevice>> GpuDevice::Open(Driver& driver, int ordinal) {
  ASSIGN_OR_RETURN(const int count, driver.DeviceCount());
  if (ordinal < 0 || ordinal >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("there is no GPU ", ordinal, ": this process sees ", count));
  }
  const RelaxedCaptureScope relaxed(driver);
  ASSIGN_OR_RETURN(DeviceProperties properties, driver.Properties(ordinal));
  ASSIGN_OR_RETURN(Context context, driver.RetainContext(ordinal));
  std::shared_ptr<GpuDevice> device(new GpuDevice(driver, ordinal, context, std::move(properties)));
  ASSIGN_OR_RETURN(device->stream_, OwnedStream::Create(driver, context));
  return device;
}

GpuDevice::GpuDevice(Driver& driver, int ordinal, Context context, DeviceProperties properties)
    : driver_(driver),
      ordinal_(ordinal),
      context_(context),
      properties_(std::move(properties)),
      identity_{properties_.uuid, properties_.pci_bus_id},
      host_(MakeCpuDevice()) {}

GpuDevice::~GpuDevice() {
  stream_ = OwnedStream();
  const RelaxedCaptureScope relaxed(driver_);
  driver_.ReleaseContext(ordinal_).IgnoreError();
}

Home GpuDevice::home() const {
  return {driver_, context_, ordinal_, stream_.get(), shared_from_this()};
}

MemoryOr GpuDevice::Allocate(size_t size_bytes, MemoryKind kind) {
  const SetupScope scope(driver_, context_);
  RETURN_IF_ERROR(scope.status());
  if (kind != MemoryKind::kHost) {
    return Described(AllocateZeroed(size_bytes, kind), "allocating", size_bytes, kind);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> host, host_->Allocate(size_bytes, kind));
  return Described(Pin(home(), std::move(host)), "pinning", size_bytes, kind);
}

MemoryOr GpuDevice::AllocateZeroed(size_t size_bytes, MemoryKind kind) {
  RETURN_IF_ERROR(CheckKind(properties_, kind));
  if (kind == MemoryKind::kVirtual) {
    return AllocateVirtual(home(), size_bytes, Coherence::kPeerWritten);
  }
  if (kind == MemoryKind::kOrdinaryVirtual) {
    return AllocateVirtual(home(), size_bytes, Coherence::kPrivate);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, AllocatePlain(home(), size_bytes, kind));
  RETURN_IF_ERROR(home().Zero(*memory));
  return memory;
}

MemoryOr GpuDevice::Import(const MemoryHandle& handle) {
  const SetupScope scope(driver_, context_);
  RETURN_IF_ERROR(scope.status());
  const size_t size_bytes = handle.description.size_bytes;
  const MemoryKind kind = handle.description.kind;
  if (kind != MemoryKind::kHost) {
    return Described(MapKind(home(), properties_, {&handle, 1}, ImportIpc), "importing", size_bytes,
                     kind);
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> host, host_->Import(handle));
  return Described(Pin(home(), std::move(host)), "pinning", size_bytes, kind);
}

absl::StatusOr<std::unique_ptr<Loan>> GpuDevice::Lend(std::span<const std::byte> range) {
  const SetupScope scope(driver_, context_);
  RETURN_IF_ERROR(scope.status());
  return LendAllocations(home(), range);
}

MemoryOr GpuDevice::Borrow(std::span<const MemoryHandle> pieces) {
  RETURN_IF_ERROR(CheckPieces(pieces));
  const MemoryKind kind = pieces.front().description.kind;
  if (kind == MemoryKind::kHost) return Import(pieces.front());
  const SetupScope scope(driver_, context_);
  RETURN_IF_ERROR(scope.status());
  uint64_t size_bytes = 0;
  for (const MemoryHandle& piece : pieces) size_bytes += piece.description.size_bytes;
  return Described(MapKind(home(), properties_, pieces, BorrowPlain), "borrowing", size_bytes,
                   kind);
}

absl::Status GpuDevice::Write(std::byte* to, std::span<const std::byte> from) {
  return Copy(to, from.data(), from.size());
}

absl::Status GpuDevice::Read(std::span<std::byte> to, const std::byte* from) {
  return Copy(to.data(), from, to.size());
}

absl::Status GpuDevice::Copy(void* to, const void* from, size_t size_bytes) {
  if (size_bytes == 0) return absl::OkStatus();
  const SetupScope scope(driver_, context_);
  RETURN_IF_ERROR(scope.status());
  RETURN_IF_ERROR(driver_.Copy(to, from, size_bytes, stream_.get()));
  return driver_.Synchronize(stream_.get());
}

}  // namespace rccl::gpu
