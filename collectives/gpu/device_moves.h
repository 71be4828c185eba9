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
#include "collectives/gpu/device_skew.h"
#include "collectives/gpu/device_sums.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/schedule/plan.h"

namespace rccl {

// A tile that is not aligned has fewer rows of loads, since shifting takes registers.
inline constexpr uint32_t kSkewedCopyRows = 4;
inline constexpr uint32_t kSkewedSumRows = 2;

// A sum of two sources needs no totals, and so can have the usual rows, with code of its own. That
// costs registers and room, which only the short plans' kernel has to spare.
enum class SkewedPairs : uint8_t { kAsOthers, kApart };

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

// `largest_tile` is a power of two, and at least 16 bytes for each thread of a wave.
template <SkewedPairs kPairs = SkewedPairs::kAsOthers>
DEVICE_FUNCTION Transfer MakeTransfer(const Move& move, const Arithmetic& arithmetic,
                                      uint32_t size_bytes, uint8_t skew,
                                      uint32_t largest_tile = UINT32_MAX) {
  const uint32_t sources = move.source_count;
  const bool common_sum = IsCommonSum(arithmetic, sources, skew);
  const bool folds = (move.flags & Move::kFolds) != 0;
  uint32_t rows = kLoadsInFlight >> (sources <= 1 ? 0 : sources <= 2 ? 1 : sources <= 4 ? 2 : 3);
  if (skew != 0 && (kPairs == SkewedPairs::kAsOthers || sources != 2)) {
    rows = folds ? kSkewedSumRows : kSkewedCopyRows;
  }
  const uint32_t thread_bytes = folds && !common_sum ? 8 : 16 * rows;
  const uint32_t tile_bytes = Lesser(thread_bytes * device::WaveSize(), largest_tile);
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

// Of `addresses[first]` to the next of them.
DEVICE_FUNCTION Transfer MakeCopy(uint32_t first, uint32_t size_bytes,
                                  std::byte* const* addresses) {
  const Move move{
      .first_operand = static_cast<uint16_t>(first), .source_count = 1, .target_count = 1};
  return MakeTransfer(move, {}, size_bytes,
                      (LowBits(addresses[first]) | LowBits(addresses[first + 1])) % 16);
}

// One thread's part of one tile of a transfer. A whole wave works on it.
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

  DEVICE_FUNCTION void Copy() const {
    if (skew_ != 0) [[unlikely]] {
      return CopySkewed();
    }
    const uint32_t at = begin_ + 16 * LaneInWave();
    if (const uint32_t end = whole_end(); at < end) {
      device::Vector rows[kLoadsInFlight] = {};
      LoadRows(0, at, end - at, rows);
      StoreRows(at, end - at, rows);
    }
    if (const uint32_t rest = whole_end() + LaneInWave(); rest < end_) [[unlikely]] {
      StoreUnit(rest, device::Load(As<uint8_t>(sources_[0] + rest)));
    }
  }

  // Of a common sum. If the tile is aligned, only its whole vectors. `kPairs` is MakeTransfer's.
  template <SkewedPairs kPairs = SkewedPairs::kAsOthers>
  DEVICE_FUNCTION void Sum(DataType type, const uint64_t* weights) const {
    WithSumType(type,
                [&]<DataType T>() __attribute__((always_inline)) { SumOf<T, kPairs>(weights); });
  }

  // `weights` has one for each source; a kSum needs unit weights.
  DEVICE_FUNCTION void Reduce(const Fold& fold, const uint64_t* weights) const {
    if (common_sum_) {
      Sum(fold.type, weights);
      if (skew_ != 0) return;
    }
    const uint32_t at = (common_sum_ ? whole_end() : begin_) + 8 * LaneInWave();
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
  DEVICE_FUNCTION uint32_t whole_end() const { return end_ - end_ % 16; }
  DEVICE_FUNCTION std::byte* target(int index) const { return sources_[source_count_ + index]; }
  // kSources is the least of 2, 4 and 8 that is enough.
  template <int kSources>
  DEVICE_FUNCTION bool HasSource(int index) const {
    return index <= kSources / 2 || index < source_count_;
  }

  // Each of these two has the rows that lie within `rest` bytes of `at`.
  template <uint32_t kRows>
  DEVICE_FUNCTION void LoadRows(int source, uint32_t at, uint32_t rest,
                                device::Vector (&rows)[kRows]) const {
    const std::byte* from = sources_[source] + at;
#pragma unroll
    for (uint32_t row = 0; row < kRows; ++row) {
      if (row * RowBytes() < rest) rows[row] = device::Load16(from + size_t{row} * RowBytes());
    }
  }

  template <uint32_t kRows>
  DEVICE_FUNCTION void StoreRows(uint32_t at, uint32_t rest,
                                 const device::Vector (&rows)[kRows]) const {
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) {
      std::byte* to = target(t) + at;
#pragma unroll
      for (uint32_t row = 0; row < kRows; ++row) {
        if (row * RowBytes() < rest) device::Store16(to + size_t{row} * RowBytes(), rows[row]);
      }
    }
  }

  template <typename Unit>
  DEVICE_FUNCTION void StoreUnit(uint32_t at, Unit unit) const {
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) device::Store(As<Unit>(target(t) + at), unit);
  }

