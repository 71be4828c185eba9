// Buffers that the libraries allocate and register.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/backend.h"
#include "tools/perf/contender.h"
#include "tools/perf/team.h"

namespace rccl::perf {

// A library may share only memory that it allocated itself, so each library file allocates a pair
// of buffers for its communicators. There are two exceptions. A contender that registers nothing
// uses the first contender's pair. And on a GPU, where any virtual memory can be shared, the first
// contender's file uses the pair of the next other file, so that both run on the same memory.
class Registration {
 public:
  // Collective. The first contender has a registrar. After an error the run must end.
  static absl::StatusOr<Registration> Make(std::span<const std::unique_ptr<Contender>> contenders,
                                           Backend backend, size_t buffer_bytes, Team& team);

  // For each contender: its buffers, and the index of the contender that allocated them.
  const std::vector<Buffers>& buffers() const { return buffers_; }
  const std::vector<size_t>& allocators() const { return allocators_; }

  // Collective. Deregisters everything, then frees it; the contenders must still be there. The
  // destructor does not, for it could neither wait for the other ranks nor report a failure.
  absl::Status Release(Team& team);

 private:
  Registration() = default;

  absl::StatusOr<std::byte*> Allocate(Registrar& registrar, size_t size_bytes);

  std::vector<Buffers> buffers_;
  std::vector<size_t> allocators_;
  std::vector<Action> undo_;  // Last first.
};

}  // namespace rccl::perf
