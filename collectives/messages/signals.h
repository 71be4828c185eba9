// One rank's one-sided calls of one group, within its host.
//
// Each ordered pair of a host's ranks has a count of signals in the receiver's mail. The sender
// stores how many it has sent so far, and the receiver waits until that is as many as it has asked
// for so far.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "collectives/schedule/plan.h"

namespace rccl {

struct Signals {
  struct Put {
    const std::byte* from;
    std::byte* to;
    size_t size_bytes;
  };

  bool Has(Direction direction) const { return !counts[direction].empty(); }

  std::vector<Put> puts;  // They precede all the signals that are sent.
  // To send and to await, by Direction and then by neighbour. Empty if there are none.
  std::vector<uint64_t> counts[2];
};

}  // namespace rccl
