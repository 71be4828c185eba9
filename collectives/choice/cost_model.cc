#include "collectives/choice/cost_model.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "collectives/schedule/plan.h"
#include "transport/peer/region.h"

namespace rccl {
namespace {

// Smaller slices only keep more ranks busy with empty messages.
constexpr uint64_t kLeastSliceBytes = 1024;
// The model is rough, and a ring gives up the short cuts of the standard method.
constexpr double kLeastRingGain = 1.1;

bool HasBlocks(Collective collective) {
  return InputHasBlocks(collective) || OutputHasBlocks(collective);
}

bool IsDirect(Collective collective) { return collective >= Collective::kAllToAll; }

// How many stages a ring has beside its first, and so how many pieces its messages.
int RingSteps(Collective collective, int ranks) {
  return (collective == Collective::kAllReduce ? 2 : 1) * (ranks - 1);
}

}  // namespace

CostModel::CostModel(const Placement& placement, const Tree& tree, const Spreads& spreads,
                     const Capacity& capacity, const topology::LinkCosts& costs,
                     const std::optional<HostLinks>& links)
    : placement_(placement),
      spreads_(spreads),
      capacity_(capacity),
      costs_(costs),
      links_(links),
      ranks_(placement.rank_count()),
      hosts_(placement.host_count()),
      largest_host_(placement.largest_host()),
      smallest_host_(placement.smallest_host()),
      local_levels_(largest_host_ > 1 ? tree.host_level() : 0),
      remote_levels_(tree.height() - tree.host_level()) {}

bool CostModel::RingPays(double ring_us, double at_once_us) {
  return ring_us * kLeastRingGain < at_once_us;
}

std::optional<Method> CostModel::MethodOf(const Call& call, Algorithm algorithm) const {
  const Collective collective = call.collective;
  Method plain{.algorithm = algorithm};
  if (links_ && algorithm == Algorithm::kRing) plain.ring = links_->ring;
  const auto only_if = [&](bool fits) { return fits ? std::optional(plain) : std::nullopt; };
  switch (algorithm) {
    case Algorithm::kOneShot:
      return only_if(collective == Collective::kAllReduce && hosts_ > 1 && spreads_.one_shot);
    case Algorithm::kRing: {
      const int steps = RingSteps(collective, ranks_);
      return only_if(!IsDirect(collective) && steps > 0 && steps < kMaxStages &&
                     steps * kChunkAlignment <= capacity_.slot_bytes);
    }
    case Algorithm::kBinaryTrees:
      return only_if(collective == Collective::kAllReduce && ranks_ > 1);
    case Algorithm::kStandard:
      break;
  }
  if (IsDirect(collective)) return Method{.passes = static_cast<uint32_t>(spreads_.direct_passes)};
  if (HasBlocks(collective)) {
    return Method{.passes = static_cast<uint32_t>(spreads_.blocked.passes)};
  }
  if (hosts_ == 1) return StandardOnOneHost(call);
  const Spread* best = &spreads_.sliced.back();
  double least = Microseconds(OfTree(call, *best, true));
  for (const Spread& spread : spreads_.sliced) {
    if (call.size_bytes() < spread.blocks * kLeastSliceBytes) continue;
    if (const double time = Microseconds(OfTree(call, spread, true)); time < least) {
      least = time;
      best = &spread;
    }
  }
  return Method{.slices = static_cast<uint16_t>(best->blocks)};
}

// The signature does not tell these apart, so no setting of a rank's may have a say.
Method CostModel::StandardOnOneHost(const Call& call) const {
  if (!links_ || call.collective != Collective::kAllReduce ||
      (spreads_.sliced[0].per_pair + ranks_ - 1) * kChunkAlignment > capacity_.slot_bytes) {
    return {};
  }
  const Method round{.ring = links_->ring};
  return RingPays(Microseconds(call, round), Microseconds(call, {})) ? round : Method();
}

CostModel::Traffic CostModel::TrafficOf(const Call& call, const Method& method) const {
  Traffic traffic = OfRanks(call, method);
  const std::optional<double> us_per_byte =
      links_ ? links_->MicrosecondsPerByte(call.collective, method) : std::nullopt;
  if (!us_per_byte) return traffic;
  auto size = static_cast<double>(call.size_bytes());
  if (method.algorithm == Algorithm::kRing && HasRoot(call.collective)) {
    // All lanes' first chunks cross a link together, while the links after it are idle.
    size += (ranks_ - 2) * std::min(size, 1.0 * capacity_.max_lanes * capacity_.slot_bytes);
  }
  traffic.link_us = size * *us_per_byte;
  return traffic;
}

CostModel::Traffic CostModel::OfRanks(const Call& call, const Method& method) const {
  if (method.algorithm == Algorithm::kOneShot) return OfOneShot(call);
  if (method.algorithm == Algorithm::kBinaryTrees) return OfBinaryTrees(call);
  if (method.algorithm == Algorithm::kRing ||
      (call.collective == Collective::kBroadcast && ranks_ == 2)) {
    return OfRing(call);
  }
  if (!method.ring.empty()) return OfTreeAndRing(call);
  if (IsDirect(call.collective) || ranks_ == 1) return OfDirect(call);
  if (HasBlocks(call.collective)) return OfTree(call, spreads_.blocked, false);
  const auto spread = std::ranges::find(spreads_.sliced, method.slices, &Spread::blocks);
  return OfTree(call, spread == spreads_.sliced.end() ? spreads_.sliced[0] : *spread, true);
}

double CostModel::AddRounds(Traffic& traffic, double size_bytes, double chunk_bytes) const {
  const double chunks = std::max(std::ceil(size_bytes / chunk_bytes), 1.0);
  // A lane waits for its messages once a round.
  (hosts_ > 1 ? traffic.remote_trips : traffic.local_trips) +=
      traffic.launches * (std::ceil(chunks / capacity_.max_lanes) - 1);
  return chunks;
}

CostModel::Traffic CostModel::OfTree(const Call& call, const Spread& spread, bool sliced) const {
  const double ways = sliced ? 2 : 1;  // Up and down.
  const double passes = spread.passes;
  const double block = static_cast<double>(call.size_bytes()) / (sliced ? spread.blocks : 1);
  const Load& load = spread.load;
  Traffic traffic{.launches = passes,
                  .local_trips = passes * ways * local_levels_,
                  .remote_trips = passes * ways * remote_levels_,
                  .local_bytes = passes * ways * block * (load.local_blocks + load.remote_blocks),
                  .remote_bytes = passes * ways * block * load.remote_blocks,
                  .senders = static_cast<double>(std::min(smallest_host_, spread.blocks))};
  const double chunks = AddRounds(traffic, block, capacity_.slot_bytes / ways / spread.per_pair);
  traffic.messages = passes * load.remote_links * (chunks + ways - 1);
  return traffic;
}

CostModel::Traffic CostModel::OfTreeAndRing(const Call& call) const {
  const Spread& spread = spreads_.sliced[0];
  const double block = static_cast<double>(call.size_bytes()) / ranks_;
  const double steps = ranks_ - 1;
  Traffic traffic{.local_trips = local_levels_ + steps,
                  .local_bytes = block * (spread.load.local_blocks + steps)};
  AddRounds(traffic, block, capacity_.slot_bytes / (spread.per_pair + steps));
  return traffic;
}

CostModel::Traffic CostModel::OfOneShot(const Call& call) const {
  const auto size = static_cast<double>(call.size_bytes());
  const Load load = spreads_.one_shot.value_or(Load());
  const int levels = local_levels_ + remote_levels_;
  Traffic traffic{.local_trips = static_cast<double>(local_levels_),
                  .remote_trips = static_cast<double>(remote_levels_),
                  .local_bytes = size * (load.local_blocks + load.remote_blocks + levels),
                  .remote_bytes = size * load.remote_blocks,
                  .senders = static_cast<double>(smallest_host_)};
  const double chunk = static_cast<double>(capacity_.slot_bytes) / std::max(levels - 1, 1);
  traffic.messages = load.remote_blocks * AddRounds(traffic, size, chunk);
  return traffic;
}

CostModel::Traffic CostModel::OfDirect(const Call& call) const {
  auto block = static_cast<double>(call.size_bytes());
  for (int peer = 0; call.collective == Collective::kAllToAllV && peer < ranks_; ++peer) {
    block += static_cast<double>(call.pairs.send_counts[peer] * SizeBytes(call.type)) / ranks_;
  }
  const double passes = spreads_.direct_passes;
  const int remote = ranks_ - smallest_host_;
  Traffic traffic{.launches = passes,
                  .local_bytes = block * ranks_,
                  .remote_bytes = block * remote,
                  .senders = HasRoot(call.collective) ? 1.0 : largest_host_};
  (hosts_ > 1 ? traffic.remote_trips : traffic.local_trips) = ranks_ > 1 ? passes : 0;
  traffic.messages = remote * AddRounds(traffic, block, capacity_.slot_bytes);
  return traffic;
}

CostModel::Traffic CostModel::OfRing(const Call& call) const {
  const bool chain = HasRoot(call.collective);
  const double steps = RingSteps(call.collective, ranks_);
  const double crossings = hosts_ == 1 ? 0 : std::min(steps, steps / (ranks_ - 1) * hosts_);
  const double block = static_cast<double>(call.size_bytes()) /
                       (call.collective == Collective::kAllReduce ? ranks_ : 1);
  const double piece = std::min(block, capacity_.slot_bytes / (chain ? 1 : steps));
  Traffic traffic{.local_trips = steps - crossings, .remote_trips = crossings};
  const double chunks = AddRounds(traffic, block, piece);
  // In a chain the first piece must reach the end, while a ring is busy everywhere from the start.
  traffic.local_bytes = chain ? block + (steps - 1) * piece : block * steps;
  if (hosts_ == 1) return traffic;
  traffic.remote_bytes = chain ? block + (crossings - 1) * piece : block * steps;
  traffic.messages = chunks + (chain ? crossings : steps) - 1;
  return traffic;
}

CostModel::Traffic CostModel::OfBinaryTrees(const Call& call) const {
  const auto size = static_cast<double>(call.size_bytes());
  const double steps = 2 * static_cast<double>(std::bit_width(static_cast<unsigned>(ranks_)) - 1);
  const double crossings =
      std::min(steps, 2 * static_cast<double>(std::bit_width(static_cast<unsigned>(hosts_ - 1))));
  const double piece = std::min<double>(size, capacity_.slot_bytes) / 2;
  Traffic traffic{.local_trips = steps - crossings,
                  .remote_trips = crossings,
                  .local_bytes = 2 * size + 2 * (steps - 1) * piece,
                  .senders = std::min(2.0, 1.0 * largest_host_)};
  const double chunks = AddRounds(traffic, size / 2, piece);
  if (hosts_ == 1) return traffic;
  traffic.remote_bytes = 2 * size + 2 * (crossings - 1) * piece;
  traffic.messages = 4 * chunks + 2 * (crossings - 2);
  return traffic;
}

double CostModel::Microseconds(const Traffic& traffic) const {
  const double net = std::min<double>(costs_.net_gb_per_s, costs_.host_gb_per_s / traffic.senders);
  return traffic.launches * costs_.launch_us + traffic.local_trips * costs_.local_us +
         traffic.remote_trips * costs_.net_us + traffic.messages * costs_.message_us +
         traffic.link_us.value_or(traffic.local_bytes / costs_.local_gb_per_s / 1000) +
         traffic.remote_bytes / net / 1000;
}

double CostModel::Microseconds(const Call& call, const Method& method) const {
  return Microseconds(TrafficOf(call, method));
}

double CostModel::Microseconds(std::span<const Call> messages, int rank) const {
  if (messages.empty()) return 0;
  Traffic ways[2];  // They run side by side.
  for (const Call& call : messages) {
    Traffic& traffic = ways[call.collective == Collective::kSendTo ? 0 : 1];
    const auto size = static_cast<double>(call.size_bytes());
    if (placement_.host_of(NetAddress::RankOf(call.root)) == placement_.host_of(rank)) {
      traffic.local_trips = 1;
      traffic.local_bytes += size;
    } else {
      traffic.remote_trips = 1;
      traffic.remote_bytes += size;
      traffic.messages += 1;
    }
  }
  return std::max(Microseconds(ways[0]), Microseconds(ways[1]));
}

}  // namespace rccl
