// The opaque pointers that applications hold.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/unique_fd.h"

namespace rccl {

// Thread-safe. A handle points into a table that is never freed and is reused as late as possible,
// so a stale or wild one is an error and not a crash. A call keeps its object alive while another
// thread drops the handle.
//
// Trivially destructible: a process that exits, a forked child above all, tears nothing down.
template <typename T, int kSize>
class HandleTable {
 public:
  // For messages.
  struct Words {
    const char* argument;
    const char* kind;
    const char* dropped;
  };

  absl::StatusOr<void*> Make(std::shared_ptr<T> object, const Words& words) {
    for (int tries = 0; tries < kSize; ++tries) {
      Entry& entry = entries_[next_++ % kSize];
      const std::lock_guard lock(entry);
      if (entry.object != nullptr) continue;
      entry.generation = ForkGeneration();
      entry.object = new std::shared_ptr(std::move(object));
      entry.address = entry.object->get();
      return &entry;
    }
    return absl::ResourceExhaustedError(
        absl::StrCat("a process may have at most ", kSize, " ", words.kind, "s"));
  }

  bool Has(const void* handle) const {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(handle) - reinterpret_cast<uintptr_t>(entries_);
    return offset < sizeof entries_ && offset % sizeof(Entry) == 0;
  }

  absl::StatusOr<std::shared_ptr<T>> Find(void* handle, const Words& words) {
    Entry* entry = static_cast<Entry*>(handle);
    // Before the lock, which a thread that the fork lost may hold.
    if (Has(handle) && entry->generation == ForkGeneration()) {
      const std::lock_guard lock(*entry);
      if (entry->object != nullptr) return *entry->object;
    }
    return Refusal(entry, words);
  }

  // Whether Find would give `object`.
  bool Names(const void* handle, const T& object) const {
    const auto* entry = static_cast<const Entry*>(handle);
    return Has(handle) && entry->address == &object && entry->generation == ForkGeneration();
  }

  // For a handle that it has made.
  static void Drop(void* handle) {
    Entry& entry = *static_cast<Entry*>(handle);
    entry.lock();
    const std::shared_ptr<T>* object = std::exchange(entry.object, nullptr);
    entry.address = nullptr;
    entry.unlock();
    delete object;
  }

 private:
  struct Entry {
    void lock() {
      // Acquire and release: the lock guards the fields below.
      while (locked.test_and_set(std::memory_order_acquire)) sched_yield();
    }
    void unlock() { locked.clear(std::memory_order_release); }

    alignas(64) std::atomic_flag locked;
    std::atomic<int> generation = 0;
    std::shared_ptr<T>* object = nullptr;
    std::atomic<const T*> address = nullptr;  // Of the same, for those without the lock.
  };

  [[gnu::cold, gnu::noinline]] absl::Status Refusal(const Entry* entry, const Words& words) const {
    const auto refuse = [&](const auto&... pieces) {
      return absl::InvalidArgumentError(absl::StrCat(words.argument, pieces...));
    };
    if (entry == nullptr) return refuse(" is NULL");
    if (!Has(entry)) return refuse(" is not a ", words.kind, " of this library");
    if (entry->generation != ForkGeneration()) {
      return refuse(" belongs to the process from which this one was forked");
    }
    return refuse(" has been ", words.dropped);
  }

  Entry entries_[kSize];
  std::atomic<unsigned> next_ = 0;
};

}  // namespace rccl