  DEVICE_FUNCTION void CopySkewed() const {
    const SkewedTile tile(begin_, end_);
    device::Vector rows[kSkewedCopyRows] = {};
    tile.Load(sources_[0], rows);
    const uint32_t indices[] = {LaneInWave(), LaneInWave() + device::WaveSize()};
    uint8_t edges[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (!tile.HasEdge(indices[i])) continue;
      edges[i] = device::Load(As<uint8_t>(sources_[0] + tile.EdgeAt(indices[i])));
    }
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) tile.Forward(sources_[0], target(t), rows);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (tile.HasEdge(indices[i])) StoreUnit(tile.EdgeAt(indices[i]), edges[i]);
    }
  }

  template <DataType T, SkewedPairs kPairs>
  DEVICE_FUNCTION void SumOf(const uint64_t* weights) const {
    if (skew_ != 0) [[unlikely]] {
      if (kPairs == SkewedPairs::kApart && source_count_ == 2) return SumTwoSkewed<T>(weights);
      SumSkewed<T>(weights);
    } else if (source_count_ == 2) {
      SumAligned<T, 2>(weights);
    } else if (source_count_ <= 4) {
      SumAligned<T, 4>(weights);
    } else {
      SumAligned<T, 8>(weights);
    }
  }

  template <DataType T, int kSources>
  DEVICE_FUNCTION void SumAligned(const uint64_t* weights) const {
    constexpr uint32_t kRows = kLoadsInFlight / kSources;
    const uint32_t at = begin_ + 16 * LaneInWave();
    const uint32_t end = whole_end();
    if (at >= end) return;
    device::Vector terms[kSources][kRows] = {};
#pragma unroll
    for (int k = 0; k < kSources; ++k) {
      if (HasSource<kSources>(k)) LoadRows(k, at, end - at, terms[k]);
    }
    device::Vector sums[kRows];
#pragma unroll
    for (uint32_t row = 0; row < kRows; ++row) {
      RunningSum<T> sum;
#pragma unroll
      for (int k = 0; k < kSources; ++k) {
        if (HasSource<kSources>(k)) sum.Add(terms[k][row], weights[k]);
      }
      sums[row] = sum.Result();
    }
    StoreRows(at, end - at, sums);
  }

  // A thread's part of a skewed tile: its rows, and an element of the edges.
  template <DataType T, uint32_t kRows>
  struct Term {
    using Unit = std::conditional_t<SizeBytes(T) == 4, uint32_t, uint16_t>;

    static DEVICE_FUNCTION uint32_t edge_index() { return LaneInWave() * sizeof(Unit); }

    DEVICE_FUNCTION void Load(const SkewedTile& tile, const std::byte* source) {
      tile.Load(source, rows);
      if (tile.HasEdge(edge_index())) {
        edge = device::Load(As<Unit>(source + tile.EdgeAt(edge_index())));
      }
    }

    device::Vector rows[kRows] = {};
    Unit edge = 0;
  };

  template <DataType T, uint32_t kRows>
  DEVICE_FUNCTION void StoreSkewed(const SkewedTile& tile, const Term<T, kRows>& sum) const {
    // A target may be a source, and the edges overlap the rest.
    device::WaveBarrier();
#pragma unroll 1
    for (int t = 0; t < target_count_; ++t) tile.Store(target(t), sum.rows);
    if (tile.HasEdge(sum.edge_index())) StoreUnit(tile.EdgeAt(sum.edge_index()), sum.edge);
  }

  template <DataType T>
  DEVICE_FUNCTION void SumTwoSkewed(const uint64_t* weights) const {
    const SkewedTile tile(begin_, end_);
    Term<T, kLoadsInFlight / 2> first;
    Term<T, kLoadsInFlight / 2> second;
    first.Load(tile, sources_[0]);
    second.Load(tile, sources_[1]);
    SkewedTile::Settle(sources_[0], first.rows);
    SkewedTile::Settle(sources_[1], second.rows);
    const auto add = [&](device::Vector a, device::Vector b) __attribute__((always_inline)) {
      RunningSum<T> sum;
      sum.Add(a, weights[0]);
      sum.Add(b, weights[1]);
      return sum.Result();
    };
#pragma unroll
    for (uint32_t row = 0; row < kLoadsInFlight / 2; ++row) {
      first.rows[row] = add(first.rows[row], second.rows[row]);
    }
    first.edge = add(device::Vector{first.edge}, device::Vector{second.edge})[0];
    StoreSkewed(tile, first);
  }

  // One source after another, each loaded while the one before is added.
  template <DataType T>
  DEVICE_FUNCTION void SumSkewed(const uint64_t* weights) const {
    const SkewedTile tile(begin_, end_);
    RunningSum<T> sums[kSkewedSumRows];
    RunningSum<T> edge_sum;
    Term<T, kSkewedSumRows> next;
    next.Load(tile, sources_[0]);
#pragma unroll 1
    for (int k = 0; k < source_count_; ++k) {
      Term<T, kSkewedSumRows> term = next;
      SkewedTile::Settle(sources_[k], term.rows);
      next = {};
      if (k + 1 < source_count_) next.Load(tile, sources_[k + 1]);
#pragma unroll
      for (uint32_t row = 0; row < kSkewedSumRows; ++row) sums[row].Add(term.rows[row], weights[k]);
      edge_sum.Add(device::Vector{term.edge}, weights[k]);
    }
    Term<T, kSkewedSumRows> sum;
#pragma unroll
    for (uint32_t row = 0; row < kSkewedSumRows; ++row) sum.rows[row] = sums[row].Result();
    sum.edge = edge_sum.Result()[0];
    StoreSkewed(tile, sum);
  }

  std::byte* const* sources_;  // The targets follow them.
  const int source_count_;
  const int target_count_;
  const uint32_t skew_;
  const bool common_sum_;
  const uint32_t begin_;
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
