#include "memmgr/holdings.h"

#include <atomic>
#include <type_traits>

#include "base/per_process.h"

namespace rccl {

// Relaxed throughout: they publish nothing.
struct Holding::Counters {
  std::atomic<size_t> block_count = 0;
  std::atomic<size_t> bytes = 0;
};

namespace {

constexpr int kMaxDevices = 256;

struct Table {
  Holding::Counters host;
  Holding::Counters hip[kMaxDevices];
  Holding::Counters cuda[kMaxDevices];
};
static_assert(std::is_trivially_destructible_v<Table>);

// A block that a child inherited keeps counting in the child's copy of the parent's table.
Holding::Counters* CountersOf(Backend backend, int ordinal) {
  if (ordinal < 0 || ordinal >= kMaxDevices) return nullptr;
  Table& table = PerProcess<Table>();
  if (backend == Backend::kCpu) return ordinal == 0 ? &table.host : nullptr;
  return backend == Backend::kHip ? &table.hip[ordinal] : &table.cuda[ordinal];
}

}  // namespace

Holdings HoldingsOn(Backend backend, int ordinal) {
  const Holding::Counters* counters = CountersOf(backend, ordinal);
  if (counters == nullptr) return {};
  return {counters->block_count.load(std::memory_order_relaxed),
          counters->bytes.load(std::memory_order_relaxed)};
}

Holding::Holding(Backend backend, int ordinal, size_t size_bytes)
    : counters_(CountersOf(backend, ordinal)), size_bytes_(size_bytes) {
  if (counters_ == nullptr) return;
  counters_->block_count.fetch_add(1, std::memory_order_relaxed);
  counters_->bytes.fetch_add(size_bytes_, std::memory_order_relaxed);
}

Holding::~Holding() {
  if (counters_ == nullptr) return;
  counters_->block_count.fetch_sub(1, std::memory_order_relaxed);
  counters_->bytes.fetch_sub(size_bytes_, std::memory_order_relaxed);
}

}  // namespace rccl
