#include "collectives/communicator/share.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

// See landing.h.
absl::Status AddFarSignals(const Call& call, Share& share) {
  const int peer = call.root | NetAddress::kOneSided;
  const bool sends = call.collective == Collective::kPutAndSignal;
  std::vector<Call>& messages = sends ? share.far_puts : share.far_waits;
  if (messages.size() + (sends ? 2 : call.count) > kMaxMessages) {
    return absl::FailedPreconditionError(
        absl::StrCat("on one communicator a group may send at most ", kMaxMessages / 2,
                     " signals to other hosts, and wait for at most ", kMaxMessages, " from them"));
  }
  if (!sends) {
    messages.insert(messages.end(), call.count,
                    {.collective = Collective::kReceiveFrom, .root = peer});
    return absl::OkStatus();
  }
  messages.push_back({.collective = Collective::kSendTo, .root = peer, .input = call.output});
  messages.push_back({.collective = Collective::kSendTo,
                      .root = peer,
                      .input = call.input,
                      .count = call.size_bytes()});
  return absl::OkStatus();
}

}  // namespace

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
    if (!wiring.IsNeighbour(call.root)) return AddFarSignals(call, *this);
    const bool sends = call.collective == Collective::kPutAndSignal;
    std::vector<uint64_t>& counts = signals.counts[sends ? kSend : kReceive];
    counts.resize(wiring.neighbours().size());
    counts[wiring.placement.local_index(call.root)] += sends ? 1 : call.count;
    if (sends && call.count != 0) {
      signals.puts.push_back({call.input, call.output, call.size_bytes()});
    }
    return absl::OkStatus();
  }
  Call pass = call;
  if (call.collective == Collective::kAllToAllV) {
    // The caller's arrays need not outlive its call.
    PairCounts& pairs = pass.pairs;
    const size_t ranks = communicator->size();
    size_t* copy = pair_arrays.emplace_back(4 * ranks).data();
    for (const size_t** array :
         {&pairs.send_counts, &pairs.send_offsets, &pairs.receive_counts, &pairs.receive_offsets}) {
      std::copy_n(std::exchange(*array, copy), ranks, copy);
      copy += ranks;
    }
  }
  for (; pass.method.pass < pass.method.passes; ++pass.method.pass) {
    collectives.push_back(pass);
    pass.launch_event = nullptr;
  }
  return absl::OkStatus();
}

absl::Status Share::Seal() {
  RETURN_IF_ERROR(communicator->CheckUsable());
  const Wiring& wiring = engine().wiring();
  const auto offer = [&](int neighbour, const Message& receive) -> std::optional<Message> {
    if (!wiring.registry->any() || receive.size_bytes <= wiring.geometry.near_mail.slot_bytes) {
      return std::nullopt;
    }
    const auto registration = wiring.registry->Find({receive.data, receive.size_bytes});
    if (registration == nullptr) return std::nullopt;
    return Message{registration->AddressIn(neighbour, receive.data),
                   Message::kOffer | registration->guard()};
  };
  const uint64_t ended_registrations = wiring.registry->ended_count();
  for (std::vector<Call>* calls : {&far_puts, &messages, &far_waits}) {
    if (calls->empty()) continue;
    RETURN_IF_ERROR(Bundle::Append(*calls, wiring.placement, wiring.rank, offer, bundles));
  }
  for (Bundle& bundle : bundles) bundle.ended_registrations = ended_registrations;
  return absl::OkStatus();
}

void Share::Clear() {
  constexpr size_t kMostKept = 256;
  const auto clear = [](auto&... lists) {
    ((lists.capacity() > kMostKept ? void(std::exchange(lists, {})) : lists.clear()), ...);
  };
  communicator.reset();
  clear(streams, collectives, pair_arrays, messages, far_puts, far_waits, bundles, signals.puts,
        signals.counts[kSend], signals.counts[kReceive]);
}

void Share::NoteInHistory() const {
  CallHistory& history = engine().history();
  history.BeginBatch();
  for (const Call& call : collectives) {
    if (call.method.pass == 0) history.Add(call);
  }
  for (const Call& call : messages) history.Add(call);
  if (signals.Has(kReceive) || !far_waits.empty()) {
    history.Add({.collective = Collective::kAwaitSignals});
  }
}

absl::StatusOr<double> Share::Microseconds() const {
  ASSIGN_OR_RETURN(const CostModel model, engine().Model(communicator->request()));
  std::vector<Call> transfers = messages;
  transfers.insert(transfers.end(), far_puts.begin(), far_puts.end());
  for (const Signals::Put& put : signals.puts) {
    transfers.push_back(
        {.collective = Collective::kSendTo, .root = communicator->rank(), .count = put.size_bytes});
  }
  double sum = model.Microseconds(transfers, communicator->rank());
  for (const Call& call : collectives) sum += call.method.pass == 0 ? model.Microseconds(call) : 0;
  return sum;
}

}  // namespace rccl
