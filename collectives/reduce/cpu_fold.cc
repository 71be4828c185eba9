#include "collectives/reduce/cpu_fold.h"

#include <xmmintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <tuple>
#include <type_traits>
#include <utility>

#include "base/data_type.h"
#include "collectives/reduce/fold.h"
#include "collectives/reduce/formats.h"

// Highway compiles this file once for each instruction set and picks one at run time. These three
// keep the build short.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/reduce/cpu_fold.cc"
#include "hwy/foreach_target.h"  // Must precede highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace rccl::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

struct Operands {
  std::span<const std::byte* const> sources;
  const uint64_t* weights;
  std::span<std::byte* const> targets;
  size_t reach_bytes;  // Of each source, for fetching ahead.
  uint32_t claimed;
};

// The types in which elements lie in memory and are combined.
template <DataType T>
using Stored =
    std::tuple_element_t<static_cast<size_t>(T),
                         std::tuple<int8_t, uint8_t, int32_t, uint32_t, int64_t, uint64_t, uint16_t,
                                    float, double, uint16_t, uint8_t, uint8_t, uint8_t, uint8_t>>;
template <DataType T>
using Wide = std::conditional_t<IsSmallFloat(T), float, Stored<T>>;

constexpr bool kHasF16c = HWY_TARGET != HWY_SSE2;

template <DataType T, class D>
HWY_INLINE hn::Vec<D> LoadWide(D d, const Stored<T>* from) {
  const hn::Rebind<Stored<T>, D> stored;
  if constexpr (!IsSmallFloat(T)) {
    return hn::LoadU(d, from);
  } else if constexpr (T == DataType::kBfloat16) {
    const hn::RebindToUnsigned<D> words;
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(words, hn::LoadU(stored, from))));
  } else if constexpr (T == DataType::kFloat16 && kHasF16c) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), hn::LoadU(stored, from)));
  } else {
    // The compiler vectorizes this loop, and its counterpart in Narrow().
    float lanes[hn::MaxLanes(d)];
#pragma clang loop unroll(disable)
    for (size_t i = 0; i < hn::MaxLanes(d); ++i) lanes[i] = WidenFloat<T>(from[i]);
    return hn::LoadU(d, lanes);
  }
}

template <class D>
HWY_INLINE hn::Vec<D> WithCanonicalNans(D d, hn::Vec<D> value) {
  const hn::RebindToUnsigned<D> words;
  constexpr hn::TFromD<decltype(words)> kNan =
      CanonicalNan(sizeof(hn::TFromD<D>) == 8 ? DataType::kFloat64 : DataType::kFloat32);
  return hn::IfThenElse(hn::IsNaN(value), hn::BitCast(d, hn::Set(words, kNan)), value);
}

template <DataType T, class D>
HWY_INLINE hn::Vec<hn::Rebind<Stored<T>, D>> Narrow(D d, hn::Vec<D> value) {
  const hn::Rebind<Stored<T>, D> stored;
  if constexpr (IsInteger(T)) {
    return value;
  } else if constexpr (!IsSmallFloat(T)) {
    return WithCanonicalNans(d, value);
  } else if constexpr (T == DataType::kBfloat16) {
    // Signed, because that narrowing is one instruction everywhere.
    const hn::RebindToSigned<D> words;
    const auto bits = hn::BitCast(words, WithCanonicalNans(d, value));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(words, 0x7fff)), odd));
    return hn::BitCast(stored, hn::DemoteTo(hn::Rebind<int16_t, D>(), rounded));
  } else if constexpr (T == DataType::kFloat16 && kHasF16c) {
    return hn::BitCast(stored,
                       hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), WithCanonicalNans(d, value)));
  } else {
    float wide[hn::MaxLanes(d)];
    Stored<T> narrow[hn::MaxLanes(d)];
    hn::StoreU(value, d, wide);
#pragma clang loop unroll(disable)
    for (size_t i = 0; i < hn::MaxLanes(d); ++i) narrow[i] = NarrowFloat<T>(wide[i]);
    return hn::LoadU(stored, narrow);
  }
}

template <FoldOp Op, class D>
HWY_INLINE hn::Vec<D> Combine(D d, hn::Vec<D> a, hn::Vec<D> b) {
  if constexpr (Op == FoldOp::kSum || Op == FoldOp::kWeightedSum) {
    return hn::Add(a, b);
  } else if constexpr (Op == FoldOp::kProduct) {
    return hn::Mul(a, b);
  } else {
    const auto extreme = Op == FoldOp::kMax ? hn::Max(a, b) : hn::Min(a, b);
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      // Equal values differ at most in the sign of zero, and a lane of all ones is a NaN.
      const auto tie = Op == FoldOp::kMax ? hn::And(a, b) : hn::Or(a, b);
      return hn::Or(hn::IfThenElse(hn::Eq(a, b), tie, extreme),
                    hn::VecFromMask(d, hn::IsEitherNaN(a, b)));
    } else {
      return extreme;
    }
  }
}

