// Makes ranks of other hosts look like neighbours.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "memmgr/ledger.h"
#include "transport/control/team.h"
#include "transport/net/net.h"
#include "transport/peer/region.h"
#include "transport/tags.h"

namespace rccl {

// Holds a fixed number of ports in host memory and plays the peer on each, knowing nothing of the
// plans. An executor addresses each message in its header, and asks for each message that it wants
// through RegionLayout::Expectation, so a port serves any rank and memory does not grow with the
// job. A port's lane may turn to another rank once its sends have been credited.
//
// Connections are made on first use. Not thread-safe; nothing blocks.
class NetPump {
 public:
  using RankTest = absl::AnyInvocable<bool(int rank) const>;
  struct Options {
    RegionLayout layout;
    int port_count = 1;
    uint32_t first_tag = kNetHandleTag;  // Of its letters: a team's pumps need different ones.
    RankTest departed;
    RankTest withdrawn;
  };

  // `team` must outlive the last Poll.
  static absl::StatusOr<std::unique_ptr<NetPump>> Create(Team& team, std::unique_ptr<Net> net,
                                                         Ledger& ledger, Options options);

  // Addresses are the device's.
  const std::vector<Port>& ports() const { return ports_; }

  enum class Activity : uint8_t { kIdle, kWaiting, kProgressed };
  // After an error the pump is of no more use. If the peer has withdrawn, it is kCancelled
  // with the peer's name.
  absl::StatusOr<Activity> Poll();
  // Closes the connections, so that peers need not wait until the memory can be freed.
  void HangUp() {
    channels_.clear();
    connections_.clear();
  }

 private:
  struct Connections {
    std::unique_ptr<NetConnector> connector;
    std::unique_ptr<NetSender> sender;
    std::unique_ptr<NetListener> listener;
    std::unique_ptr<NetReceiver> receiver;
    absl::Time give_up = absl::InfiniteFuture();  // On a departed rank's first connection.
  };

  // One lane of one port.
  struct Channel {
    Port port;  // In host addresses.
    uint32_t lane = 0;
    uint64_t sends_posted = 0;
    uint64_t sends_done = 0;
    uint64_t receives_done = 0;
    int peer = -1;
    NetSender* sender = nullptr;
    NetReceiver* receiver = nullptr;              // Not null while a receive is posted.
    absl::Time give_up = absl::InfiniteFuture();  // On a rank that has withdrawn.
  };

  NetPump(Team& team, std::unique_ptr<Net> net, Options options)
      : team_(team), net_(std::move(net)), options_(std::move(options)) {}

  absl::StatusOr<Activity> PollChannel(Channel& channel);
  absl::StatusOr<Activity> PollSends(Channel& channel);
  absl::StatusOr<Activity> PollReceives(Channel& channel);
  // Null until connected.
  absl::StatusOr<NetSender*> SenderTo(int peer, uint32_t lane);
  absl::StatusOr<NetReceiver*> ReceiverFrom(int peer, uint32_t lane);

  Team& team_;
  const std::unique_ptr<Net> net_;
  const Options options_;
  const RegionLayout& layout_ = options_.layout;
  Block memory_;
  std::vector<Port> ports_;
  std::vector<Channel> channels_;
  std::map<std::pair<int, uint32_t>, Connections> connections_;  // By peer and lane.
};

}  // namespace rccl
