// The account of one rank's memory. Every allocation and import of the library goes through it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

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

// What was really taken, rounding included. A released block still counts.
struct Totals {
  struct ByLifetime {
    size_t persistent_bytes = 0;
    size_t scratch_bytes = 0;
    size_t offload_bytes = 0;

    size_t releasable_bytes() const { return scratch_bytes + offload_bytes; }
    size_t all_bytes() const { return persistent_bytes + releasable_bytes(); }
    bool operator==(const ByLifetime&) const = default;
  };

  // Each block counts in exactly one of these three.
  ByLifetime own;         // Memory of the device, which for a CPU rank is host memory.
  ByLifetime imported;    // Peers' blocks of any kind.
  size_t host_bytes = 0;  // A GPU rank's own MemoryKind::kHost blocks.

  size_t backup_bytes = 0;  // The saved contents of released blocks.
  size_t block_count = 0;

  bool operator==(const Totals&) const = default;
};

// Whose block an imported one is.
struct Owner {
  int rank = 0;
  int device = 0;        // In the owner's numbering: only for people to read.
  uint64_t address = 0;  // Likewise.

  bool operator==(const Owner&) const = default;
};

// A part of a block.
struct Extent {
  size_t offset = 0;
  size_t size_bytes = 0;
};

class Ledger;

// Memory that is in a ledger, which it keeps alive. See Memory for the accessors, and for what
// destroying it may wait for. An empty block has null addresses and no size.
class Block {
 public:
  Block();
  Block(Block&& other) noexcept;
  Block& operator=(Block&& other) noexcept;
  ~Block();

  std::byte* data() const;
  std::byte* host_data() const;
  size_t size_bytes() const;
  MemoryKind kind() const;
  // kPersistent, whatever was asked for, if the memory cannot be released.
  Lifetime lifetime() const;
  // Nothing unless the block is imported.
  std::optional<Owner> owner() const;

  // kFailedPrecondition for an empty, imported, private or released block.
  absl::StatusOr<MemoryHandle> Export() const;
  // Records that `rank` has this block and will need it again after a Restore. kInternal if that is
  // known already, or if the block is persistent or imported. These two are thread-safe.
  absl::Status NoteExport(int rank);
  std::vector<int> importers() const;  // In the order in which they were noted.

  // Gives the memory back but keeps its addresses. An own offload block first saves `kept` on the
  // host, or everything without that. Does nothing to a persistent or released block; nor does a
  // failure.
  absl::Status Release(std::optional<std::span<const Extent>> kept = std::nullopt);
  bool released() const;
  // As Memory::Restore, with what was saved. A failure leaves it released, and loses nothing. Does
  // nothing to a block that is not released.
  absl::Status Restore(const MemoryHandle* handle = nullptr);

 private:
  friend class Ledger;
  struct Entry;
  explicit Block(std::unique_ptr<Entry> entry);

  std::unique_ptr<Entry> entry_;
};

// Thread-safe. No lock is held while the device works, so a free that waits for a kernel delays
// nobody else.
class Ledger : public std::enable_shared_from_this<Ledger> {
 public:
  // A block that other processes still need when it is destroyed waits for them in `reaper`.
  static std::shared_ptr<Ledger> Create(std::shared_ptr<Device> device, Reaper reaper = {});

  Device& device() const { return *device_; }
  const Reaper& reaper() const { return reaper_; }

  // As Device's functions. A failure changes no total, and running out of memory also says what the
  // process holds (memmgr/holdings.h). A borrowed block is persistent.
  absl::StatusOr<Block> Allocate(size_t size_bytes, MemoryKind kind, Lifetime lifetime);
  absl::StatusOr<Block> Import(const MemoryHandle& handle, const Owner& owner, Lifetime lifetime);
  absl::StatusOr<Block> Borrow(std::span<const MemoryHandle> pieces, const Owner& owner);

  Totals totals() const;

 private:
  friend class Block;
  Ledger(std::shared_ptr<Device> device, Reaper reaper)
      : device_(std::move(device)), reaper_(std::move(reaper)) {}

  absl::StatusOr<Block> EnterPeers(absl::StatusOr<std::unique_ptr<Memory>> memory,
                                   const Owner& owner, Lifetime lifetime);

  const std::shared_ptr<Device> device_;
  Reaper reaper_;
  mutable absl::Mutex mutex_;
  Totals totals_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
