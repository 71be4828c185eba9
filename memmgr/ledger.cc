#include "memmgr/ledger.h"

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

size_t Totals::* AccountOf(MemoryKind kind, Lifetime lifetime) {
  if (kind == MemoryKind::kHost) return &Totals::host_bytes;
  if (lifetime == Lifetime::kScratch) return &Totals::scratch_bytes;
  if (lifetime == Lifetime::kOffload) return &Totals::offload_bytes;
  return &Totals::persistent_bytes;
}

}  // namespace

Block::~Block() {
  if (memory_ == nullptr) return;
  if (!Retire()) {
    Reaper reaper = ledger_->reaper_;
    reaper.FreeWhen([block = std::move(*this)] { return block.Retire(); }, absl::ZeroDuration());
    return;
  }
  // The bytes count until they are really given back.
  const size_t size_bytes = memory_->size_bytes();
  memory_.reset();
  ledger_->Leave(size_bytes, account_);
}

absl::StatusOr<MemoryHandle> Block::Export() const {
  if (memory_ == nullptr) return absl::FailedPreconditionError("an empty block cannot be exported");
  return memory_->Export();
}

void Block::Swap(Block& other) {
  std::swap(ledger_, other.ledger_);
  std::swap(memory_, other.memory_);
  std::swap(account_, other.account_);
  std::swap(owner_rank_, other.owner_rank_);
}

std::shared_ptr<Ledger> Ledger::Create(std::shared_ptr<Device> device, Reaper reaper) {
  return std::shared_ptr<Ledger>(new Ledger(std::move(device), std::move(reaper)));
}

absl::StatusOr<Block> Ledger::Allocate(size_t size_bytes, MemoryKind kind, Lifetime lifetime) {
  ASSIGN_OR_RETURN(std::unique_ptr<Memory> memory, device_->Allocate(size_bytes, kind));
  return Enter(std::move(memory), AccountOf(kind, lifetime));
}

absl::StatusOr<Block> Ledger::Import(const MemoryHandle& handle, int owner_rank) {
  absl::StatusOr<std::unique_ptr<Memory>> memory = device_->Import(handle);
  if (!memory.ok()) {
    return WithContext(memory.status(), absl::StrCat("mapping a block of rank ", owner_rank));
  }
  Block block = Enter(*std::move(memory), &Totals::imported_bytes);
  block.owner_rank_ = owner_rank;
  return block;
}

Totals Ledger::totals() const {
  const absl::MutexLock lock(&mutex_);
  return totals_;
}

Block Ledger::Enter(std::unique_ptr<Memory> memory, size_t Totals::* account) {
  Block block;
  block.ledger_ = shared_from_this();
  block.memory_ = std::move(memory);
  block.account_ = account;
  const absl::MutexLock lock(&mutex_);
  totals_.*account += block.size_bytes();
  return block;
}

void Ledger::Leave(size_t size_bytes, size_t Totals::* account) {
  const absl::MutexLock lock(&mutex_);
  totals_.*account -= size_bytes;
}

}  // namespace rccl
