#include "topology/link_costs.h"

#include <algorithm>

#include "topology/paths.h"

namespace rccl::topology {
namespace {

// What one thread gets through TCP.
constexpr float kTcpGbPerSecond = 4;
constexpr int kUnknownNicMbitPerSecond = 10000;

// A TCP connection uses one port, which is taken to be the fastest.
LinkCosts WithNetwork(LinkCosts costs, const Machine& machine) {
  int fastest = 0;
  for (const Nic& nic : machine.nics) fastest = std::max(fastest, nic.speed_mbit_s);
  costs.host_gb_per_s = static_cast<float>(fastest > 0 ? fastest : kUnknownNicMbitPerSecond) / 8000;
  costs.net_gb_per_s = std::min(costs.host_gb_per_s, kTcpGbPerSecond);
  costs.message_us = 4;
  return costs;
}

// To all of a host's other ranks at once.
double GbPerSecondOut(const Machine& machine, const BusId& id, int ranks_on_host) {
  const auto device = machine.pci.find(id);
  const double pcie = PcieGbPerSecond(device == machine.pci.end() ? PciDevice() : device->second);
  const auto found = machine.gpus.find(id);
  if (found == machine.gpus.end()) return pcie;
  const Gpu& gpu = found->second;
  double links = 0;
  for (const auto& [other, count] : gpu.links) links += count;
  // Direct links to GPUs that do not take part carry nothing.
  if (const int peers = std::max(ranks_on_host - 1, 1); peers < std::ssize(gpu.links)) {
    links *= peers / static_cast<double>(gpu.links.size());
  }
  return std::max(pcie, (links + gpu.switch_links) * LinkGbPerSecond(gpu));
}

}  // namespace

LinkCosts CostsOfCpuRank(const Machine& machine) {
  return WithNetwork({.launch_us = 0.1F, .local_us = 0.3F, .local_gb_per_s = 8, .net_us = 15},
                     machine);
}

LinkCosts CostsOfGpuRank(const Machine& machine, const std::optional<BusId>& gpu,
                         int ranks_on_host) {
  const double local = gpu ? GbPerSecondOut(machine, *gpu, ranks_on_host) : PcieGbPerSecond({});
  return WithNetwork(
      {.launch_us = 4, .local_us = 2, .local_gb_per_s = static_cast<float>(local), .net_us = 25},
      machine);
}

LinkCosts OverRdma(LinkCosts over_tcp, const NicSpeeds& speeds) {
  LinkCosts costs = over_tcp;
  costs.net_us /= 2;
  costs.message_us = 1;
  costs.net_gb_per_s = static_cast<float>(speeds.rank_mbit_s) / 8000;
  costs.host_gb_per_s = static_cast<float>(speeds.host_mbit_s) / 8000;
  return costs;
}

LinkCosts Worst(const LinkCosts& a, const LinkCosts& b) {
  return {.launch_us = std::max(a.launch_us, b.launch_us),
          .local_us = std::max(a.local_us, b.local_us),
          .local_gb_per_s = std::min(a.local_gb_per_s, b.local_gb_per_s),
          .net_us = std::max(a.net_us, b.net_us),
          .message_us = std::max(a.message_us, b.message_us),
          .net_gb_per_s = std::min(a.net_gb_per_s, b.net_gb_per_s),
          .host_gb_per_s = std::min(a.host_gb_per_s, b.host_gb_per_s)};
}

}  // namespace rccl::topology
