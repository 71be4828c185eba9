// A pump's connections with ranks of other hosts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transport/control/team.h"
#include "transport/net/net.h"

namespace rccl {

// News of a departure or a withdrawal may overtake the rank's last connection and data.
inline constexpr absl::Duration kDepartureGrace = absl::Milliseconds(300);
inline constexpr std::string_view kDeparted = "it has died or left";

// Makes each on first use: one end listens and sends its handle in a letter, and the other calls.
// Nothing blocks. Unless they are two-way, two threads may each use one of the directions.
class NetConnections {
 public:
  using RankTest = std::function<bool(int rank)>;
  struct Options {
    uint32_t first_tag;  // Of the letters, which take one for each lane.
    // Whether a pair's lane has one connection, for which its lower rank listens. Otherwise each
    // receiver listens for its own. The same on all ranks, and only for a Net that is_two_way.
    bool two_way;
    RankTest departed;
    std::span<std::byte> memory;  // To register.
  };

  NetConnections(Team& team, NetChoice nets, Options options)
      : team_(team), nets_(std::move(nets)), options_(std::move(options)) {}

  // Null until connected. `peer` is as in a NetAddress: a one-sided one's Landing is called.
  absl::StatusOr<NetSender*> SenderTo(int peer, uint32_t lane);
  absl::StatusOr<NetReceiver*> ReceiverFrom(int peer, uint32_t lane);

 private:
  struct Outflow {
    bool requested = false;  // Of a Landing.
    std::unique_ptr<NetConnector> connector;
    std::unique_ptr<NetSender> sender;
  };

  struct Inflow {
    std::unique_ptr<NetListener> listener;
    std::unique_ptr<NetReceiver> receiver;
    absl::Time give_up = absl::InfiniteFuture();  // On a departed rank's first connection.
  };

  bool IsTwoWay(int peer) const;
  // Each takes a step towards a connection.
  absl::Status Call(int peer, uint32_t lane);
  absl::Status Listen(int peer, uint32_t lane);

  Team& team_;
  const NetChoice nets_;
  const Options options_;
  // By peer and lane.
  std::map<std::pair<int, uint32_t>, Outflow> outflows_;
  std::map<std::pair<int, uint32_t>, Inflow> inflows_;
};

}  // namespace rccl
