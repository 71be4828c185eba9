// How the waves of a block copy and fold. A move is cut into tiles, each for one wave.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>
#include <type_traits>

#include "collectives/call/arithmetic.h"
#include "collectives/gpu/device_access.h"
#include "collectives/gpu/device_fold.h"
#include "collectives/schedule/plan.h"

namespace rccl {

// A thread has this many 16-byte loads in flight, from one source or from several.
inline constexpr uint32_t kLoadsInFlight = 8;
// Or this many narrower ones, where addresses are not aligned. More would spill.
inline constexpr uint32_t kNarrowLoadsInFlight = 16;

// A move in one round. Trivial, for shared memory.
struct alignas(16) Transfer {
  uint32_t size_bytes;
  uint32_t tiles;
  uint16_t first_operand;
  uint8_t source_count;
  uint8_t target_count;
  uint8_t flags;       // Move's.
  uint8_t skew;        // The low four bits of all its addresses, or-ed.
  uint8_t tile_shift;  // A tile has 1 << tile_shift bytes.
  bool common_sum;     // A fold common enough to have code of its own. The rest go by 8-byte words.
};

DEVICE_FUNCTION Transfer MakeTransfer(const Move& move, const Arithmetic& arithmetic,
                                      uint32_t size_bytes, uint8_t skew) {
  const uint32_t sources = move.source_count;
  const bool common_sum =
      skew % SizeBytes(arithmetic.type) == 0 && sources > 1 && arithmetic.op == FoldOp::kSum &&
      (arithmetic.type == DataType::kFloat32 || arithmetic.type == DataType::kBfloat16 ||
       arithmetic.type == DataType::kFloat16);
  uint32_t thread_bytes = 16 * kLoadsInFlight;
  if ((move.flags & Move::kFolds) != 0) {
    thread_bytes = common_sum ? thread_bytes >> (sources <= 2 ? 1 : sources <= 4 ? 2 : 3) : 8;
  }
  const uint32_t tile_bytes = thread_bytes * device::WaveSize();
  const auto shift = static_cast<uint8_t>(__builtin_ctz(tile_bytes));
  return {size_bytes,
          (size_bytes + tile_bytes - 1) >> shift,
          move.first_operand,
          move.source_count,
          move.target_count,
          move.flags,
          skew,
          shift,
          common_sum};
}

// One thread's part of one tile of a transfer.
class Tile {
 public:
  DEVICE_FUNCTION Tile(const Transfer& transfer, std::byte* const* addresses, uint32_t index)
      : sources_(addresses + transfer.first_operand),
        source_count_(transfer.source_count),
        target_count_(transfer.target_count),
        skew_(transfer.skew),
        common_sum_(transfer.common_sum),
        begin_(index << transfer.tile_shift),
        end_(Lesser((index + 1) << transfer.tile_shift, transfer.size_bytes)) {}

  DEVICE_FUNCTION void Copy() {
    if (skew_ == 0) {
      CopyUnits<device::Vector, kLoadsInFlight>();
    } else if (skew_ % 4 == 0) {
      CopyUnits<uint32_t, kNarrowLoadsInFlight>();
    } else if (skew_ % 2 == 0) {
      CopyUnits<uint16_t, kNarrowLoadsInFlight>();
    }
    if (begin_ < end_) CopyUnits<uint8_t, kNarrowLoadsInFlight>();
  }

  // `weights` has one for each source; a kSum needs unit weights.
  DEVICE_FUNCTION void Reduce(const Fold& fold, const uint64_t* weights) {
    if (common_sum_) {
      if (fold.type == DataType::kFloat32) {
        Sum<DataType::kFloat32>(weights);
      } else if (fold.type == DataType::kBfloat16) {
        Sum<DataType::kBfloat16>(weights);
      } else {
        Sum<DataType::kFloat16>(weights);
      }
    }
    const uint32_t at = begin_ + 8 * lane();
    if (at >= end_) return;
    uint64_t words[kMaxFoldSources] = {};
#pragma unroll
    for (int k = 0; k < kMaxFoldSources; ++k) {
      if (k < source_count_) words[k] = LoadWord(sources_[k] + at, end_ - at);
    }
    const uint64_t result =
        FoldAnyWords(fold, words, source_count_, [&](int k) { return weights[k]; });
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) StoreWord(target(t) + at, result, end_ - at);
  }

 private:
  static DEVICE_FUNCTION uint32_t lane() { return device::ThreadIndex() % device::WaveSize(); }
  DEVICE_FUNCTION std::byte* target(int index) const { return sources_[source_count_ + index]; }

  template <typename Unit>
  static DEVICE_FUNCTION Unit Load(const std::byte* from) {
    if constexpr (sizeof(Unit) == 16) {
      return device::Load16(from);
    } else {
      return device::Load(As<Unit>(from));
    }
  }

  template <typename Unit>
  static DEVICE_FUNCTION void Store(std::byte* to, Unit value) {
    if constexpr (sizeof(Unit) == 16) {
      device::Store16(to, value);
    } else {
      device::Store(As<Unit>(to), value);
    }
  }

  // The functions below do the whole units of the tile, and leave `begin_` at what remains.