template <DataType T, FoldOp Op, class D>
HWY_INLINE hn::Vec<D> LoadTerm(D d, const Operands& operands, size_t source, size_t index) {
  const auto value =
      LoadWide<T>(d, reinterpret_cast<const Stored<T>*>(operands.sources[source]) + index);
  if constexpr (Op == FoldOp::kWeightedSum) {
    const hn::RebindToUnsigned<D> words;
    const auto weight = static_cast<hn::TFromD<decltype(words)>>(operands.weights[source]);
    return hn::Mul(value, hn::BitCast(d, hn::Set(words, weight)));
  } else {
    return value;
  }
}

HWY_INLINE void FetchSources(const Operands& operands, size_t begin, size_t step_bytes) {
  if (begin + kAheadBytes >= operands.reach_bytes) return;
#pragma nounroll
  for (size_t source = 0; source < operands.sources.size(); ++source) {
    FetchLines(operands.sources[source], operands.reach_bytes, begin + kAheadBytes, step_bytes,
               (operands.claimed >> source & 1) != 0);
  }
}

// Folds the elements from `index` on, kVectors vectors at a time while that many are left before
// `count`. Returns where it stopped.
template <DataType T, FoldOp Op, size_t kVectors, class D>
HWY_INLINE size_t FoldVectors(D d, const Operands& operands, size_t index, size_t count) {
  constexpr size_t kLanes = hn::MaxLanes(D());
  const hn::Rebind<Stored<T>, D> stored;
  for (; index + kVectors * kLanes <= count; index += kVectors * kLanes) {
    if constexpr (kVectors > 1) {
      FetchSources(operands, index * sizeof(Stored<T>), kVectors * kLanes * sizeof(Stored<T>));
    }
    hn::Vec<D> totals[kVectors];
#pragma unroll
    for (size_t v = 0; v < kVectors; ++v) {
      totals[v] = LoadTerm<T, Op>(d, operands, 0, index + v * kLanes);
    }
#pragma nounroll
    for (size_t source = 1; source < operands.sources.size(); ++source) {
#pragma unroll
      for (size_t v = 0; v < kVectors; ++v) {
        totals[v] =
            Combine<Op>(d, totals[v], LoadTerm<T, Op>(d, operands, source, index + v * kLanes));
      }
    }
    hn::Vec<decltype(stored)> results[kVectors];
#pragma unroll
    for (size_t v = 0; v < kVectors; ++v) results[v] = Narrow<T>(d, totals[v]);
#pragma nounroll
    for (std::byte* target : operands.targets) {
#pragma unroll
      for (size_t v = 0; v < kVectors; ++v) {
        hn::StoreU(results[v], stored, reinterpret_cast<Stored<T>*>(target) + index + v * kLanes);
      }
    }
  }
  return index;
}

template <DataType T, FoldOp Op>
void FoldElements(const Operands& shared, size_t size_bytes) {
  // A copy, which no store to a target can be thought to change.
  const Operands operands = shared;
  const size_t count = size_bytes / sizeof(Stored<T>);
  size_t index = 0;
  // The others are bound by their conversions, and gain nothing from longer steps.
  if constexpr (!IsSmallFloat(T) || T == DataType::kBfloat16 ||
                (T == DataType::kFloat16 && kHasF16c)) {
    index = FoldVectors<T, Op, 4>(hn::ScalableTag<Wide<T>>(), operands, index, count);
  }
  index =
      FoldVectors<T, Op, 1>(hn::CappedTag<Wide<T>, 32 / sizeof(Wide<T>)>(), operands, index, count);
  FoldVectors<T, Op, 1>(hn::CappedTag<Wide<T>, 1>(), operands, index, count);
}

// Only min and max tell a signed integer from an unsigned one.
constexpr DataType LoopType(DataType type, FoldOp op) {
  if (op == FoldOp::kMax || op == FoldOp::kMin) return type;
  if (type == DataType::kInt8) return DataType::kUint8;
  if (type == DataType::kInt32) return DataType::kUint32;
  return type == DataType::kInt64 ? DataType::kUint64 : type;
}

using Loop = void (*)(const Operands&, size_t);

template <FoldOp Op, size_t... kTypes>
constexpr std::array<Loop, kDataTypeCount> LoopsOf(std::index_sequence<kTypes...> /*types*/) {
  return {FoldElements<LoopType(static_cast<DataType>(kTypes), Op), Op>...};
}

