#include "transport/peer/net_pump.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "transport/net/pieces.h"
#include "transport/peer/flags.h"

namespace rccl {
namespace {

// A rank that fails or withdraws hangs up, and that may overtake the news of why.
constexpr absl::Duration kNewsGrace = absl::Milliseconds(100);
// For a network that does not tell of a peer's end: how long its last data may take.
constexpr absl::Duration kSilenceGrace = absl::Seconds(2);

std::span<std::byte> OnTheWire(const RegionLayout& layout, SlotHeader* header) {
  return {reinterpret_cast<std::byte*>(header->signature), layout.wire_header_bytes()};
}

}  // namespace

absl::StatusOr<std::unique_ptr<NetPump>> NetPump::Create(Team& team, NetChoice nets, Ledger& ledger,
                                                         Options options) {
  const RegionLayout layout = options.layout;
  const int port_count = options.port_count;
  const Net& net = nets(team.rank(), 0);
  std::unique_ptr<NetPump> pump(new NetPump(team, net.needs_registration(), std::move(options)));
  const size_t region_bytes = layout.size_bytes();
  ASSIGN_OR_RETURN(pump->memory_, ledger.Allocate(2 * region_bytes * port_count, MemoryKind::kHost,
                                                  Lifetime::kPersistent));
  pump->connections_ = std::make_unique<NetConnections>(
      team, std::move(nets),
      NetConnections::Options{.first_tag = pump->options_.first_tag,
                              .two_way = pump->options_.two_way && net.is_two_way(),
                              .departed = pump->options_.departed,
                              .memory = {pump->memory_.host_data(), pump->memory_.size_bytes()}});
  for (int port = 0; port < port_count; ++port) {
    const auto at = [&](std::byte* base) {
      std::byte* in = base + 2 * region_bytes * port;
      return Port{.in = in, .out = in + region_bytes};
    };
    pump->ports_.push_back(at(pump->memory_.data()));
    for (uint32_t lane = 0; lane < layout.lanes; ++lane) {
      pump->channels_.push_back({.port = at(pump->memory_.host_data()),
                                 .lane = lane,
                                 .send_detours = std::vector<Detours>(layout.depth)});
    }
  }
  return pump;
}

void NetPump::Detours::Add(uint64_t of_message, const Detour& detour) {
  if (std::exchange(message, of_message) != of_message) list.clear();
  if (list.empty() || list.back().offset < detour.offset) list.push_back(detour);
}

absl::StatusOr<NetPump::Activity> NetPump::Poll(Side side) {
  Activity most = Activity::kIdle;
  // All sends first: a receive may keep the thread busy, and peers wait for these.
  for (const bool sends : {true, false}) {
    if (side == (sends ? Side::kReceives : Side::kSends)) continue;
    for (Channel& channel : channels_) {
      Trouble& trouble = channel.troubles[sends ? 0 : 1];
      const absl::StatusOr<Activity> polled = !trouble.error.ok() ? trouble.error
                                              : sends             ? PollSends(channel)
                                                                  : PollReceives(channel);
      if (polled.ok() && *polled == Activity::kIdle) continue;
      ASSIGN_OR_RETURN(const Activity activity,
                       Judge(polled, sends ? channel.send_peer : channel.receive_peer, trouble));
      most = std::max(most, activity);
    }
  }
  return most;
}

absl::StatusOr<NetPump::Activity> NetPump::Judge(const absl::StatusOr<Activity>& activity,
                                                 int address, Trouble& trouble) const {
  const int peer = NetAddress::RankOf(address);
  const bool withdrawn = options_.withdrawn(peer);
  const bool gone = withdrawn || options_.departed(peer);
  if (activity.ok() && (*activity != Activity::kWaiting || !gone)) {
    trouble.give_up = absl::InfiniteFuture();
    return activity;
  }
  trouble.error = activity.status();
  const absl::Time now = absl::Now();
  const absl::Duration grace = !activity.ok() ? kNewsGrace
                               : withdrawn    ? kDepartureGrace
                               : packs_       ? kSilenceGrace
                                              : options_.peer_timeout;
  trouble.give_up = std::min(trouble.give_up, now + grace);
  if (now < trouble.give_up && (activity.ok() || !withdrawn)) return Activity::kWaiting;
  if (withdrawn) return absl::CancelledError(team_.Describe(peer));
  return WithContext(activity.ok() ? absl::UnavailableError(kDeparted) : activity.status(),
                     absl::StrCat("the connection of rank ", team_.rank(), " with ",
                                  team_.Describe(peer), " failed"));
}

void NetPump::Gather(SlotHeader* header, uint32_t begin, uint32_t end,
                     std::span<const Detour> detours, Pieces& pieces) const {
  std::byte* const data = reinterpret_cast<std::byte*>(header) + layout_.header_bytes;
  pieces.assign({OnTheWire(layout_, header)});
  for (const Detour& detour : detours) {
    if (begin < detour.offset) pieces.emplace_back(data + begin, data + detour.offset);
    pieces.push_back(detour.memory);
    begin = detour.offset + detour.memory.size();
  }
  if (begin < end) pieces.emplace_back(data + begin, data + end);
}

void NetPump::GatherRoom(Channel& channel, SlotHeader* header) {
  const uint32_t begin = channel.receive_offset;
  Gather(header, begin, layout_.slot_bytes, channel.receive_detours.Of(channel.receives_done),
         room_);
  // Room for a whole slot, so that a peer in another call is found out by its signature.
  room_.emplace_back(layout_.Data(channel.port.in, channel.lane, channel.receives_done), begin);
}

absl::StatusOr<NetPump::Activity> NetPump::PollSends(Channel& channel) {
  Activity activity = Activity::kIdle;
  const uint64_t message = channel.sends_posted;
  SlotHeader* header = layout_.Header(channel.port.out, channel.lane, message);
  if (Acquire(&header->sequence) == message + 1) {
    channel.send_peer = NetAddress::Peer(header->extra);
    ASSIGN_OR_RETURN(channel.sender, connections_->SenderTo(channel.send_peer, channel.lane));
    if (channel.sender == nullptr) return Activity::kWaiting;
    std::byte* const wire = OnTheWire(layout_, header).data();
    if (channel.packed_bytes == 0) {
      const uint32_t begin = NetAddress::Offset(header->extra);
      Gather(header, begin, begin + NetAddress::Number(header->extra),
             channel.send_detours[message % layout_.depth].Of(message), message_);
      if (packs_) {
        Pack(message_, wire);
        channel.packed_bytes = SizeOf(message_);
      }
    }
    if (packs_) message_.assign({{wire, channel.packed_bytes}});
    ASSIGN_OR_RETURN(const bool posted, channel.sender->Post(message_));
    if (posted) {
      ++channel.sends_posted;
      channel.packed_bytes = 0;
    }
    activity = posted ? Activity::kProgressed : Activity::kWaiting;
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
    channel.receive_peer = NetAddress::Peer(wanted);
    if (const int peer = NetAddress::RankOf(channel.receive_peer); peer != channel.receive_peer) {
      ASSIGN_OR_RETURN(const bool come,
                       options_.landing->TakeSignal(peer, options_.departed(peer)));
      if (!come) return Activity::kWaiting;
      header->signature[0] = 0;
      Release(&header->sequence, ++channel.receives_done);
      return Activity::kProgressed;
    }
    ASSIGN_OR_RETURN(NetReceiver* const receiver,
                     connections_->ReceiverFrom(channel.receive_peer, channel.lane));
    if (receiver == nullptr) return Activity::kWaiting;
    channel.receive_offset = NetAddress::Offset(wanted);
    GatherRoom(channel, header);
    if (packs_) room_.assign({{room_[0].data(), SizeOf(room_)}});
    ASSIGN_OR_RETURN(const bool posted, receiver->Post(room_));
    if (!posted) return Activity::kWaiting;
    channel.receiver = receiver;
  }
  ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, channel.receiver->Test());
  if (!size_bytes) return Activity::kWaiting;
  if (*size_bytes != OnTheWire(layout_, header).size() + NetAddress::Number(header->extra)) {
    return absl::UnavailableError("a message is not as long as its header says");
  }
  if (packs_) {
    GatherRoom(channel, header);
    Unpack({room_[0].data(), *size_bytes}, room_);
  }
  channel.receiver = nullptr;
  Release(&header->sequence, ++channel.receives_done);
  return Activity::kProgressed;
}

}  // namespace rccl
