#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/gpu/gpu_memory.h"
#include "base/status.h"

namespace rccl::gpu {
namespace {

// Reserved addresses, and the physical memory that is mapped there for the home device alone: each
// importer maps it for itself.
class VirtualMemory final : public DeviceMemory {
 public:
  // An own block has a coherence; an imported one has handles.
  static MemoryOr Make(const Home& home, size_t size_bytes, std::optional<Coherence> own,
                       std::span<const MemoryHandle> handles) {
    std::unique_ptr<VirtualMemory> memory(new VirtualMemory(home, size_bytes, own));
    RETURN_IF_ERROR(memory->Populate(handles));
    return memory;
  }

  ~VirtualMemory() override {
    Release();
    const SetupScope scope = home_.Enter();
    if (address_ != nullptr) home_.driver.FreeAddresses(address_, size_bytes()).IgnoreError();
  }

  std::byte* data() const override { return static_cast<std::byte*>(address_); }

  absl::StatusOr<MemoryHandle> Export() const override {
    if (!own_ || pieces_.empty()) return NotExportable();
    const SetupScope scope = home_.Enter();
    RETURN_IF_ERROR(scope.status());
    ASSIGN_OR_RETURN(UniqueFd fd, home_.driver.ExportPhysical(pieces_.front().physical));
    return MemoryHandle{{.size_bytes = size_bytes(), .kind = kind()}, std::move(fd)};
  }

  bool releasable() const override { return true; }

  // Undoes as much of Populate as was done.
  void Release() override {
    const SetupScope scope = home_.Enter();
    for (const Piece& piece : std::exchange(pieces_, {})) {
      if (piece.mapped_at != nullptr) {
        home_.driver.Unmap(piece.mapped_at, piece.size_bytes).IgnoreError();
      }
      home_.driver.ReleasePhysical(piece.physical).IgnoreError();
    }
  }

  absl::Status Restore(const MemoryHandle* handle) override {
    RETURN_IF_ERROR(CheckRestore(*this, own_.has_value(), pieces_.empty(), handle));
    const SetupScope scope = home_.Enter();
    RETURN_IF_ERROR(scope.status());
    absl::Status status = Populate({handle, handle == nullptr ? size_t{0} : size_t{1}});
    if (!status.ok()) Release();
    return status;
  }

 private:
  struct Piece {
    Physical physical;
    size_t size_bytes;
    void* mapped_at = nullptr;
  };

  VirtualMemory(Home home, size_t size_bytes, std::optional<Coherence> own)
      : DeviceMemory(size_bytes, MemoryKind::kVirtual), home_(std::move(home)), own_(own) {}

  absl::Status Populate(std::span<const MemoryHandle> handles) {
    Driver& driver = home_.driver;
    if (own_) {
      ASSIGN_OR_RETURN(Physical physical,
                       driver.CreatePhysical(home_.ordinal, size_bytes(), *own_));
      pieces_.push_back({physical, size_bytes()});
    }
    for (const MemoryHandle& handle : handles) {
      if (!handle.fd.valid()) return absl::InvalidArgumentError("the handle has no descriptor");
      ASSIGN_OR_RETURN(Physical physical, driver.ImportPhysical(handle.fd.get()));
      pieces_.push_back({physical, handle.description.size_bytes});
    }
    if (address_ == nullptr) {
      ASSIGN_OR_RETURN(address_, driver.ReserveAddresses(size_bytes()));
    }
    std::byte* next = data();
    for (Piece& piece : pieces_) {
      RETURN_IF_ERROR(driver.Map(next, piece.size_bytes, piece.physical));
      piece.mapped_at = next;
      RETURN_IF_ERROR(driver.AllowAccess(next, piece.size_bytes, home_.ordinal));
      next += piece.size_bytes;
    }
    return own_ ? home_.Zero(*this) : absl::OkStatus();
  }

  const Home home_;
  const std::optional<Coherence> own_;
  void* address_ = nullptr;
  std::vector<Piece> pieces_;  // Empty while released.
};

}  // namespace

MemoryOr AllocateVirtual(const Home& home, size_t size_bytes, Coherence coherence) {
  ASSIGN_OR_RETURN(const size_t granularity, home.driver.Granularity(home.ordinal));
  ASSIGN_OR_RETURN(size_bytes, BlockBytes(size_bytes, granularity));
  return VirtualMemory::Make(home, size_bytes, coherence, {});
}

MemoryOr ImportVirtual(const Home& home, std::span<const MemoryHandle> pieces) {
  ASSIGN_OR_RETURN(const size_t granularity, home.driver.Granularity(home.ordinal));
  size_t size_bytes = 0;
  for (const MemoryHandle& piece : pieces) {
    RETURN_IF_ERROR(CheckBlockBytes(piece.description.size_bytes, granularity));
    size_bytes += piece.description.size_bytes;
    RETURN_IF_ERROR(CheckBlockBytes(size_bytes, granularity));
  }
  return VirtualMemory::Make(home, size_bytes, std::nullopt, pieces);
}

}  // namespace rccl::gpu
