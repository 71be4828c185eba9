#include "collectives/schedule/verifier.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "collectives/call/arithmetic.h"

namespace rccl {
namespace {

constexpr uint32_t kUnit = kChunkAlignment;

// A hash of how a value was computed.
using Symbol = uint64_t;
constexpr Symbol kUnwritten = 0;

absl::Status Fault(int rank, std::string_view what) {
  return absl::InternalError(absl::StrCat("rank ", rank, " ", what));
}

// What symbols mean, for one collective.
class Algebra {
 public:
  Algebra(std::span<const Call> calls, std::span<const std::byte> addresses)
      : calls_(calls),
        base_(addresses.data()),
        ordered_(calls[0].method.algorithm <= Algorithm::kOneShot),
        alters_(AltersLoneValues(calls[0])) {}

  size_t InputUnit(int rank, uint64_t offset) const {
    return (calls_[rank].input - base_ + offset) / kUnit;
  }
  size_t OutputUnit(int rank, uint64_t offset) const {
    return (calls_[rank].output - base_ + offset) / kUnit;
  }
  static Symbol Original(int rank, size_t unit) { return absl::HashOf(rank, unit); }
  Symbol Input(int rank, uint64_t offset) const { return Original(rank, InputUnit(rank, offset)); }

  Symbol Fold(std::span<const Symbol> sources, bool lowest, bool topmost) const {
    if (!ordered_) {
      const Symbol sum = std::accumulate(sources.begin(), sources.end(), Symbol{0});
      return lowest || topmost ? absl::HashOf(sum, lowest) : sum;
    }
    if (sources.size() == 1 && !(lowest && alters_) && !topmost) return sources[0];
    Symbol symbol = absl::HashOf(lowest, topmost);
    for (const Symbol source : sources) symbol = absl::HashOf(symbol, source);
    return symbol;
  }

  // The fixed order, from its definition rather than from Tree.
  Symbol Reduction(const Placement& placement, uint64_t offset) const {
    if (calls_.size() == 1 && calls_[0].op != ReduceOp::kPreMulSum) return Input(0, offset);
    const auto by_eights = [&](std::span<const Symbol> below, bool lowest, bool may_be_top) {
      std::vector<Symbol> above;
      for (size_t first = 0; first < below.size(); first += 8) {
        above.push_back(Fold(below.subspan(first, std::min<size_t>(8, below.size() - first)),
                             lowest && ordered_, may_be_top && below.size() <= 8));
      }
      return above;
    };
    const bool one_host = placement.host_count() == 1;
    std::vector<Symbol> hosts;
    for (int host = 0; host < placement.host_count(); ++host) {
      std::vector<Symbol> nodes;
      for (const int rank : placement.ranks_on(host)) nodes.push_back(Input(rank, offset));
      nodes = by_eights(nodes, true, one_host);
      while (nodes.size() > 1) nodes = by_eights(nodes, false, one_host);
      hosts.push_back(nodes[0]);
    }
    while (hosts.size() > 1) hosts = by_eights(hosts, false, true);
    return hosts[0];
  }

 private:
  std::span<const Call> calls_;
  const std::byte* base_;
  bool ordered_;
  bool alters_;
};

class Simulation {
 public:
  Simulation(const Algebra& algebra, size_t ranks, size_t units)
      : algebra_(algebra), units_(units), cells_(ranks * units) {}

  absl::Status RunPass(std::span<const Plan* const> plans) {
    plans_ = plans;
    ++pass_;
    for (uint32_t lane = 0; lane < plans[0]->lanes; ++lane) RETURN_IF_ERROR(RunLane(lane));
    return absl::OkStatus();
  }

  // Takes a unit out of what is left to check.
  Symbol TakeResult(int rank, size_t unit) {
    const Symbol symbol = Read(rank, unit);
    CellOf(rank, unit).value = kUnwritten;
    return symbol;
  }
  bool WroteMore(int rank) const {
    return std::ranges::any_of(std::span(cells_).subspan(rank * units_, units_),
                               [](const Cell& cell) { return cell.value != kUnwritten; });
  }

 private:
  // An access to a unit of a user's buffer.
  struct Touch {
    uint32_t pass = 0;
    uint32_t lane = 0;
    uint32_t round = 0;
    uint16_t move = 0;
    bool wrote = false;
  };
  struct Cell {
    Symbol value = kUnwritten;
    Touch last;
  };
  // Its units are in one of `slots_`, from `first` on.
  struct Message {
    size_t first = 0;
    SlotRange range;
  };

