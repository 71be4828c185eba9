// A rank's ways to all its peers.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call/health.h"
#include "collectives/messages/courier.h"
#include "collectives/schedule/tree.h"
#include "collectives/windows/direct_choice.h"
#include "collectives/windows/registry.h"
#include "collectives/windows/windows.h"
#include "collectives/wiring/geometry.h"
#include "memmgr/ledger.h"
#include "topology/placement.h"
#include "transport/control/team.h"
#include "transport/peer/arena.h"
#include "transport/peer/doorbell.h"
#include "transport/peer/net_pump.h"

namespace rccl {

struct WiringRequest {
  Budget budget;
  std::span<const MemoryKind> kinds;  // For the arena, in order of preference.
  NetChoice nets;                     // Needed if there are several hosts.
  absl::Duration peer_timeout = absl::Minutes(2);
};

// What an executor runs on. Destroying it may wait for kernels, and needs no team.
struct Wiring {
  // Collective. `team` and `health` must outlive the last poll of the pump, and the registry's
  // Detach, and the landing's Stop.
  static absl::StatusOr<std::unique_ptr<Wiring>> Connect(Team& team, Health& health, Ledger& ledger,
                                                         Placement placement,
                                                         const WiringRequest& request,
                                                         const WaitLimit& limit);

  Wiring(int own_rank, Placement ranks, const Budget& budget)
      : rank(own_rank),
        placement(std::move(ranks)),
        tree(placement),
        geometry(Geometry::Choose(placement, tree, budget)) {}

  std::span<const int> neighbours() const { return placement.neighbours(rank); }
  int self() const { return placement.local_index(rank); }

  bool IsNeighbour(int peer) const { return placement.host_of(peer) == placement.host_of(rank); }

  MailLayouts mail_layouts() const {
    return {geometry.layout, geometry.near_mail, geometry.far_mail};
  }

  // As ChooseDirect, for any communicator.
  bool OffersDirect(const Call& call, Direct& direct) const {
    return registry->any() && placement.host_count() == 1 &&
           call.method.algorithm == Algorithm::kStandard &&
           ChooseDirect(call, rank, placement.rank_count(), *registry,
                        {geometry.layout.lanes, geometry.least_direct_bytes}, direct);
  }

  // Of a CPU rank.
  Doorbell DoorbellOf(size_t neighbour) const { return Doorbell(arena.Notice(neighbour)); }

  // Polls the pumps, if there are any.
  absl::StatusOr<NetPump::Activity> Pump(NetPump::Side side = NetPump::Side::kBoth) const;

  NetPump& plan_pump() const { return *pumps[0]; }
  NetPump& mail_pump() const { return *pumps[1]; }

  int rank;
  Placement placement;
  Tree tree;
  Geometry geometry;
  bool shares_host_memory = false;  // Whether all ranks allow that.
  Arena arena;                      // Empty if the communicator has one rank.
  // If it has several hosts. One pump is for plans, and one for everything else.
  std::shared_ptr<Landing> landing;
  std::vector<std::unique_ptr<NetPump>> pumps;
  std::vector<Port> ports;       // One for each link that a plan may have.
  std::vector<Port> mail_ports;  // One for each neighbour, and for each far queue of a bundle.
  std::shared_ptr<Registry> registry;
  std::unique_ptr<Windows> windows;
};

}  // namespace rccl
