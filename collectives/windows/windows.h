// Registrations that all ranks make together.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "collectives/call/health.h"
#include "collectives/windows/registry.h"
#include "transport/control/team.h"
#include "transport/peer/landing.h"

namespace rccl {

struct Window {
  struct Part {
    std::byte* data = nullptr;  // In this rank's addresses. Null if it could not be shared.
    size_t size_bytes = 0;
    std::shared_ptr<const Block> block;
  };

  // The offset of `range` in this rank's part, if it lies there.
  std::optional<size_t> OffsetOf(std::span<const std::byte> range) const;

  std::vector<Part> parts;  // By neighbour.
  // By rank, in that rank's own addresses. Empty if all ranks are neighbours.
  std::vector<std::span<std::byte>> far_parts;
  int self = 0;
  std::shared_ptr<const Registration> registration;
  // The rest is the same on all ranks of the host.
  uint64_t number = 0;
  bool symmetric = true;          // All promise to use it at equal offsets.
  bool shared = true;             // All have all parts.
  size_t least_bytes = SIZE_MAX;  // Of any part.
};

// A communicator's. Thread-safe, but for Open. Borrows its arguments.
class Windows {
 public:
  // `landing` is null if all ranks are neighbours.
  Windows(Registry& registry, std::span<const int> neighbours, int self, Landing* landing)
      : registry_(registry), neighbours_(neighbours), self_(self), landing_(landing) {}

  // Collective. Returns a handle, which is never 0 and never given twice in a process.
  absl::StatusOr<uintptr_t> Open(Team& team, const Health& health, std::span<std::byte> buffer,
                                 bool symmetric, const WaitLimit& limit);
  // As Registry::Remove.
  bool Close(uintptr_t handle);

  // Null if there is none.
  std::shared_ptr<const Window> Find(uintptr_t handle) const;
  // The oldest symmetric one in which `range` lies and that `suits`.
  std::shared_ptr<const Window> FindSymmetric(
      std::span<const std::byte> range,
      absl::FunctionRef<bool(const Window&, size_t offset)> suits) const;

 private:
  absl::Status Confer(Team& team, const Health& health, const WaitLimit& limit,
                      Window& window) const;

  Registry& registry_;
  const std::span<const int> neighbours_;
  const int self_;
  Landing* const landing_;
  uint64_t opened_ = 0;
  mutable absl::Mutex mutex_;
  std::map<uintptr_t, std::shared_ptr<const Window>> windows_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