  template <typename Unit, uint32_t kBatch>
  DEVICE_FUNCTION void CopyUnits() {
    const uint32_t end = end_ - end_ % sizeof(Unit);
    const uint32_t step = device::WaveSize() * sizeof(Unit);
#pragma unroll 1
    for (uint32_t at = begin_ + lane() * sizeof(Unit); at < end; at += kBatch * step) {
      const std::byte* from = sources_[0] + at;
      const uint32_t rest = end - at;
      Unit units[kBatch] = {};
#pragma unroll
      for (uint32_t u = 0; u < kBatch; ++u) {
        if (u * step < rest) units[u] = Load<Unit>(from + size_t{u} * step);
      }
      StoreAll(at, rest, units);
    }
    begin_ = end;
  }

  template <DataType T>
  DEVICE_FUNCTION void Sum(const uint64_t* weights) {
    if (skew_ == 0) [[likely]] {
      SumUnits<T, device::Vector>(weights);
    } else {
      SumUnits<T, std::conditional_t<SizeBytes(T) == 4, uint32_t, uint16_t>>(weights);
    }
  }

  template <DataType T, typename Unit>
  DEVICE_FUNCTION void SumUnits(const uint64_t* weights) {
    const uint32_t end = end_ - end_ % sizeof(Unit);
    if (source_count_ == 2) {
      SumUnits<T, Unit, 2>(weights, end);
    } else if (source_count_ <= 4) {
      SumUnits<T, Unit, 4>(weights, end);
    } else {
      SumUnits<T, Unit, 8>(weights, end);
    }
    begin_ = end;
  }

  template <DataType T, typename Unit, int kSources>
  DEVICE_FUNCTION void SumUnits(const uint64_t* weights, uint32_t end) const {
    constexpr int kLeast = kSources / 2 + 1;
    constexpr uint32_t kBatch =
        (sizeof(Unit) == 16 ? kLoadsInFlight : kNarrowLoadsInFlight) / kSources;
    const uint32_t step = device::WaveSize() * sizeof(Unit);
#pragma unroll 1
    for (uint32_t at = begin_ + lane() * sizeof(Unit); at < end; at += kBatch * step) {
      const uint32_t rest = end - at;
      Unit units[kBatch][kSources] = {};
#pragma unroll
      for (int k = 0; k < kSources; ++k) {
        if (k >= kLeast && k >= source_count_) continue;
        const std::byte* from = sources_[k] + at;
#pragma unroll
        for (uint32_t u = 0; u < kBatch; ++u) {
          if (u * step < rest) units[u][k] = Load<Unit>(from + size_t{u} * step);
        }
      }
      Unit sums[kBatch];
#pragma unroll
      for (uint32_t u = 0; u < kBatch; ++u) sums[u] = SumOf<T, kLeast>(units[u], weights);
      StoreAll(at, rest, sums);
      if constexpr (sizeof(Unit) == 16) break;  // A batch is a whole tile.
    }
  }

  template <DataType T, int kLeast, typename Unit, int kSources>
  DEVICE_FUNCTION Unit SumOf(const Unit (&units)[kSources], const uint64_t* weights) const {
    device::Pair sum = {};
#pragma unroll
    for (int half = 0; half < (sizeof(Unit) == 16 ? 2 : 1); ++half) {
      uint64_t words[kSources];
#pragma unroll
      for (int k = 0; k < kSources; ++k) {
        if constexpr (sizeof(Unit) == 16) {
          words[k] = __builtin_bit_cast(device::Pair, units[k])[half];
        } else {
          words[k] = units[k];
        }
      }
      sum[half] = FoldWords<T, FoldOp::kWeightedSum, kLeast>(Fold{}, words, source_count_,
                                                             [&](int k) { return weights[k]; });
    }
    if constexpr (sizeof(Unit) == 16) {
      return __builtin_bit_cast(Unit, sum);
    } else {
      return static_cast<Unit>(sum[0]);
    }
  }

  // To each target, those of a wave's batch that lie within `rest` bytes of `at`.
  template <typename Unit, uint32_t kBatch>
  DEVICE_FUNCTION void StoreAll(uint32_t at, uint32_t rest, const Unit (&units)[kBatch]) const {
    const uint32_t step = device::WaveSize() * sizeof(Unit);
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) {
      std::byte* to = target(t) + at;
#pragma unroll
      for (uint32_t u = 0; u < kBatch; ++u) {
        if (u * step < rest) Store(to + size_t{u} * step, units[u]);
      }
    }
  }

  std::byte* const* sources_;  // The targets follow them.
  const int source_count_;
  const int target_count_;
  const uint32_t skew_;
  const bool common_sum_;
  uint32_t begin_;
  const uint32_t end_;
};

// The block's waves take the tiles of all transfers in turn.
template <typename Job>
DEVICE_FUNCTION void ForEachTile(const Transfer* transfers, uint32_t count, const Job& job) {
  const uint32_t waves = device::BlockSize() / device::WaveSize();
  uint32_t tile = device::ThreadIndex() / device::WaveSize();
#pragma unroll 1
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t tiles = transfers[i].tiles;
#pragma unroll 1
    for (; tile < tiles; tile += waves) {
      // Pinned, or all that one tile needs would stay in registers for the next.
      job(transfers[device::Pinned(i)], tile);
    }
    tile -= tiles;
  }
}

}  // namespace rccl
