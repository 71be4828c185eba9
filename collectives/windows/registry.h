// The buffers that a rank has registered, and where its neighbours have them.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "memmgr/ledger.h"
#include "transport/peer/lending.h"

namespace rccl {

// One buffer. Thread-safe.
class Registration {
 public:
  explicit Registration(std::span<const std::byte> buffer) : buffer_(buffer) {}

  // Whether it is known by now if neighbours can use it.
  bool settled() const { return settled_; }
  // The rest is for one that they can.
  bool shared() const { return shared_; }
  uint64_t guard() const { return guard_; }
  // Whether `part` lies in it, and is still the memory that they have.
  bool Serves(std::span<const std::byte> part) const;
  std::byte* AddressIn(int neighbour, const std::byte* own) const {
    return addresses_[neighbour] + OffsetInLoan(own);
  }
  size_t OffsetInLoan(const std::byte* own) const { return own - loan_->range().data(); }

 private:
  friend class Registry;

  const std::span<const std::byte> buffer_;
  std::atomic<bool> settled_ = false;
  std::atomic<bool> shared_ = false;  // Publishes the next three.
  uint64_t guard_ = 0;
  std::unique_ptr<Loan> loan_;
  Lending::Addresses addresses_;
  std::atomic<bool> ended_ = false;
};

// A communicator's. Thread-safe. Nothing here waits long for a peer or a kernel, and nothing needs
// the peers' applications.
class Registry : public std::enable_shared_from_this<Registry> {
 public:
  // The state of all that the rank has issued so far.
  enum class Work : uint8_t { kRunning, kDone, kFailed };

  // Without `sharing`, all registered buffers are staged.
  Registry(std::shared_ptr<Lending> lending, std::shared_ptr<Ledger> ledger, bool sharing)
      : lending_(std::move(lending)), ledger_(std::move(ledger)), sharing_(sharing) {}

  // Never 0, and never given twice in a process.
  static uintptr_t NewHandle();

  // `work` is asked, on another thread, until Detach. So is the lending's team.
  void Attach(std::function<Work()> work);
  void Detach();

  // With `lend`, neighbours map it in the background.
  std::shared_ptr<const Registration> Add(uintptr_t handle, std::span<const std::byte> buffer,
                                          bool lend);
  // Returns false for an unknown handle. Neighbours let go, and `blocks` of theirs are let go of,
  // once the work issued so far is done; after a failure, with the communicator.
  bool Remove(uintptr_t handle, std::vector<std::shared_ptr<const Block>> blocks = {});
  // So that calls which follow an Add usually find it shared.
  void AwaitBriefly(const std::shared_ptr<const Registration>& registration);

  // Whether Find may find anything. Very cheap.
  bool any() const { return any_.load(std::memory_order_acquire); }
  // A shared registration that serves `part`, or null. Allocates nothing.
  std::shared_ptr<const Registration> Find(std::span<const std::byte> part) const;
  // For guard.h, in the device's addresses. It is host memory, so that ending a registration needs
  // no call of the driver. Null on the CPU, and until something was shared.
  uint64_t* guard_table() const { return guard_table_.load(std::memory_order_acquire); }
  // As the table has it. What Find gives after this was read has not ended within the count.
  uint64_t ended_count() const { return ended_count_; }
  const Lending& lending() const { return *lending_; }

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;
  using Blocks = std::vector<std::shared_ptr<const Block>>;

  void AwaitBriefly(std::shared_ptr<const std::atomic<bool>> flag);
  void End(const std::shared_ptr<Registration>& registration, Blocks blocks);
  // These run on the lending's worker.
  absl::Status Share(const std::shared_ptr<Registration>& registration);
  void OnShared(const std::shared_ptr<Registration>& registration,
                absl::StatusOr<Lending::Addresses> addresses);
  bool Retire(Registration& registration, Blocks& blocks, const Flag& done);

  const std::shared_ptr<Lending> lending_;
  const std::shared_ptr<Ledger> ledger_;
  const bool sharing_;
  std::atomic<bool> any_ = false;
  std::atomic<uint64_t*> guard_table_ = nullptr;
  std::atomic<uint64_t> ended_count_ = 0;

  mutable absl::Mutex mutex_;
  std::map<uintptr_t, std::shared_ptr<Registration>> by_handle_ ABSL_GUARDED_BY(mutex_);
  // The shared ones, by their first byte.
  std::multimap<uintptr_t, std::shared_ptr<const Registration>> by_address_ ABSL_GUARDED_BY(mutex_);
  size_t longest_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<const std::atomic<bool>> overdue_ ABSL_GUARDED_BY(mutex_);

  absl::Mutex work_mutex_;
  std::function<Work()> work_ ABSL_GUARDED_BY(work_mutex_);

  // The worker's.
  Block guards_;  // Published by `guard_table_`.
  uint64_t serial_ = 0;
  uint32_t slot_count_ = 0;
  std::vector<uint32_t> free_slots_;
  Blocks kept_;
};

}  // namespace rccl
