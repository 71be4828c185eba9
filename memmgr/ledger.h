// The account of one rank's memory. Every allocation and import of the library goes through it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/device.h"
#include "memmgr/reaper.h"

namespace rccl {

// What a block needs while its communicator is not in use.
enum class Lifetime : uint8_t {
  kPersistent,  // To stay in place.
  kScratch,     // Nothing: its contents do not matter between operations.
  kOffload,     // Its contents, though they may be kept elsewhere.
};

// What was really taken, rounding included. Each block counts in exactly one field.
struct Totals {
  // Own device memory. A CPU rank has none.
  size_t persistent_bytes = 0;
  size_t scratch_bytes = 0;
  size_t offload_bytes = 0;
  // Own MemoryKind::kHost blocks, whatever their lifetime.
  size_t host_bytes = 0;
  // Peers' blocks of any kind.
  size_t imported_bytes = 0;

  size_t device_bytes() const { return persistent_bytes + scratch_bytes + offload_bytes; }
  bool operator==(const Totals&) const = default;
};

class Ledger;

// Memory that is in a ledger, which it keeps alive. See Memory for the accessors, and for what
// destroying it may wait for. An empty block has null addresses and no size.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { Swap(other); }
  Block& operator=(Block&& other) noexcept {
    Block(std::move(other)).Swap(*this);
    return *this;
  }
  ~Block();

  std::byte* data() const { return memory_ ? memory_->data() : nullptr; }
  std::byte* host_data() const { return memory_ ? memory_->host_data() : nullptr; }
  size_t size_bytes() const { return memory_ ? memory_->size_bytes() : 0; }
  MemoryKind kind() const { return memory_ ? memory_->kind() : MemoryKind::kHost; }
  // Nothing unless the block is imported.
  std::optional<int> owner_rank() const { return owner_rank_; }

  // kFailedPrecondition for an empty, imported or private block.
  absl::StatusOr<MemoryHandle> Export() const;

 private:
  friend class Ledger;
  void Swap(Block& other);
  bool Retire() const { return memory_->Retire(); }

  std::shared_ptr<Ledger> ledger_;
  std::unique_ptr<Memory> memory_;
  size_t Totals::* account_ = nullptr;
  std::optional<int> owner_rank_;
};

// Thread-safe. No lock is held while the device works, so a free that waits for a kernel delays
// nobody else.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  // A block that other processes still need when it is destroyed waits for them in `reaper`.
  static std::shared_ptr<Ledger> Create(std::shared_ptr<Device> device, Reaper reaper = {});

  Device& device() const { return *device_; }
  const Reaper& reaper() const { return reaper_; }

  // As Device::Allocate and Device::Import. A failure changes no total.
  absl::StatusOr<Block> Allocate(size_t size_bytes, MemoryKind kind, Lifetime lifetime);
  absl::StatusOr<Block> Import(const MemoryHandle& handle, int owner_rank);

  Totals totals() const;

 private:
  friend class Block;
  Ledger(std::shared_ptr<Device> device, Reaper reaper)
      : device_(std::move(device)), reaper_(std::move(reaper)) {}

  Block Enter(std::unique_ptr<Memory> memory, size_t Totals::* account);
  void Leave(size_t size_bytes, size_t Totals::* account);

  const std::shared_ptr<Device> device_;
  Reaper reaper_;
  mutable absl::Mutex mutex_;
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
