#include "collectives/windows/registry.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/polling.h"
#include "base/status.h"
#include "collectives/windows/guard.h"
#include "memmgr/user_memory.h"

namespace rccl {
namespace {

constexpr absl::Duration kPatience = absl::Milliseconds(100);

uintptr_t StartOf(std::span<const std::byte> range) {
  return reinterpret_cast<uintptr_t>(range.data());
}

}  // namespace

bool Registration::Serves(std::span<const std::byte> part) const {
  const uintptr_t offset = StartOf(part) - StartOf(buffer_);
  return offset <= buffer_.size() && part.size() <= buffer_.size() - offset && shared_ && !ended_ &&
         loan_->Current(part);
}

uintptr_t Registry::NewHandle() {
  static constinit std::atomic<uintptr_t> last = 0;
  return ++last;
}

void Registry::Attach(std::function<Work()> work) {
  const absl::MutexLock lock(&work_mutex_);
  work_ = std::move(work);
}

void Registry::Detach() {
  Attach(nullptr);
  lending_->Detach();
}

std::shared_ptr<const Registration> Registry::Add(uintptr_t handle,
                                                  std::span<const std::byte> buffer, bool lend) {
  const auto registration = std::make_shared<Registration>(buffer);
  {
    const absl::MutexLock lock(&mutex_);
    by_handle_[handle] = registration;
  }
  registration->settled_ = !sharing_ || !lend;
  if (registration->settled_) return registration;
  lending_->worker().Dispose(
      [weak = weak_from_this(), registration] {
        const std::shared_ptr<Registry> self = weak.lock();
        if (self == nullptr) return;
        if (absl::Status status = self->Share(registration); !status.ok()) {
          self->OnShared(registration, std::move(status));
        }
      },
      absl::ZeroDuration());
  return registration;
}

absl::Status Registry::Share(const std::shared_ptr<Registration>& registration) {
  if (free_slots_.empty() && slot_count_ == kMaxSharedRegistrations) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "a communicator shares at most ", kMaxSharedRegistrations, " registrations at a time"));
  }
  const auto on_free = [weak = weak_from_this(), doomed = std::weak_ptr(registration)] {
    const std::shared_ptr<Registry> self = weak.lock();
    const std::shared_ptr<Registration> still = doomed.lock();
    if (self != nullptr && still != nullptr) self->End(still, {});
  };
  Device& device = ledger_->device();
  ASSIGN_OR_RETURN(registration->loan_, LendUserMemory(device, registration->buffer_, on_free));
  if (device.backend() != Backend::kCpu && guards_.data() == nullptr) {
    ASSIGN_OR_RETURN(guards_, ledger_->Allocate((Guard::kEndedCount + 1) * sizeof(uint64_t),
                                                MemoryKind::kHost, Lifetime::kPersistent));
    guard_table_.store(reinterpret_cast<uint64_t*>(guards_.data()), std::memory_order_release);
  }
  if (free_slots_.empty()) free_slots_.push_back(slot_count_++);
  registration->guard_ = Guard::Of(++serial_, free_slots_.back());
  free_slots_.pop_back();
  lending_->Lend(
      registration->guard_, *registration->loan_,
      [weak = weak_from_this(), registration](absl::StatusOr<Lending::Addresses> addresses) {
        if (const auto self = weak.lock()) self->OnShared(registration, std::move(addresses));
      });
  return absl::OkStatus();
}

void Registry::OnShared(const std::shared_ptr<Registration>& registration,
                        absl::StatusOr<Lending::Addresses> addresses) {
  const std::span<const std::byte> buffer = registration->buffer_;
  if (addresses.ok()) {
    registration->addresses_ = *std::move(addresses);
    registration->shared_ = true;
    const absl::MutexLock lock(&mutex_);
    if (!registration->ended_) {
      by_address_.emplace(StartOf(buffer), registration);
      longest_ = std::max(longest_, buffer.size());
      any_.store(true, std::memory_order_release);
    }
  } else {
    if (registration->guard_ != 0) free_slots_.push_back(Guard::Slot(registration->guard_));
    Log(LogLevel::kInfo,
        absl::StrCat("a registered buffer of ", buffer.size(),
                     " bytes will be staged: ", addresses.status().message()),
        Subsystem::kReg);
  }
  registration->settled_ = true;
}

