#include "collectives/communicator/agreement.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/schedule/plan.h"
#include "topology/large_hosts.h"

namespace rccl {
namespace {

static_assert(std::has_unique_object_representations_v<Card::Facts>);

std::string_view BusIdIn(const Card::Facts& facts) {
  return {facts.pci_bus_id.data(), strnlen(facts.pci_bus_id.data(), facts.pci_bus_id.size())};
}

template <typename... Pieces>
absl::Status Refuse(const Pieces&... pieces) {
  return absl::FailedPreconditionError(absl::StrCat(pieces...));
}

}  // namespace

std::string Card::Encode() const {
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&facts), sizeof facts),
                      host_key);
}

absl::StatusOr<Agreement> Agreement::Reach(std::span<const std::string_view> cards,
                                           absl::FunctionRef<std::string(int)> describe) {
  const int ranks = static_cast<int>(cards.size());
  std::vector<Card::Facts> facts(ranks);
  std::vector<std::string> host_keys;
  for (int rank = 0; rank < ranks; ++rank) {
    const bool whole = cards[rank].size() >= sizeof(Card::Facts);
    if (whole) std::memcpy(&facts[rank], cards[rank].data(), sizeof(Card::Facts));
    if (!whole || facts[rank].protocol != Card::kProtocol) {
      return Refuse(describe(rank), " runs another version of the library");
    }
    if (facts[rank].backend != facts[0].backend) {
      return Refuse(describe(0), " runs on ", Name(facts[0].backend), " but ", describe(rank),
                    " on ", Name(facts[rank].backend), "; set RCCL_DEVICE alike on all ranks");
    }
    host_keys.emplace_back(cards[rank].substr(sizeof(Card::Facts)));
  }
  Agreement agreement{
      .placement = Placement(host_keys),
      .budget = {.on_gpu = facts[0].backend != Backend::kCpu, .max_lanes = kMaxLanes},
      .kinds = {}};

  Budget& budget = agreement.budget;
  for (int rank = 0; rank < ranks; ++rank) {
    const Card::Facts& own = facts[rank];
    budget.striped |= own.stripes != 0;
    if (own.bytes_per_peer != 0) {
      budget.bytes_per_peer =
          std::min(budget.bytes_per_peer.value_or(SIZE_MAX), own.bytes_per_peer);
    }
    if (!budget.on_gpu && own.compute_units != 0) {
      const auto shares_cpus = [&](int other) { return facts[other].uuid == own.uuid; };
      budget.crowded |= std::ranges::count_if(agreement.placement.neighbours(rank), shares_cpus) >
                        int64_t{own.compute_units};
    }
    // A rank that could not open its GPU has no compute units, and says why itself.
    if (!budget.on_gpu || own.compute_units == 0) continue;
    uint32_t sharers = 1;
    for (const int other : agreement.placement.neighbours(rank)) {
      if (facts[other].uuid != own.uuid || facts[other].pci_bus_id != own.pci_bus_id) continue;
      if (other == rank) continue;
      ++sharers;
      if (own.may_share_gpu != 0) continue;
      return Refuse(describe(rank), " and ", describe(other), " both use the GPU at ", BusIdIn(own),
                    "; give each rank its own, or set NCCL_MULTI_RANK_GPU_ENABLE=1");
    }
    // Blocks wait for each other, so all of a GPU's ranks must fit on it at once.
    budget.max_lanes = std::max(
        std::min<uint32_t>({budget.max_lanes, own.max_lanes, own.compute_units / sharers}), 1U);
  }

  if (budget.on_gpu && agreement.placement.host_count() == 1) {
    for (const Card::Facts& own : facts) agreement.bus_ids.emplace_back(BusIdIn(own));
  }

  if (budget.on_gpu && std::ranges::all_of(facts, &Card::Facts::peer_access)) {
    if (std::ranges::all_of(facts, &Card::Facts::virtual_memory)) {
      agreement.kinds.push_back(MemoryKind::kVirtual);
    }
    agreement.kinds.push_back(MemoryKind::kIpc);
  }
  if (std::ranges::all_of(facts, &Card::Facts::host_memory)) {
    agreement.kinds.push_back(MemoryKind::kHost);
  }
  // Only now, since the ranks of one GPU may end up apart.
  if (agreement.kinds.empty()) {
    agreement.PartRanks();
  } else if (agreement.placement.largest_host() > kMaxLocalRanks) {
    agreement.placement = PartLargeHosts(agreement.placement, kMaxLocalRanks);
  }
  return agreement;
}

void Agreement::PartRanks() {
  std::vector<std::string> keys(placement.rank_count());
  for (size_t rank = 0; rank < keys.size(); ++rank) keys[rank] = absl::StrCat(rank);
  placement = Placement(keys);
  // What is left of the arena is the rank's own.
  if (kinds.empty() || kinds.back() != MemoryKind::kHost) kinds.push_back(MemoryKind::kHost);
}

}  // namespace rccl
