// Host memory that processes share: sealed memfds and owned mappings of them.
#pragma once

#include <cstddef>
#include <utility>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"

namespace rccl {

size_t PageBytes();

// A file of zeros in memory whose size nobody can change. A page is taken when first touched. More
// than the machine has is kResourceExhausted. `name` shows in /proc/PID/maps. Without
// `more_seals` no seal can be added.
absl::StatusOr<UniqueFd> CreateSealedMemfd(const char* name, size_t size_bytes,
                                           bool more_seals = false);

// Unmaps when destroyed.
class Mapping {
 public:
  // Maps the start of a memfd, shared and writable; `fd` may be closed afterwards. A file that is
  // too short or could shrink is kInvalidArgument, because touching it could raise SIGBUS.
  static absl::StatusOr<Mapping> OfSealedMemfd(int fd, size_t size_bytes);
  // Zeros that no other process sees.
  static absl::StatusOr<Mapping> Private(size_t size_bytes);

  Mapping() = default;
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_bytes_(std::exchange(other.size_bytes_, 0)) {}
  Mapping& operator=(Mapping&& other) noexcept {
    Mapping taken(std::move(other));
    std::swap(data_, taken.data_);
    std::swap(size_bytes_, taken.size_bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size_bytes() const { return size_bytes_; }

  // Lets go of the memory but keeps the addresses, which then fault.
  void Vacate();
  // As OfSealedMemfd, at vacated addresses. They stay so after a failure.
  absl::Status Refill(int fd);

 private:
  static absl::StatusOr<Mapping> Make(size_t size_bytes, int flags, int fd);

  std::byte* data_ = nullptr;
  size_t size_bytes_ = 0;
};

}  // namespace rccl
