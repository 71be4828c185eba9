// How a call's operator becomes the folds of the reduction tree. Also compiled into kernels.
#pragma once

#include <cstdint>

#include "collectives/call/call.h"
#include "collectives/reduce/fold.h"
#include "collectives/reduce/formats.h"

namespace rccl {

// The weight that leaves a value of `type` as it is.
constexpr uint64_t UnitWeight(DataType type) {
  if (IsInteger(type)) return 1;
  return type == DataType::kFloat64 ? __builtin_bit_cast(uint64_t, 1.0)
                                    : __builtin_bit_cast(uint32_t, 1.0F);
}

// The weight that `scalar` stands for. It may read the scalar's address.
constexpr uint64_t WeightOf(const Scalar& scalar, DataType type) {
  uint64_t bits = scalar.bits;
  if (scalar.address != nullptr) {
    bits = 0;
    for (uint32_t i = 0; i < SizeBytes(type); ++i) {
      bits |= uint64_t{static_cast<const uint8_t*>(scalar.address)[i]} << (8 * i);
    }
  }
  return WidenBits(type, bits);
}

// 1/`ranks` in the wide type of a float `type`, rounded to nearest. Integer arithmetic, so that the
// caller's rounding mode does not matter.
constexpr uint64_t ReciprocalWeight(DataType type, uint32_t ranks) {
  const bool is_double = type == DataType::kFloat64;
  const int fraction_bits = is_double ? 52 : 23;
  const int bias = is_double ? 1023 : 127;
  const int shift = ranks == 1 ? 0 : 32 - __builtin_clz(ranks - 1);
  // In [2^fraction_bits, 2^(fraction_bits + 1)), and never a tie.
  const auto significand = static_cast<uint64_t>(
      ((static_cast<__uint128_t>(1) << (fraction_bits + shift)) + ranks / 2) / ranks);
  return (static_cast<uint64_t>(bias - shift - 1) << fraction_bits) + significand;
}

// Whether a lowest fold of a single rank changes what its parent makes of it. Canonical NaNs do not
// count, since the parent's result has those anyway.
constexpr bool AltersLoneValues(const Call& call) {
  return call.op == ReduceOp::kPreMulSum ||
         (call.op == ReduceOp::kAverage && !IsInteger(call.type)) ||
         call.type == DataType::kFloat8E5M2;  // Its infinities saturate.
}

// Whether every order of a reduction gives the same bits.
constexpr bool IsExact(const Call& call) {
  return IsInteger(call.type) || call.op == ReduceOp::kMax || call.op == ReduceOp::kMin;
}

struct Arithmetic {
  DataType type = DataType::kUint8;
  FoldOp op = FoldOp::kSum;  // Never kWeightedSum: see `weighted`.
  // The tree's lowest folds multiply each rank's elements by `weight`, or by that rank's scalar.
  bool weighted = false;
  bool weights_by_rank = false;
  uint32_t divisor = 1;  // For the topmost fold.
  uint64_t weight = 0;

  static constexpr Arithmetic Of(const Call& call, int ranks) {
    Arithmetic result{.type = call.type, .weight = UnitWeight(call.type)};
    if (call.op <= ReduceOp::kMin) {
      result.op = static_cast<FoldOp>(call.op);
    } else if (call.op == ReduceOp::kPreMulSum) {
      result.weighted = result.weights_by_rank = true;
    } else if (IsInteger(call.type)) {
      result.divisor = ranks;
    } else {
      result.weighted = true;
      result.weight = ReciprocalWeight(call.type, ranks);
    }
    return result;
  }

  // What combines the result with a bias.
  constexpr Fold BiasFold() const { return FoldAt(false, false); }

  constexpr Fold FoldAt(bool lowest, bool topmost) const {
    return {type, lowest && weighted ? FoldOp::kWeightedSum : op, topmost ? divisor : 1};
  }
};

}  // namespace rccl
