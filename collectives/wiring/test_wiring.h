// What the executors' tests run on.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collectives/wiring/wiring.h"
#include "transport/control/test_ranks.h"
#include "transport/net/tcp.h"

namespace rccl {

// All ranks of a job, in this process and connected. Ranks with equal `hosts` share a host.
struct WiredRanks {
  WiredRanks(const std::vector<std::string>& hosts,
             const std::vector<std::shared_ptr<Device>>& devices, const Budget& budget)
      : healths(hosts.size()),
        teams(static_cast<int>(hosts.size())),
        ledgers(hosts.size()),
        wirings(hosts.size()) {
    const MemoryKind kind = budget.on_gpu ? MemoryKind::kVirtual : MemoryKind::kHost;
    InParallel(static_cast<int>(hosts.size()), [&](int rank) {
      Team& team = *teams.ranks[rank];
      healths[rank] = std::make_unique<Health>(team);
      team.Observe(healths[rank].get());
      ledgers[rank] = Ledger::Create(devices[rank]);
      auto wiring = Wiring::Connect(team, *healths[rank], *ledgers[rank], Placement(hosts),
                                    {budget, {&kind, 1}, Always(*MakeTcpNet("lo"))}, Patiently());
      RCCL_CHECK(wiring.ok());
      wirings[rank] = *std::move(wiring);
    });
  }

  std::vector<std::unique_ptr<Health>> healths;
  LoopbackTeams teams;
  std::vector<std::shared_ptr<Ledger>> ledgers;
  std::vector<std::unique_ptr<Wiring>> wirings;
};

}  // namespace rccl
