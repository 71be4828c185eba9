#include "collectives/schedule/plan_builder.h"

#include <algorithm>

#include "base/log.h"

namespace rccl {

PlanBuilder::PlanBuilder(const Placement& placement, int rank, uint64_t signed_bytes,
                         Greetings greetings, Plan& plan)
    : placement_(placement), rank_(rank), signed_bytes_(signed_bytes), plan_(plan) {
  static_cast<PlanOutline&>(plan_) = {};
  for (const int peer : placement.neighbours(rank)) {
    received_bytes_[plan_.link_count] = 0;
    plan_.links[plan_.link_count++] = {.flows = {{signed_bytes}, {signed_bytes}}, .peer = peer};
    if (peer == rank) continue;
    // An executor that greets by itself waits for the answers in the second round too.
    plan_.last_stage = 1;
    if (!greetings.neighbours) continue;
    Greet(peer, kSend);
    Greet(peer, kReceive);
  }
  if (greetings.other_hosts && placement.host_count() > 1) {
    // If each rank agrees with the next, all agree.
    if (rank + 1 < placement.rank_count() && IsFar(rank + 1)) Greet(rank + 1, kSend);
    if (rank > 0 && IsFar(rank - 1)) Greet(rank - 1, kReceive);
  }
}

void PlanBuilder::Greet(int peer, Direction direction) {
  plan_.links[LinkTo(peer)].flows[direction].greeting = direction == kSend ? 1 : 2;
  plan_.last_stage = 1;
}

int PlanBuilder::LinkTo(int peer) {
  if (!IsFar(peer)) return placement_.local_index(peer);
  const int first = static_cast<int>(placement_.neighbours(rank_).size());
  for (int link = first; link < plan_.link_count; ++link) {
    if (plan_.links[link].peer == peer) return link;
  }
  if (plan_.link_count == first + kMaxRemoteLinks) {
    overflowed_ = true;
    return 0;
  }
  received_bytes_[plan_.link_count] = 0;
  plan_.links[plan_.link_count] = {.flows = {{signed_bytes_}, {signed_bytes_}}, .peer = peer};
  return plan_.link_count++;
}

void PlanBuilder::Begin(int stage, const Cut& cut, uint8_t flags) {
  RCCL_CHECK(stage < kMaxStages);
  move_ = {.limit = cut.limit,
           .size_bytes = cut.size_bytes,
           .advance = cut.advance,
           .first_operand = plan_.operand_count,
           .stage = static_cast<uint8_t>(stage),
           .flags = flags};
  move_chunks_ = cut.chunks;
  plan_.chunks = std::max(plan_.chunks, cut.chunks);
  plan_.last_stage = std::max<uint16_t>(plan_.last_stage, stage);
}

void PlanBuilder::FromInput(uint64_t offset) {
  move_.input_offset = offset;
  move_.flags |= Move::kReadsInput;
  Add(Operand::User(), kReceive);
}

void PlanBuilder::ToOutput(uint64_t offset) {
  Add(Operand::User(), kSend);
  move_.output_offset = offset;
  move_.flags |= Move::kWritesOutput;
}

void PlanBuilder::AddOnLink(int peer, Direction direction) {
  const int index = LinkTo(peer);
  Link& link = plan_.links[index];
  uint32_t& used = direction == kSend ? link.send_bytes : received_bytes_[index];
  Add(Operand::OnLink(index, used), direction);
  used += move_.size_bytes;
  link.flows[direction].stages |= uint64_t{1} << move_.stage;
  link.flows[direction].chunks = move_chunks_;
}

void PlanBuilder::Add(Operand operand, Direction direction) {
  RCCL_CHECK(direction == kSend ||
             (move_.source_count < kMaxFoldSources && move_.target_count == 0));
  if (move_.target_count == kMaxTargets) {
    End();
    move_.first_operand = plan_.operand_count;
    move_.target_count = 0;
    move_.flags &= ~Move::kWritesOutput;
  }
  operands_[move_.source_count + move_.target_count] = operand;
  ++(direction == kSend ? move_.target_count : move_.source_count);
}

bool PlanBuilder::Continues(const Move& last) const {
  const uint32_t step = last.size_bytes;
  if (last.stage != move_.stage || last.flags != move_.flags || last.advance != move_.advance ||
      step + move_.size_bytes > last.advance || last.limit != move_.limit + step ||
      last.source_count != move_.source_count || last.target_count != move_.target_count) {
    return false;
  }
  for (int i = 0; i < move_.source_count + move_.target_count; ++i) {
    const Operand before = plan_.operands[last.first_operand + i];
    const Operand now = operands_[i];
    const bool adjacent = !now.is_user() ? now.offset() == before.offset() + step
                          : i < move_.source_count
                              ? move_.input_offset == last.input_offset + step
                              : move_.output_offset == last.output_offset + step;
    if (now.link() != before.link() || !adjacent) return false;
  }
  return true;
}

void PlanBuilder::End() {
  if (move_.target_count == 0 || move_.limit == 0) return;
  if (plan_.move_count > 0 && Continues(plan_.moves[plan_.move_count - 1])) {
    plan_.moves[plan_.move_count - 1].size_bytes += move_.size_bytes;
    return;
  }
  const int count = move_.source_count + move_.target_count;
  if (plan_.move_count == kMaxMoves || plan_.operand_count + count > kMaxOperands) {
    overflowed_ = true;
    return;
  }
  std::copy_n(operands_, count, plan_.operands + plan_.operand_count);
  plan_.operand_count += count;
  plan_.moves[plan_.move_count++] = move_;
}

void PlanBuilder::SignPair(int peer, uint64_t send_bytes, uint64_t receive_bytes) {
  Link& link = plan_.links[LinkTo(peer)];
  link.flows[kSend].signed_bytes = send_bytes;
  link.flows[kReceive].signed_bytes = receive_bytes;
  if (!IsFar(peer)) return;
  // Only the pair itself can compare these.
  Greet(peer, kSend);
  Greet(peer, kReceive);
}

absl::Status PlanBuilder::Finish(uint32_t lanes, uint32_t slot_bytes) {
  if (overflowed_) return absl::FailedPreconditionError("too many ranks for this collective");
  for (int link = 0; link < plan_.link_count; ++link) {
    if (std::max(plan_.links[link].send_bytes, received_bytes_[link]) > slot_bytes) {
      return absl::InternalError("a message of the plan does not fit its slot");
    }
  }
  plan_.lanes = lanes;
  return absl::OkStatus();
}

}  // namespace rccl
