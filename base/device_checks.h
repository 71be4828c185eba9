// What every implementation of Device checks and says in the same way.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "base/device.h"
#include "base/status.h"

namespace rccl {

using MemoryOr = absl::StatusOr<std::unique_ptr<Memory>>;

// The size of a block that holds `size_bytes`.
inline absl::StatusOr<size_t> BlockBytes(size_t size_bytes, size_t granularity) {
  if (size_bytes == 0) return absl::InvalidArgumentError("a block cannot be empty");
  if (size_bytes > PTRDIFF_MAX - granularity) {
    return absl::ResourceExhaustedError("no address space is that large");
  }
  return (size_bytes + granularity - 1) / granularity * granularity;
}

// Whether a peer's block can have this size.
inline absl::Status CheckBlockBytes(uint64_t size_bytes, size_t granularity) {
  if (size_bytes != 0 && size_bytes <= PTRDIFF_MAX && size_bytes % granularity == 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("no block has that size");
}

// `result`, with an error that starts like "allocating 64 bytes of host memory".
inline MemoryOr Described(MemoryOr result, std::string_view action, uint64_t size_bytes,
                          MemoryKind kind) {
  if (result.ok()) return result;
  return WithContext(result.status(),
                     absl::StrCat(action, " ", size_bytes, " bytes of ", Name(kind), " memory"));
}

inline absl::Status CheckKindExists(MemoryKind kind) {
  if (kind <= MemoryKind::kOrdinaryVirtual) return absl::OkStatus();
  return absl::InvalidArgumentError("there is no such kind");
}

inline absl::Status NotExportable() {
  return absl::FailedPreconditionError("an imported, private or released block cannot be exported");
}

// The preconditions of Memory::Restore.
inline absl::Status CheckRestore(const Memory& memory, bool own, bool released,
                                 const MemoryHandle* handle) {
  if (!released) return absl::FailedPreconditionError("the block is not released");
  if (own != (handle == nullptr)) {
    return absl::InvalidArgumentError("an imported block, and no other, is restored from a handle");
  }
  if (handle != nullptr && (handle->description.size_bytes != memory.size_bytes() ||
                            handle->description.kind != memory.kind())) {
    return absl::InvalidArgumentError("the handle is of another size or kind than the block");
  }
  return absl::OkStatus();
}

// Only virtual memory comes in several pieces.
inline absl::Status CheckPieces(std::span<const MemoryHandle> pieces) {
  if (pieces.empty() || pieces.size() > Loan::kMaxPieces) {
    return absl::InvalidArgumentError(absl::StrCat("no loan has ", pieces.size(), " pieces"));
  }
  for (const MemoryHandle& piece : pieces) {
    if (pieces.size() > 1 && piece.description.kind != MemoryKind::kVirtual) {
      return absl::InvalidArgumentError("only a loan of virtual memory has several pieces");
    }
  }
  return absl::OkStatus();
}

}  // namespace rccl
