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
  if (!IsCollective(call.collective)) {
    const Wiring& wiring = engine().wiring();
    const bool sends = call.collective == Collective::kPutAndSignal;
    std::vector<uint64_t>& counts = signals.counts[sends ? kSend : kReceive];
    counts.resize(wiring.neighbours().size());
    counts[wiring.placement.local_index(call.root)] += sends ? 1 : call.count;
    if (sends && call.count != 0)
      signals.puts.push_back({call.input, call.output, call.size_bytes()});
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
  const Wiring& wiring = engine().wiring();
  const auto offer = [&](int neighbour, const Message& receive) -> std::optional<Message> {
    if (!wiring.registry->any() ||
        !Courier::Borrows(wiring.mail_layouts(), Queue::kNear, receive.size_bytes)) {
      return std::nullopt;
    }
    const auto registration = wiring.registry->Find({receive.data, receive.size_bytes});
    if (registration == nullptr) return std::nullopt;
    return Message{registration->AddressIn(neighbour, receive.data),
                   Message::kOffer | registration->guard()};
  };
  ASSIGN_OR_RETURN(bundle, Bundle::Of(messages, wiring.placement, communicator->rank(), offer));
  return absl::OkStatus();
}

}  // namespace rccl