  Cell& CellOf(int rank, size_t unit) { return cells_[rank * units_ + unit]; }
  Symbol Read(int rank, size_t unit) {
    const Symbol value = CellOf(rank, unit).value;
    return value != kUnwritten ? value : Algebra::Original(rank, unit);
  }

  absl::Status RunLane(uint32_t lane) {
    bool running = true;
    for (uint32_t round = 0; running; ++round) {
      running = false;
      arrived_.swap(sent_);
      slots_[kReceive].swap(slots_[kSend]);
      slots_[kSend].clear();
      for (int rank = 0; rank < std::ssize(plans_); ++rank) {
        const Plan& plan = *plans_[rank];
        if (lane >= plan.busy_lanes() || round >= plan.RoundsOf(lane)) continue;
        running = true;
        RETURN_IF_ERROR(RunRound(rank, {lane, plan.lanes}, round));
      }
      if (!arrived_.empty()) return Fault(arrived_.begin()->first.second, "ignores a message");
    }
    return absl::OkStatus();
  }

  absl::Status RunRound(int rank, Lane lane, uint32_t round) {
    const Plan& plan = *plans_[rank];
    for (uint32_t index = 0; index < plan.link_count; ++index) {
      const Link& link = plan.links[index];
      messages_[index][kSend] = messages_[index][kReceive] = {};
      if (link.flows[kSend].Active(lane, round)) {
        const SlotRange range = plan.RangeOf(index, kSend, lane, round);
        sent_[{rank, link.peer}] = messages_[index][kSend] = {slots_[kSend].size(), range};
        slots_[kSend].resize(slots_[kSend].size() + (range.end - range.begin) / kUnit);
      }
      if (!link.flows[kReceive].Active(lane, round)) continue;
      const auto message = arrived_.extract({link.peer, rank});
      if (message.empty()) return Fault(rank, "waits for a message that is never sent");
      messages_[index][kReceive] = message.mapped();
      if (message.mapped().range.begin != plan.RangeOf(index, kReceive, lane, round).begin) {
        return Fault(rank, "expects a message elsewhere in its slot");
      }
    }
    for (uint16_t index = 0; index < plan.move_count; ++index) {
      const uint32_t chunk = lane.ChunkAt(round, plan.moves[index].stage);
      for (uint32_t at = 0; at < plan.moves[index].BytesOf(chunk); at += kUnit) {
        RETURN_IF_ERROR(RunUnit(rank, {pass_, lane.index, round, index, false}, chunk, at));
      }
    }
    return absl::OkStatus();
  }

  // Null if it is outside this round's message.
  Symbol* InSlot(Operand operand, Direction direction, uint32_t at) {
    const auto& [first, range] = messages_[operand.link()][direction];
    const uint32_t offset = operand.offset() + at;
    if (offset < range.begin || offset >= range.end) return nullptr;
    return &slots_[direction][first + (offset - range.begin) / kUnit];
  }

