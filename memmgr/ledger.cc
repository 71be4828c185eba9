#include "memmgr/ledger.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/mapping.h"
#include "base/status.h"
#include "memmgr/holdings.h"

namespace rccl {
namespace {

// Where memory of this kind really is.
std::pair<Backend, int> PlaceOf(const Device& device, MemoryKind kind) {
  if (kind == MemoryKind::kHost) return {Backend::kCpu, 0};
  return {device.backend(), device.ordinal()};
}

absl::Status WithHoldings(const absl::Status& status, const Device& device, MemoryKind kind) {
  if (!absl::IsResourceExhausted(status)) return status;
  const auto [backend, ordinal] = PlaceOf(device, kind);
  const Holdings held = HoldingsOn(backend, ordinal);
  return absl::ResourceExhaustedError(
      absl::StrCat(status.message(), "; the library already holds ", held.bytes, " bytes in ",
                   held.block_count, held.block_count == 1 ? " block on " : " blocks on ",
                   backend == Backend::kCpu ? "the host" : absl::StrCat("GPU ", ordinal)));
}

// Parts of a block, copied to the host.
class Backup {
 public:
  static absl::StatusOr<Backup> Of(Device& device, const Memory& memory,
                                   std::span<const Extent> extents) {
    size_t size_bytes = 0;
    for (const Extent& extent : extents) {
      if (extent.offset > memory.size_bytes() ||
          extent.size_bytes > memory.size_bytes() - extent.offset) {
        return absl::InvalidArgumentError("a part to be kept lies outside its block");
      }
      size_bytes += extent.size_bytes;
    }
    Backup backup;
    if (size_bytes == 0) return backup;
    absl::StatusOr<Mapping> copy = Mapping::Private(size_bytes);
    if (!copy.ok()) {
      return absl::ResourceExhaustedError(
          absl::StrCat("allocating ", size_bytes,
                       " bytes of host memory for a backup: ", copy.status().message()));
    }
    backup.copy_ = *std::move(copy);
    backup.extents_.assign(extents.begin(), extents.end());
    std::byte* next = backup.copy_.data();
    for (const Extent& extent : extents) {
      RETURN_IF_ERROR(device.Read({next, extent.size_bytes}, memory.data() + extent.offset));
      next += extent.size_bytes;
    }
    return backup;
  }

  absl::Status CopyBack(Device& device, const Memory& memory) const {
    const std::byte* next = copy_.data();
    for (const Extent& extent : extents_) {
      RETURN_IF_ERROR(device.Write(memory.data() + extent.offset, {next, extent.size_bytes}));
      next += extent.size_bytes;
    }
    return absl::OkStatus();
  }

  size_t size_bytes() const { return copy_.size_bytes(); }

 private:
  std::vector<Extent> extents_;
  Mapping copy_;
};

}  // namespace

// In the totals for as long as it lives.
struct Block::Entry {
  Entry(std::shared_ptr<Ledger> home, std::unique_ptr<Memory> taken, Lifetime wanted,
        std::optional<Owner> whose)
      : ledger(std::move(home)),
        memory(std::move(taken)),
        size_bytes(memory->size_bytes()),
        kind(memory->kind()),
        lifetime(memory->releasable() ? wanted : Lifetime::kPersistent),
        owner(whose) {
    Hold();
    const absl::MutexLock lock(&ledger->mutex_);
    Account(ledger->totals_) += size_bytes;
    ++ledger->totals_.block_count;
  }

  // The bytes count until they are really given back.
  ~Entry() {
    memory.reset();
    holding.reset();
    Keep({});
    const absl::MutexLock lock(&ledger->mutex_);
    Account(ledger->totals_) -= size_bytes;
    --ledger->totals_.block_count;
  }

  size_t& Account(Totals& totals) const {
    if (!owner && kind == MemoryKind::kHost && ledger->device().backend() != Backend::kCpu) {
      return totals.host_bytes;
    }
    Totals::ByLifetime& side = owner ? totals.imported : totals.own;
    if (lifetime == Lifetime::kScratch) return side.scratch_bytes;
    if (lifetime == Lifetime::kOffload) return side.offload_bytes;
    return side.persistent_bytes;
  }

  void Hold() {
    if (owner) return;
    const auto [backend, ordinal] = PlaceOf(ledger->device(), kind);
    holding.emplace(backend, ordinal, size_bytes);
  }

  // Replaces the backup.
  void Keep(Backup next) {
    const size_t freed_bytes = backup.size_bytes();
    backup = std::move(next);
    const absl::MutexLock lock(&ledger->mutex_);
    ledger->totals_.backup_bytes += backup.size_bytes();
    ledger->totals_.backup_bytes -= freed_bytes;
  }

