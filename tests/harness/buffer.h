// Memory as applications come by it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/gpu/driver.h"

namespace rccl::test {

enum class Source : uint8_t {
  kPlain,     // The GPU runtime's allocator, or the CPU's private pages.
  kMemAlloc,  // ncclMemAlloc.
  // For GPUs: adjacent handles of virtual memory, as in an allocator's expandable segment. The
  // first seam is kFirstPieceBytes into the buffer.
  kPieces,
};
inline constexpr size_t kFirstPieceBytes = 64 << 10;

// A null `driver` means the CPU. Else device `ordinal` must be current for each function. Any
// failure ends the job.
class Buffer {
 public:
  Buffer(gpu::Driver* driver, int ordinal, size_t size_bytes, Source source);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  std::span<std::byte> bytes() const { return {data_, size_bytes_}; }

  // Frees the memory and allocates it again, at the same address if the allocator can be brought to
  // that. Returns whether it could.
  bool Renew();

 private:
  std::byte* Allocate() const;
  void Free(std::byte* data) const;
  void MapPieces() const;
  void UnmapPieces() const;

  gpu::Driver* driver_;
  int ordinal_;
  size_t size_bytes_;
  Source source_;
  size_t piece_bytes_ = 0;
  std::span<std::byte> reserved_;  // For pieces.
  std::byte* data_ = nullptr;
};

}  // namespace rccl::test
