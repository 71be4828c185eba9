// What ranks must agree on about a call. Also compiled into kernels.
#pragma once

#include <cstdint>

#include "collectives/call/call.h"

namespace rccl {

// Two words of at most 56 bits, so that each fits in one whole store beside an 8-bit tag. The
// sequence number is implied: a rank compares its n-th signature with each peer's n-th.
struct Signature {
  static constexpr uint64_t kOnCopyEngines = uint64_t{1} << 52;  // A bit of `kind`.
  static constexpr int kAlgorithmShift = 53;

  uint64_t size_bytes = 0;  // In an all-to-all-v, of the one pair and direction.
  uint64_t kind = 0;

  static constexpr Signature Of(const Call& call) {
    uint64_t kind = static_cast<uint64_t>(call.collective);
    if (Reduces(call.collective)) {
      kind |= static_cast<uint64_t>(call.type) << 4 | static_cast<uint64_t>(call.op) << 8;
    }
    if (HasRoot(call.collective)) kind |= static_cast<uint64_t>(call.root) << 12;
    kind |= static_cast<uint64_t>(call.method.algorithm) << kAlgorithmShift;
    return {call.size_bytes(), kind | uint64_t{call.max_blocks} << 44};
  }

  static constexpr Signature OfMessage(bool sends, uint64_t size_bytes) {
    return {size_bytes,
            static_cast<uint64_t>(sends ? Collective::kSendTo : Collective::kReceiveFrom)};
  }

  static constexpr Signature OfWait() {
    return {0, static_cast<uint64_t>(Collective::kAwaitSignals)};
  }

  // A peer's words may hold any number, which the enums can carry and their names allow for.
  // NOLINTBEGIN(clang-analyzer-optin.core.EnumCastOutOfRange)
  constexpr Collective collective() const { return static_cast<Collective>(kind & 15); }
  constexpr DataType type() const { return static_cast<DataType>(kind >> 4 & 15); }
  constexpr ReduceOp op() const { return static_cast<ReduceOp>(kind >> 8 & 15); }
  constexpr Algorithm algorithm() const {
    return static_cast<Algorithm>(kind >> kAlgorithmShift & 3);
  }
  // NOLINTEND(clang-analyzer-optin.core.EnumCastOutOfRange)
  constexpr uint64_t root() const { return kind >> 12 & UINT32_MAX; }
  constexpr uint64_t max_blocks() const { return kind >> 44 & UINT8_MAX; }

  friend constexpr bool operator==(const Signature&, const Signature&) = default;
};

}  // namespace rccl