  const std::shared_ptr<Ledger> ledger;
  std::unique_ptr<Memory> memory;
  const size_t size_bytes;
  const MemoryKind kind;
  const Lifetime lifetime;
  const std::optional<Owner> owner;
  std::optional<Holding> holding;
  bool released = false;
  Backup backup;
  absl::Mutex mutex;
  std::vector<int> importers ABSL_GUARDED_BY(mutex);
};

Block::Block() = default;
Block::Block(std::unique_ptr<Entry> entry) : entry_(std::move(entry)) {}
Block::Block(Block&& other) noexcept = default;

Block& Block::operator=(Block&& other) noexcept {
  Block taken(std::move(other));
  std::swap(entry_, taken.entry_);
  return *this;
}

Block::~Block() {
  if (entry_ == nullptr || entry_->memory->Retire()) return;
  Reaper reaper = entry_->ledger->reaper_;
  reaper.FreeWhen([entry = std::move(entry_)] { return entry->memory->Retire(); },
                  absl::ZeroDuration());
}

std::byte* Block::data() const { return entry_ ? entry_->memory->data() : nullptr; }
std::byte* Block::host_data() const { return entry_ ? entry_->memory->host_data() : nullptr; }
size_t Block::size_bytes() const { return entry_ ? entry_->size_bytes : 0; }
MemoryKind Block::kind() const { return entry_ ? entry_->kind : MemoryKind::kHost; }
Lifetime Block::lifetime() const { return entry_ ? entry_->lifetime : Lifetime::kPersistent; }
std::optional<Owner> Block::owner() const { return entry_ ? entry_->owner : std::nullopt; }
bool Block::released() const { return entry_ && entry_->released; }

absl::StatusOr<MemoryHandle> Block::Export() const {
  if (entry_ == nullptr) return absl::FailedPreconditionError("an empty block cannot be exported");
  return entry_->memory->Export();
}

absl::Status Block::NoteExport(int rank) {
  if (owner()) return absl::InternalError("an imported block has no importers of its own");
  if (lifetime() == Lifetime::kPersistent) {
    return absl::InternalError("a persistent block keeps no list of importers");
  }
  const absl::MutexLock lock(&entry_->mutex);
  if (std::ranges::count(entry_->importers, rank) != 0) {
    return absl::InternalError(absl::StrCat("the block was already exported to rank ", rank));
  }
  entry_->importers.push_back(rank);
  return absl::OkStatus();
}

std::vector<int> Block::importers() const {
  if (entry_ == nullptr) return {};
  const absl::MutexLock lock(&entry_->mutex);
  return entry_->importers;
}

absl::Status Block::Release(std::optional<std::span<const Extent>> kept) {
  if (lifetime() == Lifetime::kPersistent || released()) return absl::OkStatus();
  Entry& entry = *entry_;
  if (entry.lifetime == Lifetime::kOffload && !entry.owner) {
    const Extent all[] = {{0, entry.size_bytes}};
    ASSIGN_OR_RETURN(Backup backup,
                     Backup::Of(entry.ledger->device(), *entry.memory, kept.value_or(all)));
    entry.Keep(std::move(backup));
  }
  entry.memory->Release();
  entry.holding.reset();
  entry.released = true;
  return absl::OkStatus();
}

absl::Status Block::Restore(const MemoryHandle* handle) {
  if (!released()) return absl::OkStatus();
  Entry& entry = *entry_;
  Device& device = entry.ledger->device();
  absl::Status status = entry.memory->Restore(handle);
  if (status.ok()) {
    status = entry.backup.CopyBack(device, *entry.memory);
    if (!status.ok()) entry.memory->Release();
  }
  if (!status.ok()) {
    return WithContext(
        WithHoldings(status, device, entry.kind),
        absl::StrCat("restoring ", entry.size_bytes, " bytes of ", Name(entry.kind), " memory"));
  }
  entry.Hold();
  entry.Keep({});
  entry.released = false;
  return absl::OkStatus();
}

std::shared_ptr<Ledger> Ledger::Create(std::shared_ptr<Device> device, Reaper reaper) {
  return std::shared_ptr<Ledger>(new Ledger(std::move(device), std::move(reaper)));
}

absl::StatusOr<Block> Ledger::Allocate(size_t size_bytes, MemoryKind kind, Lifetime lifetime) {
  absl::StatusOr<std::unique_ptr<Memory>> memory = device_->Allocate(size_bytes, kind);
  if (!memory.ok()) return WithHoldings(memory.status(), *device_, kind);
  return Block(std::make_unique<Block::Entry>(shared_from_this(), *std::move(memory), lifetime,
                                              std::nullopt));
}

absl::StatusOr<Block> Ledger::Import(const MemoryHandle& handle, const Owner& owner,
                                     Lifetime lifetime) {
  return EnterPeers(device_->Import(handle), owner, lifetime);
}

absl::StatusOr<Block> Ledger::Borrow(std::span<const MemoryHandle> pieces, const Owner& owner) {
  return EnterPeers(device_->Borrow(pieces), owner, Lifetime::kPersistent);
}

Totals Ledger::totals() const {
  const absl::MutexLock lock(&mutex_);
  return totals_;
}

absl::StatusOr<Block> Ledger::EnterPeers(absl::StatusOr<std::unique_ptr<Memory>> memory,
                                         const Owner& owner, Lifetime lifetime) {
  if (!memory.ok()) {
    return WithContext(memory.status(), absl::StrCat("mapping a block of rank ", owner.rank));
  }
  return Block(
      std::make_unique<Block::Entry>(shared_from_this(), *std::move(memory), lifetime, owner));
}

}  // namespace rccl
