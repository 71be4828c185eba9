#include "collectives/watch/standing.h"

#include "transport/control/team.h"
#include "transport/socket/wire.h"

namespace rccl {

static_assert(16 + CallHistory::kLength * sizeof(PastCall) <= kMaxRollCallBytes);

Standing Standing::Of(const CallHistory& history, bool waiting) {
  return {waiting, history.collectives(), history.LastBatch()};
}

std::string Standing::Encode() const {
  WireWriter writer;
  writer.Put(static_cast<uint32_t>(waiting));
  writer.Put(collectives);
  writer.Put(static_cast<uint32_t>(last_batch.size()));
  for (const PastCall& call : last_batch) writer.Put(call);
  return writer.Take();
}

std::optional<Standing> Standing::Decode(std::string_view bytes, int team_size) {
  WireReader reader(bytes);
  Standing standing;
  standing.waiting = reader.GetAtMost(1) != 0;
  standing.collectives = reader.Get<uint64_t>();
  standing.last_batch.resize(reader.GetAtMost(CallHistory::kLength));
  for (PastCall& call : standing.last_batch) {
    call = reader.Get<PastCall>();
    reader.Require(!IsMessage(call.signature.collective()) ||
                   call.mark < static_cast<uint64_t>(team_size));
  }
  if (!reader.done()) return std::nullopt;
  return standing;
}

}  // namespace rccl
