// What every implementation of Loan checks and says in the same way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "base/device.h"

namespace rccl {

// Whether all of `part`, which may be any numbers, lies in `whole`.
inline bool Contains(std::span<const std::byte> whole, std::span<const std::byte> part) {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(whole.data());
  return offset <= whole.size() && part.size() <= whole.size() - offset;
}

inline absl::Status CheckLendable(std::span<const std::byte> range) {
  if (range.empty()) return absl::InvalidArgumentError("an empty range cannot be lent");
  return absl::OkStatus();
}

inline absl::Status CheckPiece(const Loan& loan, size_t piece) {
  if (piece < loan.piece_count()) return absl::OkStatus();
  return absl::InvalidArgumentError("the loan has no such piece");
}

inline absl::Status NoLongerCurrent() {
  return absl::FailedPreconditionError("the memory has been freed since it was lent");
}

}  // namespace rccl
