// How a rank stands: its answer to a roll call.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/watch/call_history.h"

namespace rccl {

struct Standing {
  static Standing Of(const CallHistory& history, bool waiting);

  std::string Encode() const;
  // Nothing if it is malformed.
  static std::optional<Standing> Decode(std::string_view bytes, int team_size);

  bool waiting = false;  // For a peer.
  uint64_t collectives = 0;
  std::vector<PastCall> last_batch = {};
};

}  // namespace rccl
