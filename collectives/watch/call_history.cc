#include "collectives/watch/call_history.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "collectives/call/health.h"

namespace rccl {

std::string PastCall::Describe() const {
  const Collective collective = signature.collective();
  // Its bytes are by pair.
  std::string text =
      collective == Collective::kAllToAllV ? Name(collective) : rccl::Describe(signature);
  if (IsCollective(collective)) return absl::StrCat("collective number ", mark, ", ", text);
  if (!IsMessage(collective)) return text;
  return absl::StrCat(text, collective == Collective::kSendTo ? " to rank " : " from rank ", mark);
}

std::vector<PastCall> CallHistory::Since(uint64_t first) const {
  const uint64_t count = Load(count_);
  std::vector<PastCall> calls;
  for (uint64_t i = std::max(first, count - std::min(count, kLength)); i < count; ++i) {
    const Entry& entry = entries_[i % kLength];
    calls.push_back({{Load(entry.size_bytes), Load(entry.kind)}, Load(entry.mark)});
  }
  return calls;
}

}  // namespace rccl