  absl::Status RunUnit(int rank, Touch touch, uint32_t chunk, uint32_t at) {
    const Plan& plan = *plans_[rank];
    const Move& move = plan.moves[touch.move];
    const Operand* operand = plan.operands + move.first_operand;
    Symbol sources[kMaxFoldSources] = {};
    for (int i = 0; i < move.source_count; ++i, ++operand) {
      if (operand->is_user()) {
        const size_t unit = algebra_.InputUnit(rank, move.input_offset + move.Start(chunk) + at);
        RETURN_IF_ERROR(Record(rank, unit, touch));
        sources[i] = Read(rank, unit);
      } else if (const Symbol* unit = InSlot(*operand, kReceive, at)) {
        sources[i] = *unit;
      }
      if (sources[i] == kUnwritten) return Fault(rank, "reads what its peer did not write");
    }
    const Symbol result =
        (move.flags & Move::kFolds) == 0
            ? sources[0]
            : algebra_.Fold({sources, move.source_count}, (move.flags & Move::kLowest) != 0,
                            (move.flags & Move::kTopmost) != 0);
    touch.wrote = true;
    for (int i = 0; i < move.target_count; ++i, ++operand) {
      if (operand->is_user()) {
        const size_t unit = algebra_.OutputUnit(rank, move.output_offset + move.Start(chunk) + at);
        RETURN_IF_ERROR(Record(rank, unit, touch));
        CellOf(rank, unit).value = result;
        continue;
      }
      Symbol* unit = InSlot(*operand, kSend, at);
      if (unit == nullptr || std::exchange(*unit, result) != kUnwritten ||
          operand->offset() + at >= plan.links[operand->link()].send_bytes) {
        return Fault(rank, "writes to a place in a slot that is not its own");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Record(int rank, size_t unit, const Touch& touch) {
    if (unit >= units_) return Fault(rank, "reaches outside its buffers");
    const Touch last = std::exchange(CellOf(rank, unit).last, touch);
    const bool ordered =
        last.pass < touch.pass ||
        (last.lane == touch.lane && (last.round < touch.round || last.move == touch.move));
    if (ordered || !(last.wrote || touch.wrote)) return absl::OkStatus();
    return Fault(rank, "has a race on its buffer");
  }

  const Algebra& algebra_;
  const size_t units_;
  std::vector<Cell> cells_;  // By rank and unit.
  std::span<const Plan* const> plans_;
  uint32_t pass_ = 0;
  // By sender and receiver.
  absl::flat_hash_map<std::pair<int, int>, Message> sent_;
  absl::flat_hash_map<std::pair<int, int>, Message> arrived_;
  // By Direction: all ranks' of this round, and the running rank's by link.
  std::vector<Symbol> slots_[2];
  Message messages_[kMaxLinks][2];
};

absl::Status CheckBounds(const Plan& plan, int rank, int neighbours, const PlanBounds& bounds) {
  if (plan.lanes > bounds.lanes) return Fault(rank, "needs too many lanes");
  if (plan.link_count - neighbours > bounds.remote_links) {
    return Fault(rank, "needs too many ports for other hosts");
  }
  for (const Link& link : std::span(plan.links, plan.link_count)) {
    if (link.send_bytes > bounds.slot_bytes) return Fault(rank, "needs larger slots");
  }
  return absl::OkStatus();
}

absl::Status CheckResults(const Placement& placement, std::span<const Call> calls,
                          const Algebra& algebra, Simulation& simulation) {
  absl::flat_hash_map<uint64_t, Symbol> reductions;  // By offset.
  const auto reduction = [&](uint64_t offset) {
    const auto [entry, is_new] = reductions.try_emplace(offset);
    if (is_new) entry->second = algebra.Reduction(placement, offset);
    return entry->second;
  };
  for (int rank = 0; rank < std::ssize(calls); ++rank) {
    const Call& call = calls[rank];
    const Collective collective = call.collective;
    for (int peer = 0; peer < std::ssize(calls) && (!ToRoot(collective) || rank == call.root);
         ++peer) {
      if (Reduces(collective) ? peer != rank : FromRoot(collective) && peer != call.root) continue;
      uint64_t size = call.size_bytes();
      uint64_t from = InputHasBlocks(collective) ? size * rank : 0;
      uint64_t to = OutputHasBlocks(collective) ? size * peer : 0;
      if (collective == Collective::kAllToAllV) {
        size = call.pairs.receive_counts[peer] * SizeBytes(call.type);
        from = calls[peer].pairs.send_offsets[rank] * SizeBytes(call.type);
        to = call.pairs.receive_offsets[peer] * SizeBytes(call.type);
      }
      for (uint64_t at = 0; at < size; at += kUnit) {
        const Symbol expected =
            Reduces(collective) ? reduction(from + at) : algebra.Input(peer, from + at);
        if (simulation.TakeResult(rank, algebra.OutputUnit(rank, to + at)) != expected) {
          return Fault(rank, "gets a wrong result");
        }
      }
    }
    if (simulation.WroteMore(rank)) return Fault(rank, "writes outside its output");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status VerifyPlans(const Placement& placement, std::span<const Call> calls,
                         std::span<const std::byte> addresses, const PlanBounds& bounds,
                         absl::FunctionRef<std::span<const Plan* const>(uint32_t pass)> plans_of) {
  const Algebra algebra(calls, addresses);
  Simulation simulation(algebra, calls.size(), addresses.size() / kUnit);
  for (uint32_t pass = 0; pass < calls[0].method.passes; ++pass) {
    const std::span<const Plan* const> plans = plans_of(pass);
    for (int rank = 0; rank < std::ssize(calls); ++rank) {
      RETURN_IF_ERROR(CheckBounds(*plans[rank], rank,
                                  static_cast<int>(placement.neighbours(rank).size()), bounds));
    }
    RETURN_IF_ERROR(simulation.RunPass(plans));
  }
  return CheckResults(placement, calls, algebra, simulation);
}

}  // namespace rccl
