#include "transport/peer/net_connections.h"

#include <algorithm>
#include <cstring>

#include "absl/time/clock.h"
#include "base/status.h"
#include "transport/peer/region.h"
#include "transport/tags.h"

namespace rccl {

absl::StatusOr<NetSender*> NetConnections::SenderTo(int peer, uint32_t lane) {
  const Outflow& flow = outflows_[{peer, lane}];
  if (flow.sender == nullptr) {
    RETURN_IF_ERROR(IsTwoWay(peer) && team_.rank() < peer ? Listen(peer, lane) : Call(peer, lane));
  }
  return flow.sender.get();
}

absl::StatusOr<NetReceiver*> NetConnections::ReceiverFrom(int peer, uint32_t lane) {
  const Inflow& flow = inflows_[{peer, lane}];
  if (flow.receiver == nullptr) {
    RETURN_IF_ERROR(IsTwoWay(peer) && team_.rank() > peer ? Call(peer, lane) : Listen(peer, lane));
  }
  return flow.receiver.get();
}

bool NetConnections::IsTwoWay(int peer) const {
  return options_.two_way && NetAddress::RankOf(peer) == peer;
}

absl::Status NetConnections::Call(int peer, uint32_t lane) {
  Outflow& flow = outflows_[{peer, lane}];
  if (flow.connector == nullptr) {
    const int rank = NetAddress::RankOf(peer);
    const bool one_sided = rank != peer;
    if (one_sided && !std::exchange(flow.requested, true)) {
      RETURN_IF_ERROR(team_.Send(rank, kPutRequestTag, {}));
    }
    const absl::StatusOr<Letter> letter =
        team_.Receive(rank, one_sided ? kPutHandleTag : options_.first_tag + lane,
                      {.deadline = absl::InfinitePast()});
    if (absl::IsDeadlineExceeded(letter.status())) return absl::OkStatus();
    RETURN_IF_ERROR(letter.status());
    NetHandle handle;
    if (letter->bytes.size() != handle.size()) return absl::UnavailableError("it could not listen");
    std::memcpy(handle.data(), letter->bytes.data(), handle.size());
    ASSIGN_OR_RETURN(flow.connector, nets_(rank, lane).Connect(handle));
  }
  ASSIGN_OR_RETURN(flow.sender, flow.connector->Finish());
  if (flow.sender == nullptr) return absl::OkStatus();
  flow.connector.reset();
  if (IsTwoWay(peer)) inflows_[{peer, lane}].receiver = flow.sender->Reverse();
  return flow.sender->Register(options_.memory);
}

absl::Status NetConnections::Listen(int peer, uint32_t lane) {
  Inflow& flow = inflows_[{peer, lane}];
  if (flow.listener == nullptr) {
    ASSIGN_OR_RETURN(flow.listener, nets_(peer, lane).Listen());
    const NetHandle& handle = flow.listener->handle();
    RETURN_IF_ERROR(
        team_.Send(peer, options_.first_tag + lane,
                   {{reinterpret_cast<const char*>(handle.data()), handle.size()}, {}}));
  }
  ASSIGN_OR_RETURN(flow.receiver, flow.listener->Accept());
  if (flow.receiver != nullptr) {
    flow.listener.reset();
    if (IsTwoWay(peer)) outflows_[{peer, lane}].sender = flow.receiver->Reverse();
    return flow.receiver->Register(options_.memory);
  }
  if (!options_.departed(peer)) return absl::OkStatus();
  flow.give_up = std::min(flow.give_up, absl::Now() + kDepartureGrace);
  return absl::Now() < flow.give_up ? absl::OkStatus() : absl::UnavailableError(kDeparted);
}

}  // namespace rccl