constexpr std::make_index_sequence<kDataTypeCount> kAllTypes;
constexpr std::array kLoops = {LoopsOf<FoldOp::kSum>(kAllTypes),
                               LoopsOf<FoldOp::kProduct>(kAllTypes),
                               LoopsOf<FoldOp::kMax>(kAllTypes), LoopsOf<FoldOp::kMin>(kAllTypes),
                               LoopsOf<FoldOp::kWeightedSum>(kAllTypes)};

template <DataType T>
void Divide(std::span<std::byte> sums, uint32_t divisor) {
  using Integer = Stored<T>;
  // Doubles divide 32-bit integers exactly enough, and in vectors.
  using Quotient = std::conditional_t<sizeof(Integer) == 8, Integer, double>;
  for (Integer& sum :
       std::span(reinterpret_cast<Integer*>(sums.data()), sums.size() / sizeof(Integer))) {
    sum = static_cast<Integer>(static_cast<Quotient>(sum) / static_cast<Quotient>(divisor));
  }
}

constexpr std::array kDividingLoops = {Divide<DataType::kInt8>,  Divide<DataType::kUint8>,
                                       Divide<DataType::kInt32>, Divide<DataType::kUint32>,
                                       Divide<DataType::kInt64>, Divide<DataType::kUint64>};

Loop LoopOf(const Fold& fold) {
  return kLoops[static_cast<size_t>(fold.op)][static_cast<size_t>(fold.type)];
}

bool Divides(const Fold& fold) {
  return fold.divisor > 1 && fold.op == FoldOp::kSum && IsInteger(fold.type);
}

// Through a buffer that stays in the cache, where a piece is divided and from which it is streamed.
HWY_NOINLINE void FoldInPieces(const Fold& fold, const Operands& operands, size_t size_bytes,
                               uint32_t streamed) {
  alignas(kCacheLineBytes) std::byte buffer[kCacheLineBytes + kPieceBytes];
  std::byte* const piece = buffer + kCacheLineBytes;
  const size_t source_count = operands.sources.size();
  const std::byte* sources[kMaxFoldSources];
  for (size_t begin = 0; begin < size_bytes; begin += kPieceBytes) {
    const size_t piece_bytes = std::min(kPieceBytes, size_bytes - begin);
    if (begin != 0) std::memcpy(buffer, buffer + kPieceBytes, kCacheLineBytes);
    for (size_t i = 0; i < source_count; ++i) sources[i] = operands.sources[i] + begin;
    LoopOf(fold)({{sources, source_count},
                  operands.weights,
                  {&piece, 1},
                  size_bytes - begin,
                  operands.claimed},
                 piece_bytes);
    if (Divides(fold)) {
      kDividingLoops[static_cast<size_t>(fold.type)]({piece, piece_bytes}, fold.divisor);
    }
    CopyPiece(piece, begin, operands.targets, size_bytes, streamed);
  }
}

void FoldInDefaultMode(const Fold& fold, std::span<const std::byte* const> sources,
                       const uint64_t* weights, std::span<std::byte* const> targets,
                       size_t size_bytes, Caching caching) {
  const Operands operands = {sources, weights, targets, size_bytes, caching.claimed};
  for (uint32_t rest = caching.claimed; rest != 0; rest &= rest - 1) {
    ClaimLines({sources[std::countr_zero(rest)], std::min(size_bytes, kAheadBytes)});
  }
  if (caching.streamed != 0 || Divides(fold)) {
    FoldInPieces(fold, operands, size_bytes, caching.streamed);
  } else {
    LoopOf(fold)(operands, size_bytes);
  }
}

}  // namespace
}  // namespace rccl::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rccl {

HWY_EXPORT(FoldInDefaultMode);

void FoldOnCpu(const Fold& fold, std::span<const std::byte* const> sources, const uint64_t* weights,
               std::span<std::byte* const> targets, size_t size_bytes, Caching caching) {
  // Round to nearest, keep denormals, trap nothing. Writing the register is slow; reading is not.
  constexpr unsigned kDefaultMode = _MM_MASK_MASK;
  const unsigned callers = _mm_getcsr();
  const bool differs = (callers & ~unsigned{_MM_EXCEPT_MASK}) != kDefaultMode;
  if (differs) _mm_setcsr(kDefaultMode);
  HWY_DYNAMIC_DISPATCH(FoldInDefaultMode)(fold, sources, weights, targets, size_bytes, caching);
  if (differs) _mm_setcsr(callers);
}

}  // namespace rccl
#endif
