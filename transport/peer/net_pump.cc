#include "transport/peer/net_pump.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "transport/peer/flags.h"

namespace rccl {
namespace {

// News of a departure or a withdrawal may overtake the rank's last connection and data.
constexpr absl::Duration kDepartureGrace = absl::Milliseconds(300);

// A message on the wire is its slot without the sequence number, which each side keeps for itself.
std::span<std::byte> Wire(const RegionLayout& layout, SlotHeader* header, uint64_t data_bytes) {
  constexpr size_t kSkipped = sizeof header->sequence;
  return {reinterpret_cast<std::byte*>(header) + kSkipped,
          layout.header_bytes - kSkipped + data_bytes};
}

}  // namespace

absl::StatusOr<std::unique_ptr<NetPump>> NetPump::Create(Team& team, std::unique_ptr<Net> net,
                                                         Ledger& ledger, Options options) {
  const RegionLayout layout = options.layout;
  const int port_count = options.port_count;
  std::unique_ptr<NetPump> pump(new NetPump(team, std::move(net), std::move(options)));
  const size_t region_bytes = layout.size_bytes();
  ASSIGN_OR_RETURN(pump->memory_, ledger.Allocate(2 * region_bytes * port_count, MemoryKind::kHost,
                                                  Lifetime::kPersistent));
  for (int port = 0; port < port_count; ++port) {
    const auto at = [&](std::byte* base) {
      std::byte* in = base + 2 * region_bytes * port;
      return Port{.in = in, .out = in + region_bytes};
    };
    pump->ports_.push_back(at(pump->memory_.data()));
    for (uint32_t lane = 0; lane < layout.lanes; ++lane) {
      pump->channels_.push_back({.port = at(pump->memory_.host_data()), .lane = lane});
    }
  }
  return pump;
}

absl::StatusOr<NetPump::Activity> NetPump::Poll() {
  Activity most = Activity::kIdle;
  for (Channel& channel : channels_) {
    const absl::StatusOr<Activity> activity = PollChannel(channel);
    if (activity.ok()) {
      most = std::max(most, *activity);
    } else if (options_.withdrawn(channel.peer)) {
      return absl::CancelledError(team_.Describe(channel.peer));
    } else {
      return WithContext(activity.status(),
                         absl::StrCat("the connection of rank ", team_.rank(), " with ",
                                      team_.Describe(channel.peer), " failed"));
    }
  }
  return most;
}

absl::StatusOr<NetPump::Activity> NetPump::PollChannel(Channel& channel) {
  ASSIGN_OR_RETURN(const Activity sends, PollSends(channel));
  ASSIGN_OR_RETURN(const Activity receives, PollReceives(channel));
  const Activity most = std::max(sends, receives);
  if (most != Activity::kWaiting || !options_.withdrawn(channel.peer)) {
    channel.give_up = absl::InfiniteFuture();
    return most;
  }
  channel.give_up = std::min(channel.give_up, absl::Now() + kDepartureGrace);
  if (absl::Now() >= channel.give_up) return absl::CancelledError();
  return most;
}

absl::StatusOr<NetPump::Activity> NetPump::PollSends(Channel& channel) {
  Activity activity = Activity::kIdle;
  SlotHeader* header = layout_.Header(channel.port.out, channel.lane, channel.sends_posted);
  if (Acquire(&header->sequence) == channel.sends_posted + 1) {
    channel.peer = NetAddress::Peer(header->extra);
    ASSIGN_OR_RETURN(channel.sender, SenderTo(channel.peer, channel.lane));
    if (channel.sender == nullptr) return Activity::kWaiting;
    ASSIGN_OR_RETURN(const bool posted, channel.sender->Post(Wire(
                                            layout_, header, NetAddress::Number(header->extra))));
    if (posted) {
      ++channel.sends_posted;
      activity = Activity::kProgressed;
    }
  }
  while (channel.sends_done < channel.sends_posted) {
    ASSIGN_OR_RETURN(const bool done, channel.sender->Test());
    if (!done) return std::max(activity, Activity::kWaiting);
    Release(RegionLayout::Credit(channel.port.in, channel.lane), ++channel.sends_done);
    activity = Activity::kProgressed;
  }
  return activity;
}

absl::StatusOr<NetPump::Activity> NetPump::PollReceives(Channel& channel) {
  SlotHeader* header = layout_.Header(channel.port.in, channel.lane, channel.receives_done);
  if (channel.receiver == nullptr) {
    const uint64_t wanted = Acquire(RegionLayout::Expectation(channel.port.out, channel.lane));
    if (NetAddress::Number(wanted) == NetAddress::Number(channel.receives_done)) {
      return Activity::kIdle;
    }
    channel.peer = NetAddress::Peer(wanted);
    ASSIGN_OR_RETURN(NetReceiver* const receiver, ReceiverFrom(channel.peer, channel.lane));
    if (receiver == nullptr) return Activity::kWaiting;
    ASSIGN_OR_RETURN(const bool posted, receiver->Post(Wire(layout_, header, layout_.slot_bytes)));
    if (!posted) return Activity::kWaiting;
    channel.receiver = receiver;
  }
  ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, channel.receiver->Test());
  if (!size_bytes) return Activity::kWaiting;
  if (*size_bytes != Wire(layout_, header, NetAddress::Number(header->extra)).size()) {
    return absl::UnavailableError("a message is not as long as its header says");
  }
  channel.receiver = nullptr;
  Release(&header->sequence, ++channel.receives_done);
  return Activity::kProgressed;
}

absl::StatusOr<NetSender*> NetPump::SenderTo(int peer, uint32_t lane) {
  Connections& connections = connections_[{peer, lane}];
  if (connections.sender != nullptr) return connections.sender.get();
  if (connections.connector == nullptr) {
    const absl::StatusOr<Letter> letter =
        team_.Receive(peer, options_.first_tag + lane, {.deadline = absl::InfinitePast()});
    if (absl::IsDeadlineExceeded(letter.status())) return nullptr;
    RETURN_IF_ERROR(letter.status());
    NetHandle handle;
    if (letter->bytes.size() != handle.size()) return absl::UnavailableError("malformed address");
    std::memcpy(handle.data(), letter->bytes.data(), handle.size());
    ASSIGN_OR_RETURN(connections.connector, net_->Connect(handle));
  }
  ASSIGN_OR_RETURN(connections.sender, connections.connector->Finish());
  if (connections.sender != nullptr) connections.connector.reset();
  return connections.sender.get();
}

absl::StatusOr<NetReceiver*> NetPump::ReceiverFrom(int peer, uint32_t lane) {
  Connections& connections = connections_[{peer, lane}];
  if (connections.receiver != nullptr) return connections.receiver.get();
  if (connections.listener == nullptr) {
    ASSIGN_OR_RETURN(connections.listener, net_->Listen());
    const NetHandle& handle = connections.listener->handle();
    RETURN_IF_ERROR(
        team_.Send(peer, options_.first_tag + lane,
                   {{reinterpret_cast<const char*>(handle.data()), handle.size()}, {}}));
  }
  ASSIGN_OR_RETURN(connections.receiver, connections.listener->Accept());
  if (connections.receiver != nullptr) {
    connections.listener.reset();
  } else if (options_.departed(peer)) {
    connections.give_up = std::min(connections.give_up, absl::Now() + kDepartureGrace);
    if (absl::Now() >= connections.give_up) return absl::UnavailableError("it has died or left");
  }
  return connections.receiver.get();
}

}  // namespace rccl
