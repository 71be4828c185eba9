#include "collectives/cpu/cpu_executor.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/status.h"
#include "collectives/cpu/waiter.h"
#include "collectives/reduce/cpu_copy.h"
#include "collectives/reduce/cpu_fold.h"
#include "transport/peer/flags.h"

namespace rccl {
namespace {

// Short calls and messages skip both.
static_assert(kLeastShuttleBytes <= SlotGauge::kLeastBytes);

constexpr Lane kOnlyLane;
constexpr absl::Duration kLingering = absl::Milliseconds(100);

Signature SignatureIn(const SlotHeader& header) {
  return {header.signature[0], header.signature[1]};
}

}  // namespace

CpuExecutor::CpuExecutor(std::unique_ptr<Wiring> wiring, Health& health)
    : wiring_(std::move(wiring)),
      health_(health),
      layout_(wiring_->geometry.layout),
      neighbour_count_(wiring_->neighbours().size()),
      self_(wiring_->self()),
      crowded_(wiring_->geometry.crowded),
      scheduler_(wiring_->placement, wiring_->tree, wiring_->rank, wiring_->geometry.capacity),
      plan_(scheduler_.plan()),
      shuttles_(ShuttlesOfSlots(*wiring_)),
      couriers_(*wiring_, health, flows_, shuttles_),
      direct_(*wiring_, health, flows_),
      signals_(*wiring_, health) {}

std::optional<Doorbell> CpuExecutor::doorbell() const {
  if (!wiring_->pumps.empty() || neighbour_count_ == 1) return std::nullopt;
  return wiring_->DoorbellOf(self_);
}

absl::Status CpuExecutor::Start(const Call& call) {
  RETURN_IF_ERROR(Prepare(call));
  BeginRound();
  return absl::OkStatus();
}

absl::Status CpuExecutor::Prepare(const Call& call) {
  RETURN_IF_ERROR(scheduler_.Make(call));
  if (call.method.pass == 0) ++sequence_;
  input_ = call.input;
  output_ = call.output;
  bias_ = call.bias;
  signature_ = Signature::Of(call);
  streams_output_ = StreamsOutput(call);
  if (Reduces(call.collective)) {
    arithmetic_ = Arithmetic::Of(call, wiring_->placement.rank_count());
    std::ranges::fill(weights_, arithmetic_.weights_by_rank ? WeightOf(call.scalar, call.type)
                                                            : arithmetic_.weight);
  }
  round_ = 0;
  rounds_ = plan_.RoundsOf(0);
  own_copy_ = crowded_ && plan_.chunks > 1 ? FindOwnCopy() : nullptr;
  own_chunks_ = 0;
  direct_.Start(call, sequence_, arithmetic_, weights_[0], streams_output_);
  return absl::OkStatus();
}

bool CpuExecutor::StreamsOutput(const Call& call) const {
  const size_t blocks = OutputHasBlocks(call.collective) ? wiring_->placement.rank_count() : 1;
  if (call.size_bytes() * blocks < least_streamed_output_) return false;
  // Lines that were just read as input are in the cache already, and the network reads results.
  const bool reread = Reduces(call.collective) || call.collective == Collective::kAllToAll;
  return wiring_->pumps.empty() && !(reread && scheduler_.shape().in_place);
}

const Move* CpuExecutor::FindOwnCopy() const {
  if (scheduler_.shape().in_place) return nullptr;
  const std::span moves(plan_.moves, plan_.move_count);
  const auto own = std::ranges::find_if(moves, [](const Move& move) {
    return move.flags == (Move::kReadsInput | Move::kWritesOutput) && move.target_count == 1 &&
           move.stage == 0;
  });
  return own == moves.end() ? nullptr : &*own;
}

bool CpuExecutor::CopyOwnChunk() {
  if (own_copy_ == nullptr || own_copy_->BytesOf(own_chunks_) == 0) return false;
  RunMove<false>(*own_copy_, own_chunks_++);
  return true;
}

void CpuExecutor::Start(const Bundle& bundle) { couriers_.Start(bundle); }

absl::Status CpuExecutor::Run(const Call& call) {
  RETURN_IF_ERROR(Prepare(call));
  if (RunShortPlan()) return absl::OkStatus();
  BeginRound();
  Waiter waiter(crowded_, doorbell());
  for (;;) {
    ASSIGN_OR_RETURN(const Progress progress, Advance());
    if (progress == Progress::kDone) return absl::OkStatus();
    waiter.Wait(progress == Progress::kMoved);
  }
}

// A short call's time is mostly the executor's own. This runs an exchange without asking which
// flows are active, and leaves the round that it is at to Advance once anything is late or amiss.
[[gnu::flatten]] bool CpuExecutor::RunShortPlan() {
  if (!scheduler_.is_exchange() || signature_.size_bytes >= kLeastShuttleBytes ||
      signature_.collective() == Collective::kAllToAllV || bias_ != nullptr || direct_.active() ||
      health_.failure().cancelled()) {
    return false;
  }
  const uint32_t first = self_ == 0 ? 1 : 0;
  const auto after = [&](uint32_t link) { return link + (link + 1 == self_ ? 2 : 1); };
  const std::span moves(plan_.moves, plan_.move_count);
  for (uint32_t link = first; link < neighbour_count_; link = after(link)) {
    if (!Ready(link, kSend)) return false;
  }
  for (const Move& move : moves) {
    if (move.stage == 0) RunMove<true>(move, 0);
  }
  for (uint32_t link = first; link < neighbour_count_; link = after(link)) {
    Send(link, weights_[self_ % kMaxFoldSources]);
    wiring_->DoorbellOf(link).Ring();
  }
  moved_.store(true, std::memory_order_relaxed);
  round_ = 1;
  for (uint32_t link = first; link < neighbour_count_; link = after(link)) {
    for (Spinner spinner(crowded_);;) {
      FetchSlot(layout_, wiring_->ports[link].in, flows_[link][kReceive].messages,
                signature_.size_bytes);
      if (Ready(link, kReceive)) break;
      if (!spinner.Spin()) return false;
    }
    if (!Agrees(link)) return false;
    TakeGreeting(link);
  }
  for (const Move& move : moves) {
    if (move.stage == 1) RunMove<true>(move, 0);
  }
  for (uint32_t link = first; link < neighbour_count_; link = after(link)) {
    Free(link);
    wiring_->DoorbellOf(link).Ring();
    ClaimNextSlot(link);
  }
  round_ = 2;
  return true;
}

absl::StatusOr<CpuExecutor::Progress> CpuExecutor::Advance() {
  absl::StatusOr<Progress> progress = Proceed();
  if (!progress.ok() && !Retreat()) return Progress::kStalled;
  (progress.ok() && *progress == Progress::kStalled ? stalled_ : moved_)
      .store(true, std::memory_order_relaxed);
  return progress;
}

Waits CpuExecutor::TakeWaits() {
  return {.begun = moved_.exchange(false, std::memory_order_relaxed),
          .continued = stalled_.exchange(false, std::memory_order_relaxed)};
}

bool CpuExecutor::Retreat() {
  if (direct_.Retreat() && couriers_.Retreat()) return true;
  linger_until_ = std::min(linger_until_, absl::Now() + kLingering);
  return absl::Now() >= linger_until_;
}

absl::StatusOr<CpuExecutor::Progress> CpuExecutor::Proceed() {
  Progress progress = Progress::kStalled;
  for (;;) {
    if (health_.failure().cancelled()) return health_.failure().cause();
    if (!wiring_->pumps.empty()) {
      const absl::StatusOr<NetPump::Activity> activity = wiring_->Pump();
      if (!activity.ok()) return health_.Fail(activity.status());
      if (*activity == NetPump::Activity::kProgressed) progress = Progress::kMoved;
    }
    if (!couriers_.done()) {
      ASSIGN_OR_RETURN(const bool moved, couriers_.Step());
      if (couriers_.done()) return Progress::kDone;
      if (!moved) return progress;
      progress = Progress::kMoved;
      continue;
    }
    if (signals_.active()) {
      ASSIGN_OR_RETURN(const bool come, signals_.Step());
      return come ? Progress::kDone : progress;
    }
    if (direct_.active()) {
      ASSIGN_OR_RETURN(const CpuDirect::Progress step, direct_.Advance());
      if (step == CpuDirect::Progress::kStalled) return progress;
      if (step == CpuDirect::Progress::kDone) round_ = rounds_;
      progress = Progress::kMoved;
      continue;
    }
    if (round_ == rounds_) {
      if (!SendsDrained()) return progress;
      if (bias_ != nullptr) AddBias();
      return Progress::kDone;
    }

    ASSIGN_OR_RETURN(const bool ready, RoundIsReady());
    if (!ready) {
      if (!CopyOwnChunk()) return progress;
      progress = Progress::kMoved;
      continue;
    }
    for (const Move& move : std::span(plan_.moves, plan_.move_count)) {
      if (&move != own_copy_) RunMove<false>(move, kOnlyLane.ChunkAt(round_, move.stage));
    }
    if (own_chunks_ == round_) CopyOwnChunk();
    Signal();
    if (++round_ < rounds_) BeginRound();
    progress = Progress::kMoved;
  }
}

absl::StatusOr<bool> CpuExecutor::RoundIsReady() {
  for (; next_flow_ < 2U * plan_.link_count; ++next_flow_) {
    const uint32_t link = next_flow_ / 2;
    const auto direction = static_cast<Direction>(next_flow_ % 2);
    if (!flows_[link][direction].active) continue;
    if (!Ready(link, direction)) {
      RETURN_IF_ERROR(CheckAwaitedFlows());
      return false;
    }
    if (direction == kSend) continue;
    RETURN_IF_ERROR(CheckSignature(link));
    if (round_ == 1 && !IsRemote(link) && link != self_) TakeGreeting(link);
  }
  return true;
}

void CpuExecutor::BeginRound() {
  next_flow_ = 0;
  for (uint32_t link = 0; link < plan_.link_count; ++link) {
    for (const Direction direction : {kSend, kReceive}) {
      flows_[link][direction].active = plan_.links[link].flows[direction].Active(kOnlyLane, round_);
    }
    if (const FlowState& flow = flows_[link][kReceive]; flow.active && IsRemote(link)) {
      const SlotRange range = plan_.RangeOf(link, kReceive, kOnlyLane, round_);
      Release(RegionLayout::Expectation(wiring_->ports[link].out, 0),
              NetAddress::Pack(plan_.links[link].peer, range.begin, flow.messages + 1));
    }
  }
  if (plan_.link_count == neighbour_count_) return;
  for (const Move& move : std::span(plan_.moves, plan_.move_count)) {
    const uint32_t chunk = kOnlyLane.ChunkAt(round_, move.stage);
    if (!ArrivesInOutput(move) || move.BytesOf(chunk) == 0) continue;
    const Operand source = plan_.operands[move.first_operand];
    wiring_->plan_pump().DivertReceive(
        PortOf(source), flows_[source.link()][kReceive].messages,
        {source.offset(), {output_ + move.output_offset + move.Start(chunk), move.BytesOf(chunk)}});
  }
}

bool CpuExecutor::ArrivesInOutput(const Move& move) const {
  return (move.flags & (Move::kFolds | Move::kWritesOutput)) == Move::kWritesOutput &&
         OnRemoteLink(plan_.operands[move.first_operand]);
}

bool CpuExecutor::Ready(uint32_t link, Direction direction) {
  FlowState& flow = flows_[link][direction];
  std::byte* in = wiring_->ports[link].in;
  if (direction == kReceive) {
    return Acquire(&layout_.Header(in, 0, flow.messages)->sequence) > flow.messages;
  }
  if (flow.messages < flow.credit + layout_.depth) return true;
  flow.credit = Acquire(RegionLayout::Credit(in, 0));
  return flow.messages < flow.credit + layout_.depth;
}

const SlotHeader& CpuExecutor::Arrived(uint32_t link) const {
  return *layout_.Header(wiring_->ports[link].in, 0, flows_[link][kReceive].messages);
}

bool CpuExecutor::Agrees(uint32_t link) const {
  return SignatureIn(Arrived(link)) == SignatureOf(link, kReceive);
}

absl::Status CpuExecutor::CheckSignature(uint32_t link) {
  if (Agrees(link)) return absl::OkStatus();
  return health_.FailMismatch(sequence_, SignatureOf(link, kReceive), plan_.links[link].peer,
                              SignatureIn(Arrived(link)));
}

void CpuExecutor::TakeGreeting(uint32_t link) {
  // The neighbour has read all that we sent before our own, so short calls never have to fetch its
  // credit.
  FlowState& sends = flows_[link][kSend];
  sends.credit = std::max(sends.credit, sends.messages - 1);
  // A lowest node of the tree is eight neighbours in a row.
  if (link / kMaxFoldSources == self_ / kMaxFoldSources) {
    weights_[link % kMaxFoldSources] = Arrived(link).extra;
  }
}

// The flow that stalls a round must not hide a mismatch or a departure on a later one.
absl::Status CpuExecutor::CheckAwaitedFlows() {
  for (uint32_t flow = next_flow_; flow < 2U * plan_.link_count; ++flow) {
    const uint32_t link = flow / 2;
    const auto direction = static_cast<Direction>(flow % 2);
    if (!flows_[link][direction].active) continue;
    // The pump judges ranks of other hosts, whose last messages may still be on their way.
    const int peer = plan_.links[link].peer;
    const bool departed = !IsRemote(link) && health_.HasDeparted(peer);
    if (Ready(link, direction)) {
      if (direction == kReceive) RETURN_IF_ERROR(CheckSignature(link));
    } else if (departed) {
      return health_.FailDeparted(sequence_, signature_, peer);
    }
  }
  return absl::OkStatus();
}

std::byte* CpuExecutor::SlotOf(uint32_t link, Direction direction) const {
  const Port& port = wiring_->ports[link];
  return layout_.Data(direction == kSend ? port.out : port.in, 0, flows_[link][direction].messages);
}

template <bool kShort>
Shuttles::Place CpuExecutor::PlaceOf(Operand operand, Direction direction) {
  const uint32_t link = operand.link();
  std::byte* const slot = SlotOf(link, direction);
  if (kShort || !IsShuttled(link, direction)) return {slot + operand.offset(), false};
  return direction == kSend ? shuttles_[link].ToWrite(slot, operand.offset())
                            : shuttles_[link].ToRead(slot, operand.offset());
}

// A short one has one chunk, and nothing to do with the network, shuttles or streaming.
template <bool kShort>
void CpuExecutor::RunMove(const Move& move, uint32_t chunk) {
  const uint32_t size_bytes = move.BytesOf(chunk);
  if (size_bytes == 0) return;
  const Operand* operand = plan_.operands + move.first_operand;
  const std::byte* sources[kMaxFoldSources];
  Caching caching;
  __builtin_assume(move.source_count > 0);
#pragma nounroll
  for (int i = 0; i < move.source_count; ++i, ++operand) {
    if (operand->is_user()) {
      sources[i] = input_ + move.input_offset + move.Start(chunk);
      continue;
    }
    const Shuttles::Place place = PlaceOf<kShort>(*operand, kReceive);
    sources[i] = place.address;
    caching.claimed |= uint32_t{place.in_shuttle} << i;
  }
  // The network writes the output itself, and reads from a user's buffer that has the result.
  const bool folds = (move.flags & Move::kFolds) != 0;
  const bool arrived = !kShort && ArrivesInOutput(move);
  std::byte* result = nullptr;
  if ((move.flags & Move::kWritesOutput) != 0) {
    result = output_ + move.output_offset + move.Start(chunk);
  } else if (!folds && (move.flags & Move::kReadsInput) != 0 && !scheduler_.overwrites_input()) {
    result = const_cast<std::byte*>(sources[0]);
  }
  if (arrived) sources[0] = result;
  std::byte* targets[kMaxTargets];
  size_t target_count = 0;
#pragma nounroll
  for (const Operand target : std::span(operand, move.target_count)) {
    if (!kShort && result != nullptr && OnRemoteLink(target)) {
      wiring_->plan_pump().DivertSend(PortOf(target), flows_[target.link()][kSend].messages,
                                      {target.offset(), {result, size_bytes}});
    } else if (!target.is_user() || !arrived) {
      const Shuttles::Place place =
          target.is_user() ? Shuttles::Place{result, false} : PlaceOf<kShort>(target, kSend);
      caching.streamed |= uint32_t{!kShort && Streams(target, place, size_bytes)} << target_count;
      targets[target_count++] = place.address;
    }
  }
  if (target_count == 0) return;
  if (!folds) return CopyOnCpu(sources[0], {targets, target_count}, size_bytes, caching);
  FoldOnCpu(
      arithmetic_.FoldAt((move.flags & Move::kLowest) != 0, (move.flags & Move::kTopmost) != 0),
      {sources, move.source_count}, weights_, {targets, target_count}, size_bytes, caching);
}

bool CpuExecutor::Streams(Operand target, Shuttles::Place place, size_t size_bytes) {
  if (target.is_user()) return streams_output_;
  return !place.in_shuttle && !OnRemoteLink(target) && target.link() != self_ &&
         flows_[target.link()][kSend].gauge.Streams(place.address, size_bytes);
}

void CpuExecutor::Send(uint32_t link, uint64_t extra) {
  FlowState& sends = flows_[link][kSend];
  std::byte* out = wiring_->ports[link].out;
  // In one cache line with the flag and the first data.
  SlotHeader& header = *layout_.Header(out, 0, sends.messages);
  const Signature signature = SignatureOf(link, kSend);
  header.signature[0] = signature.size_bytes;
  header.signature[1] = signature.kind;
  header.extra = extra;
  Release(&header.sequence, ++sends.messages);
}

void CpuExecutor::ClaimNextSlot(uint32_t link) const {
  const FlowState& sends = flows_[link][kSend];
  const Link& planned = plan_.links[link];
  const bool carried = shuttles_[link].WouldCarry(planned.flows[kSend].signed_bytes);
  rccl::ClaimNextSlot(layout_, wiring_->ports[link].out, sends.messages, sends.credit,
                      carried ? 0 : planned.send_bytes);
}

void CpuExecutor::Free(uint32_t link) {
  Release(RegionLayout::Credit(wiring_->ports[link].out, 0), ++flows_[link][kReceive].messages);
}

void CpuExecutor::Signal() {
  for (uint32_t link = 0; link < plan_.link_count; ++link) {
    const auto& [sends, receives] = flows_[link];
    if (!sends.active && !receives.active) continue;
    if (sends.active && IsRemote(link)) {
      const SlotRange range = plan_.RangeOf(link, kSend, kOnlyLane, round_);
      Send(link, NetAddress::Pack(plan_.links[link].peer, range.begin, range.end - range.begin));
    } else if (sends.active) {
      if (IsShuttled(link, kSend)) shuttles_[link].Seal(SlotOf(link, kSend));
      Send(link, weights_[self_ % kMaxFoldSources]);
      ClaimNextSlot(link);
    }
    if (receives.active && IsShuttled(link, kReceive)) shuttles_[link].Keep(SlotOf(link, kReceive));
    if (receives.active) Free(link);
    if (!IsRemote(link)) wiring_->DoorbellOf(link).Ring();
  }
}

void CpuExecutor::AddBias() const {
  const std::byte* const sources[] = {output_, bias_};
  FoldOnCpu(arithmetic_.BiasFold(), sources, nullptr, {&output_, 1}, signature_.size_bytes);
}

// Once the call is over nobody polls the pump, and the next call may give a port another peer.
bool CpuExecutor::SendsDrained() {
  for (uint32_t link = neighbour_count_; link < plan_.link_count; ++link) {
    if (Acquire(RegionLayout::Credit(wiring_->ports[link].in, 0)) < flows_[link][kSend].messages) {
      return false;
    }
  }
  return true;
}

}  // namespace rccl