bool Registry::Remove(uintptr_t handle, Blocks blocks) {
  std::shared_ptr<Registration> registration;
  {
    const absl::MutexLock lock(&mutex_);
    auto node = by_handle_.extract(handle);
    if (node.empty()) return false;
    registration = std::move(node.mapped());
  }
  End(registration, std::move(blocks));
  return true;
}

void Registry::End(const std::shared_ptr<Registration>& registration, Blocks blocks) {
  bool first = false;
  {
    const absl::MutexLock lock(&mutex_);
    first = !registration->ended_.exchange(true);
    if (first && registration->shared_ && guard_table() != nullptr) {
      auto* const table = reinterpret_cast<uint64_t*>(guards_.host_data());
      std::atomic_ref(table[Guard::Slot(registration->guard_)]).store(registration->guard_);
      std::atomic_ref(table[Guard::kEndedCount]).store(++ended_count_);
    }
    auto [entry, last] = by_address_.equal_range(StartOf(registration->buffer_));
    while (entry != last && entry->second != registration) ++entry;
    if (entry != last) by_address_.erase(entry);
    if (by_address_.empty()) longest_ = 0;
    any_.store(!by_address_.empty(), std::memory_order_release);
  }
  if (blocks.empty() && (!first || (registration->settled_ && !registration->shared_))) return;
  const Flag done = std::make_shared<std::atomic<bool>>();
  lending_->worker().DisposeWhen(
      [weak = weak_from_this(), registration, blocks = std::move(blocks), done]() mutable {
        const std::shared_ptr<Registry> self = weak.lock();
        return self == nullptr || self->Retire(*registration, blocks, done);
      });
  AwaitBriefly(done);
}

bool Registry::Retire(Registration& registration, Blocks& blocks, const Flag& done) {
  Work work = Work::kFailed;
  {
    const absl::MutexLock lock(&work_mutex_);
    if (work_) work = work_();
  }
  // After a failure a neighbour may still be in a call that this rank has given up.
  if (work == Work::kFailed) {
    std::ranges::move(blocks, std::back_inserter(kept_));
    return *done = true;
  }
  if (work == Work::kRunning || !registration.settled_) return false;
  for (std::shared_ptr<const Block>& block : blocks) lending_->LetGo(std::move(block));
  if (!registration.shared_.exchange(false)) return *done = true;
  free_slots_.push_back(Guard::Slot(registration.guard_));
  lending_->Recall(registration.guard_, [done](const auto& /*answers*/) { *done = true; });
  return true;
}

void Registry::AwaitBriefly(const std::shared_ptr<const Registration>& registration) {
  AwaitBriefly(std::shared_ptr<const std::atomic<bool>>(registration, &registration->settled_));
}

// Frameworks register and deregister thousands of buffers in a row, so only one waits in vain.
void Registry::AwaitBriefly(std::shared_ptr<const std::atomic<bool>> flag) {
  {
    const absl::MutexLock lock(&mutex_);
    if (overdue_ != nullptr && !*overdue_) return;
  }
  if (PollUntil([&] { return flag->load(); }, kPatience)) return;
  const absl::MutexLock lock(&mutex_);
  overdue_ = std::move(flag);
}

std::shared_ptr<const Registration> Registry::Find(std::span<const std::byte> part) const {
  const absl::ReaderMutexLock lock(&mutex_);
  for (auto entry = by_address_.upper_bound(StartOf(part)); entry != by_address_.begin();) {
    const auto& [start, registration] = *--entry;
    if (StartOf(part) - start >= longest_) break;
    if (registration->Serves(part)) return registration;
  }
  return nullptr;
}

}  // namespace rccl
