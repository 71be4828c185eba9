// The folds of fold.h on 8 bytes in registers: the only kernel code that knows types and operators.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>
#include <type_traits>

#include "collectives/reduce/fold.h"
#include "collectives/reduce/formats.h"

namespace rccl {

// An element's bits as its wide type, and back. Integers are known only by their size.
template <DataType T>
struct Element {
  static constexpr uint32_t kBits = 8 * SizeBytes(T);
  using Bits = std::conditional_t<kBits == 64, uint64_t, uint32_t>;
  using Wide =
      std::conditional_t<IsInteger(T), Bits, std::conditional_t<kBits == 64, double, float>>;
  static constexpr Bits kMask = ~Bits{0} >> (8 * sizeof(Bits) - kBits);
  static constexpr Bits kSign = Bits{1} << (kBits - 1);

  static DEVICE_FUNCTION Wide FromWeight(uint64_t bits) {
    return __builtin_bit_cast(Wide, static_cast<Bits>(bits));
  }

  // Ignores bits above the element's.
  static DEVICE_FUNCTION Wide Widen(uint64_t bits) {
    if constexpr (T == DataType::kFloat16) {
      return __builtin_bit_cast(_Float16, static_cast<uint16_t>(bits));
    } else if constexpr (IsSmallFloat(T)) {
      return WidenFloat<T>(static_cast<uint32_t>(bits));
    } else {
      return FromWeight(bits & kMask);
    }
  }

  static DEVICE_FUNCTION uint64_t Narrow(Wide value) {
    if constexpr (IsInteger(T)) {
      return value & kMask;
    } else if constexpr (T == DataType::kFloat16) {
#ifdef __AMDGCN__
      // Opaque, or clang 20 narrows a product as a mixed a * b + 0, which turns -0 into +0.
      asm("" : "+v"(value));
#endif
      const uint32_t bits = __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
      return __builtin_isnan(value) ? CanonicalNan(T) : bits;
    } else if constexpr (IsSmallFloat(T)) {
      return NarrowFloat<T>(value);
    } else {
      return __builtin_isnan(value) ? CanonicalNan(T) : __builtin_bit_cast(Bits, value);
    }
  }
};

// Both as Element::Narrow has them, in the halves of the result.
template <DataType T>
DEVICE_FUNCTION uint64_t NarrowTwo(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  if constexpr (T == DataType::kBfloat16) {
    // The hardware's NaN is 0x7fff, the only result above ours as a signed number.
    uint32_t bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;\nmin.s16x2 %0, %0, %3;"
        : "=&r"(bits)
        : "f"(high), "f"(low), "r"(static_cast<uint32_t>(CanonicalNan(T) * 0x10001)));
    return bits;
  }
#endif
  return Element<T>::Narrow(low) | Element<T>::Narrow(high) << 16;
}

constexpr bool IsSigned(DataType type) {
  return type == DataType::kInt8 || type == DataType::kInt32 || type == DataType::kInt64;
}

template <DataType T, typename Wide = Element<T>::Wide>
DEVICE_FUNCTION Wide Extreme(const Fold& fold, Wide a, Wide b) {
  using Bits = Element<T>::Bits;
  // Keys compare, unsigned, as the values do, with -0 below +0.
  const auto key = [&](Wide value) {
    const auto bits = __builtin_bit_cast(Bits, value);
    constexpr Bits kTop = Bits{1} << (8 * sizeof(Bits) - 1);
    if constexpr (IsInteger(T)) return IsSigned(fold.type) ? bits ^ Element<T>::kSign : bits;
    return (bits & kTop) != 0 ? ~bits : bits | kTop;
  };
  const bool second = (key(b) > key(a)) == (fold.op == FoldOp::kMax);
  if constexpr (IsInteger(T)) {
    return second ? b : a;
  } else {
    return !__builtin_isnan(a) && (second || __builtin_isnan(b)) ? b : a;
  }
}

template <DataType T, typename Bits = Element<T>::Bits>
DEVICE_FUNCTION Bits DivideTowardZero(const Fold& fold, Bits sum) {
  const bool negative = IsSigned(fold.type) && (sum & Element<T>::kSign) != 0;
  const Bits quotient = ((negative ? -sum : sum) & Element<T>::kMask) / fold.divisor;
  return negative ? -quotient : quotient;
}

