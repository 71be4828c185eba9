#include "collectives/communicator/share.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {

absl::Status Share::Add(const Call& call) {
  if (std::ranges::count(streams, call.stream) == 0) streams.push_back(call.stream);
  if (IsMessage(call.collective)) {
    if (messages.size() == kMaxMessages) {
      return absl::FailedPreconditionError(absl::StrCat("a group may have at most ", kMaxMessages,
                                                        " sends and receives on one communicator"));
    }
    messages.push_back(call);
    return absl::OkStatus();
  }
  PairCounts& pairs = collectives.emplace_back(call).pairs;
  if (call.collective != Collective::kAllToAllV) return absl::OkStatus();
  // The caller's arrays need not outlive its call.
  const size_t ranks = communicator->size();
  size_t* copy = pair_arrays.emplace_back(4 * ranks).data();
  for (const size_t** array :
       {&pairs.send_counts, &pairs.send_offsets, &pairs.receive_counts, &pairs.receive_offsets}) {
    std::copy_n(std::exchange(*array, copy), ranks, copy);
    copy += ranks;
  }
  return absl::OkStatus();
}

absl::Status Share::Seal() {
  RETURN_IF_ERROR(communicator->CheckUsable());
  if (messages.empty()) return absl::OkStatus();
  ASSIGN_OR_RETURN(bundle, Bundle::Of(messages, engine().wiring().placement, communicator->rank()));
  return absl::OkStatus();
}

}  // namespace rccl
