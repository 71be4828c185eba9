// Bounds every wait of a process, without a thread or a descriptor that would be counted.
#pragma once

#include <string_view>

namespace rccl::life_cycle {

// Unless it is called again within `seconds`, the process says that `step` took too long and exits
// with status 1. Takes over SIGALRM. For one thread only.
void Watch(std::string_view step, int seconds);

}  // namespace rccl::life_cycle
