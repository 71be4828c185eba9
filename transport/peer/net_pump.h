// Makes ranks of other hosts look like neighbours.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "memmgr/ledger.h"
#include "transport/control/team.h"
#include "transport/net/net.h"
#include "transport/peer/landing.h"
#include "transport/peer/net_connections.h"
#include "transport/peer/region.h"
#include "transport/tags.h"

namespace rccl {

// Holds a fixed number of ports in host memory and plays the peer on each, knowing nothing of the
// plans. An executor addresses each message in its header, and asks for each message that it wants
// through RegionLayout::Expectation, so a port serves any rank and memory does not grow with the
// job. A port's lane may turn to another rank once its sends have been credited.
//
// With NetAddress::kOneSided, sends go to the peer's Landing, and a receive is empty and takes one
// signal from this rank's.
//
// Connections are made on first use. Nothing blocks. Not thread-safe, but see
// has_independent_sides.
class NetPump {
 public:
  using RankTest = NetConnections::RankTest;
  struct Options {
    RegionLayout layout;
    int port_count = 1;
    uint32_t first_tag = kNetHandleTag;  // Of its letters: a team's pumps need different ones.
    // Whether the two sides share connections, if the network can. The same on all ranks.
    bool two_way = false;
    RankTest departed;
    RankTest withdrawn;
    Landing* landing = nullptr;  // Borrowed, for one-sided receives.
    // How long a departed rank's TCP connection may bring neither data nor its end.
    absl::Duration peer_timeout = absl::Minutes(2);
  };

  // `team` must outlive the last Poll.
  static absl::StatusOr<std::unique_ptr<NetPump>> Create(Team& team, NetChoice nets, Ledger& ledger,
                                                         Options options);

  // Addresses are the device's.
  const std::vector<Port>& ports() const { return ports_; }

  // A part of a message that is not at `offset` in its slot but in `memory`, which stays until the
  // message is credited or has arrived.
  struct Detour {
    uint32_t offset;
    std::span<std::byte> memory;
  };
  // For lane 0, by the thread that polls, before it next does. A message's detours come in the
  // order of their offsets; a repeat is ignored.
  void DivertSend(int port, uint64_t message, const Detour& detour) {
    ChannelOf(port).send_detours[message % layout_.depth].Add(message, detour);
  }
  void DivertReceive(int port, uint64_t message, const Detour& detour) {
    ChannelOf(port).receive_detours.Add(message, detour);
  }

  enum class Activity : uint8_t { kIdle, kWaiting, kProgressed };
  enum class Side : uint8_t { kSends, kReceives, kBoth };
  // Whether two threads may each poll one side.
  bool has_independent_sides() const { return !packs_ && !options_.two_way; }
  // After an error the pump is of no more use. If the peer has withdrawn, it is kCancelled
  // with the peer's name.
  absl::StatusOr<Activity> Poll(Side side = Side::kBoth);
  // Closes the connections, so that peers need not wait until the memory can be freed.
  void HangUp() {
    channels_.clear();
    connections_.reset();
  }

 private:
  using Pieces = std::vector<std::span<std::byte>>;

  struct Detours {
    void Add(uint64_t of_message, const Detour& detour);
    std::span<const Detour> Of(uint64_t wanted) const {
      return {list.data(), wanted == message ? list.size() : 0};
    }

    uint64_t message = 0;
    std::vector<Detour> list;
  };

  // What keeps one direction of a channel from going on, and for how long it may.
  struct Trouble {
    absl::Status error;
    absl::Time give_up = absl::InfiniteFuture();
  };

  // One lane of one port.
  struct Channel {
    Port port;  // In host addresses.
    uint32_t lane = 0;
    uint64_t sends_posted = 0;
    uint64_t sends_done = 0;
    size_t packed_bytes = 0;  // Of the next send, once it has been packed.
    uint64_t receives_done = 0;
    int send_peer = -1;  // As in a NetAddress.
    int receive_peer = -1;
    uint32_t receive_offset = 0;
    NetSender* sender = nullptr;
    NetReceiver* receiver = nullptr;         // Not null while a receive is posted.
    Trouble troubles[2] = {};                // Of sends, and of receives.
    std::vector<Detours> send_detours = {};  // By slot.
    Detours receive_detours = {};
  };

  NetPump(Team& team, bool packs, Options options)
      : team_(team), packs_(packs), options_(std::move(options)) {}

  Channel& ChannelOf(int port) { return channels_[size_t{layout_.lanes} * port]; }
  // Names the peer in an error, and gives up on one that has gone.
  absl::StatusOr<Activity> Judge(const absl::StatusOr<Activity>& activity, int address,
                                 Trouble& trouble) const;
  // Sets `pieces` to a header and the bytes of its slot from `begin` to `end`.
  void Gather(SlotHeader* header, uint32_t begin, uint32_t end, std::span<const Detour> detours,
              Pieces& pieces) const;
  // Likewise sets `room_`, for the channel's next receive.
  void GatherRoom(Channel& channel, SlotHeader* header);
  absl::StatusOr<Activity> PollSends(Channel& channel);
  absl::StatusOr<Activity> PollReceives(Channel& channel);

  Team& team_;
  // If so, a message goes as one piece from the beginning of its slot, and its detours are copied.
  const bool packs_;
  const Options options_;
  const RegionLayout& layout_ = options_.layout;
  Block memory_;
  std::vector<Port> ports_;
  std::vector<Channel> channels_;
  std::unique_ptr<NetConnections> connections_;
  Pieces message_;
  Pieces room_;
};

}  // namespace rccl
