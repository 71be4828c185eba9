// The tags of the letters that the transports send through a team.
#pragma once

#include <cstdint>

namespace rccl {

inline constexpr uint32_t kArenaHandleTag = 1;
inline constexpr uint32_t kLendingTag = 2;
// A rank asks another host's for a connection for puts, and gets its handle.
inline constexpr uint32_t kPutRequestTag = 3;
inline constexpr uint32_t kPutHandleTag = 4;
// Of the pumps for collectives, and for sends and receives. Plus the lane.
inline constexpr uint32_t kNetHandleTag = 256;
inline constexpr uint32_t kMailHandleTag = 512;

}  // namespace rccl
