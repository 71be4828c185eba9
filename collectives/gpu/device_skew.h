// How a wave moves a tile whose addresses are not aligned, 16 bytes at a time all the same: it
// loads and stores aligned vectors, and shifts the bytes from thread to thread in between.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstddef>
#include <cstdint>

#include "collectives/gpu/device_access.h"

namespace rccl {

// All of a wave's threads must call each of its functions. It touches no byte outside the tile, so
// it leaves up to kEdgeBytes at either end to narrow accesses.
class SkewedTile {
 public:
  static constexpr uint32_t kEdgeBytes = 32;

  DEVICE_FUNCTION SkewedTile(uint32_t begin, uint32_t end) : begin_(begin), size_(end - begin) {}

  // The place of the two edges' byte `index`, which is below 2 * kEdgeBytes if they have it. A
  // short tile's edges overlap.
  DEVICE_FUNCTION uint32_t EdgeAt(uint32_t index) const { return begin_ + InTile(index); }
  DEVICE_FUNCTION bool HasEdge(uint32_t index) const {
    return index < 2 * kEdgeBytes && InTile(index) < size_;
  }

  // Starts the loads. The tile is `rows`, with 16 bytes of each for every thread.
  template <uint32_t kRows>
  DEVICE_FUNCTION void Load(const std::byte* source, device::Vector (&rows)[kRows]) const {
    const uint32_t at = 16 * LaneInWave() + -LowBits(source) % 16;
    const std::byte* from = source + (begin_ + at);
#pragma unroll
    for (uint32_t row = 0; row < kRows; ++row) {
      if (at + row * RowBytes() + 16 <= size_) {
        rows[row] = device::Load16(from + size_t{row} * RowBytes());
      }
    }
  }

  // After Load. All but the tile's first 16 and last 15 bytes are then in their places.
  template <uint32_t kRows>
  static DEVICE_FUNCTION void Settle(const std::byte* source, device::Vector (&rows)[kRows]) {
    const uint32_t skew = LowBits(source) % 16;
    if (skew == 0) return;
#pragma unroll
    for (uint32_t row = kRows; row-- > 0;) rows[row] = Shifted(rows, row, skew);
  }

  // Rows that are settled.
  template <uint32_t kRows>
  DEVICE_FUNCTION void Store(std::byte* target, const device::Vector (&rows)[kRows]) const {
    const uint32_t skew = LowBits(target) % 16;
    StoreRows(target + begin_, rows, 16 + skew, 31, size_ + skew);
  }

  // Rows as they were loaded from `source`. They need no shift if it has the target's skew.
  template <uint32_t kRows>
  DEVICE_FUNCTION void Forward(const std::byte* source, std::byte* target,
                               const device::Vector (&rows)[kRows]) const {
    const uint32_t origin = -LowBits(source) % 16;
    StoreRows(target + (begin_ + origin), rows, 16, 16 + origin, size_);
  }

 private:
  // The rows belong at `start`. The thread that has their offset `at` stores the aligned vector in
  // which that lies, if `at` is from `first` to `margin` before `end`.
  template <uint32_t kRows>
  static DEVICE_FUNCTION void StoreRows(std::byte* start, const device::Vector (&rows)[kRows],
                                        uint32_t first, uint32_t margin, uint32_t end) {
    const uint32_t skew = LowBits(start) % 16;
    const uint32_t at = 16 * LaneInWave();
    std::byte* to = start + at - skew;
    const auto store = [&](uint32_t row, device::Vector value) __attribute__((always_inline)) {
      if ((row > 0 || at >= first) && at + margin + row * RowBytes() <= end) {
        device::Store16(to + size_t{row} * RowBytes(), value);
      }
    };
    if (skew == 0) {
#pragma unroll
      for (uint32_t row = 0; row < kRows; ++row) store(row, rows[row]);
      return;
    }
#pragma unroll
    for (uint32_t row = 0; row < kRows; ++row) store(row, Shifted(rows, row, 16 - skew));
  }

  DEVICE_FUNCTION uint32_t InTile(uint32_t index) const {
    return index < kEdgeBytes ? index : size_ - 2 * kEdgeBytes + index;
  }

  // The 16 bytes that begin `offset` into the vector before this thread's of the row.
  template <uint32_t kRows>
  static DEVICE_FUNCTION device::Vector Shifted(const device::Vector (&rows)[kRows], uint32_t row,
                                                uint32_t offset) {
    const device::Vector own = rows[row];
    const device::Vector above = rows[row > 0 ? row - 1 : 0];
    const device::Vector before =
        device::FromLaneBefore(LaneInWave() == device::WaveSize() - 1 ? above : own);
    uint32_t words[] = {before[0], before[1], before[2], before[3], own[0], own[1], own[2], own[3]};
    // Selections between values, since an index that is not constant would put them in memory.
#pragma unroll
    for (uint32_t by = 2; by > 0; --by) {
#pragma unroll
      for (uint32_t i = 0; i < 4 + by; ++i) {
        const uint32_t near = words[i];
        const uint32_t far = words[i + by];
        words[i] = (offset & 4 * by) != 0 ? far : near;
      }
    }
    device::Vector result;
#pragma unroll
    for (uint32_t i = 0; i < 4; ++i) {
      result[i] =
          static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> (offset % 4 * 8));
    }
    return result;
  }

  const uint32_t begin_;  // A multiple of 16.
  const uint32_t size_;
};

}  // namespace rccl
