// The argument of the kernel in crowd.hip.
#pragma once

#include <cstdint>

namespace rccl::test {

// Each block sets its word of `started`, and all its threads stay until `*gate` is not 0.
struct CrowdArgument {
  const uint64_t* gate;
  uint64_t* started;
};

}  // namespace rccl::test
