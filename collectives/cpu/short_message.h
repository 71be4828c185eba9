// A send or a receive between two CPU ranks of a host that fits in their mail.
#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "collectives/call/call.h"
#include "collectives/schedule/plan.h"

namespace rccl {

// Making and copying a Call would take longer than the message does.
struct ShortMessage {
  Call ToCall() const {
    return {.collective = direction == kSend ? Collective::kSendTo : Collective::kReceiveFrom,
            .root = peer,
            .input = data,
            .output = data,
            .count = size_bytes};
  }

  std::byte* data;
  uint64_t size_bytes;
  int peer;
  Direction direction;
};

inline constexpr size_t kMostShortMessages = 16;
using ShortMessages = absl::InlinedVector<ShortMessage, kMostShortMessages>;

}  // namespace rccl
