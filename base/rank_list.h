// Many ranks in few words.
#pragma once

#include <span>
#include <string>

namespace rccl {

// "rank 2", "ranks 1, 4-7". `ranks` ascend. After 64 runs it ends in " and more".
std::string ListRanks(std::span<const int> ranks);

}  // namespace rccl
