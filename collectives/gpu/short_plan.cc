#include "collectives/gpu/short_plan.h"

#include <algorithm>
#include <span>

namespace rccl {
namespace {

using Short = ShortPlanArguments;

// The kernel's offsets have 32 bits, and go some chunks past a move's end.
constexpr uint64_t kLargestMove = uint64_t{1} << 31;

bool HasShortOutline(const Plan& plan, const CallArguments& call) {
  // The arguments have no port for the rank itself. On one host no flow of a GPU has a greeting.
  const Link& own = plan.links[call.self];
  return own.flows[kSend].stages == 0 && plan.move_count > 0 &&
         plan.link_count == call.neighbour_count && plan.link_count <= kMaxPacketRanks &&
         plan.last_stage < Short::kMaxStages && plan.move_count <= Short::kMaxMoves &&
         plan.operand_count <= Short::kMaxOperands && !call.arithmetic.weights_by_rank &&
         call.signature.collective() != Collective::kAllToAllV;
}

// Returns the low bits of its addresses, or-ed.
uint8_t AddOperands(const Plan& plan, const Move& move, Short& arguments) {
  const CallArguments& call = arguments.call;
  uintptr_t bits = 0;
  for (int k = 0; k < move.source_count + move.target_count; ++k) {
    const Operand operand = plan.operands[move.first_operand + k];
    const Direction direction = k < move.source_count ? kReceive : kSend;
    Short::Operand& added = arguments.tables.operands[move.first_operand + k];
    if (operand.is_user()) {
      added = {direction == kSend ? call.output + move.output_offset
                                  : const_cast<std::byte*>(call.input) + move.input_offset,
               move.advance, Short::kMaxFlows, move.stage};
      bits |= reinterpret_cast<uintptr_t>(added.address);
      continue;
    }
    const Port& port = arguments.tables.ports[operand.link()];
    added = {call.layout.Data(direction == kSend ? port.out : port.in, 0, 0) + operand.offset(), 0,
             static_cast<uint8_t>(2 * operand.link() + direction), move.stage};
  }
  return bits % 16;
}

}  // namespace

bool Shorten(const Plan& plan, Short& arguments) {
  if (!HasShortOutline(plan, arguments.call)) return false;
  arguments.outline = static_cast<const PlanOutline&>(plan);
  for (int flow = 0; flow < 2 * plan.link_count; ++flow) {
    const Flow& whole = plan.links[flow / 2].flows[flow % 2];
    arguments.tables.flows[flow] = {static_cast<uint32_t>(whole.stages), whole.chunks};
  }
  uint8_t count = 0;
  for (int stage = 0; stage <= plan.last_stage; ++stage) {
    for (const Move& move : std::span(plan.moves, plan.move_count)) {
      if (move.stage != stage) continue;
      const uint8_t skew = AddOperands(plan, move, arguments);
      const bool sums = (move.flags & Move::kLowest) != 0 &&
                        IsCommonSum(arguments.call.arithmetic, move.source_count, skew);
      if (((move.flags & Move::kFolds) != 0 && !sums) || move.limit > kLargestMove) return false;
      arguments.tables.moves[count++] = {static_cast<uint32_t>(move.limit),
                                         move.size_bytes,
                                         move.advance,
                                         static_cast<uint8_t>(move.first_operand),
                                         move.source_count,
                                         move.target_count,
                                         skew,
                                         move.stage};
    }
    arguments.first_moves[stage + 1] = count;
  }
  return true;
}

int ThreadsForShortPlan(const Plan& plan, int block_threads) {
  // Waves that have no tile only delay the others.
  const uint64_t round_bytes =
      uint64_t{plan.moves[0].size_bytes} * std::max(plan.link_count - 1, 1);
  const bool few =
      plan.chunks <= plan.lanes && 2 * round_bytes <= kTileBytesPerThread * block_threads;
  return few ? block_threads / 2 : block_threads;
}

}  // namespace rccl