// kOp is kWeightedSum, which with unit weights is also the plain sum; kProduct; or kMax for either
// extreme. There are `count` words. `weight` maps a source to its weight.
template <DataType T, FoldOp kOp, int kMost, typename Weight>
DEVICE_FUNCTION uint64_t FoldWords(const Fold& fold, const uint64_t (&words)[kMost], int count,
                                   const Weight& weight) {
  using E = Element<T>;
  // Unrolled, the 8-bit types would be most of the code.
  constexpr int kUnroll = E::kBits == 8 ? 1 : 64 / E::kBits;
  uint64_t result = 0;
  [[maybe_unused]] typename E::Wide previous = {};
#pragma unroll kUnroll
  for (uint32_t shift = 0; shift < 64; shift += E::kBits) {
    typename E::Wide total = {};
#pragma unroll
    for (int k = 0; k < kMost; ++k) {
      if (k > 0 && k >= count) continue;
      typename E::Wide value = E::Widen(words[k] >> shift);
      if constexpr (kOp == FoldOp::kWeightedSum) {
        value *= E::FromWeight(weight(k));
        total = k == 0 ? value : total + value;
      } else if constexpr (kOp == FoldOp::kProduct) {
        total = k == 0 ? value : total * value;
      } else {
        total = k == 0 ? value : Extreme<T>(fold, total, value);
      }
    }
    if constexpr (IsInteger(T) && kOp == FoldOp::kWeightedSum) {
      if (fold.divisor != 1) total = DivideTowardZero<T>(fold, total);
    }
    if constexpr (E::kBits != 16) {
      result |= E::Narrow(total) << shift;
    } else if (shift % 32 == 0) {
      previous = total;
    } else {
      result |= NarrowTwo<T>(previous, total) << (shift - 16);
    }
  }
  return result;
}

constexpr bool IsSum(FoldOp op) { return op == FoldOp::kSum || op == FoldOp::kWeightedSum; }

template <DataType T, int kMost, typename Weight>
DEVICE_FUNCTION uint64_t FoldWordsOf(const Fold& fold, const uint64_t (&words)[kMost], int count,
                                     const Weight& weight) {
  if (IsSum(fold.op)) return FoldWords<T, FoldOp::kWeightedSum>(fold, words, count, weight);
  if (fold.op == FoldOp::kProduct) {
    return FoldWords<T, FoldOp::kProduct>(fold, words, count, weight);
  }
  return FoldWords<T, FoldOp::kMax>(fold, words, count, weight);
}

// Any fold. A kSum needs unit weights.
template <int kMost, typename Weight>
DEVICE_FUNCTION uint64_t FoldAnyWords(const Fold& fold, const uint64_t (&words)[kMost], int count,
                                      const Weight& weight) {
  using enum DataType;
  // Ahead of the switch, which is a chain of branches.
  if (IsSum(fold.op) && fold.type == kFloat32) {
    return FoldWords<kFloat32, FoldOp::kWeightedSum>(fold, words, count, weight);
  }
  if (IsSum(fold.op) && fold.type == kBfloat16) {
    return FoldWords<kBfloat16, FoldOp::kWeightedSum>(fold, words, count, weight);
  }
  switch (fold.type) {
    case kInt8:
    case kUint8:
      return FoldWordsOf<kUint8>(fold, words, count, weight);
    case kInt32:
    case kUint32:
      return FoldWordsOf<kUint32>(fold, words, count, weight);
    case kInt64:
    case kUint64:
      return FoldWordsOf<kUint64>(fold, words, count, weight);
    case kFloat16:
      return FoldWordsOf<kFloat16>(fold, words, count, weight);
    case kFloat64:
      return FoldWordsOf<kFloat64>(fold, words, count, weight);
    case kBfloat16:
      return FoldWordsOf<kBfloat16>(fold, words, count, weight);
    case kFloat8E4M3:
      return FoldWordsOf<kFloat8E4M3>(fold, words, count, weight);
    case kFloat8E5M2:
      return FoldWordsOf<kFloat8E5M2>(fold, words, count, weight);
#if !defined(__CUDA__) || defined(__HIP__)
    case kFloat8E4M3Fnuz:
      return FoldWordsOf<kFloat8E4M3Fnuz>(fold, words, count, weight);
    case kFloat8E5M2Fnuz:
      return FoldWordsOf<kFloat8E5M2Fnuz>(fold, words, count, weight);
#endif
    default:
      return FoldWordsOf<kFloat32>(fold, words, count, weight);
  }
}

}  // namespace rccl
