// How much of a rank's work needed no staging.
#pragma once

#include <cstdint>

namespace rccl {

struct Tally {
  uint64_t direct_calls = 0;
  uint64_t direct_receives = 0;
  uint64_t copy_engine_calls = 0;  // As issued: the host does not see replays.
};

}  // namespace rccl
