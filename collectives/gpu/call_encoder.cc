#include "collectives/gpu/call_encoder.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/sizes.h"
#include "base/status.h"
#include "collectives/gpu/direct_launch.h"
#include "collectives/gpu/short_plan.h"

namespace rccl {
namespace {

static_assert(std::max({sizeof(GroupArguments), sizeof(BatchArguments),
                        sizeof(LoneDirectArguments)}) <= 4096);
static_assert(offsetof(DirectArguments, direct.pairs) + sizeof(Direct::pairs) ==
              sizeof(DirectArguments));

uint32_t PackedWords(const Plan& plan) {
  return (plan.link_count * sizeof(Link) + plan.move_count * sizeof(Move) +
          plan.operand_count * sizeof(Operand)) /
         4;
}

void Pack(const Plan& plan, uint32_t* words) {
  void* end = mempcpy(words, plan.links, plan.link_count * sizeof(Link));
  end = mempcpy(end, plan.moves, plan.move_count * sizeof(Move));
  std::memcpy(end, plan.operands, plan.operand_count * sizeof(Operand));
}

}  // namespace

CallEncoder::CallEncoder(const LoadedKernels& kernels, const Wiring& wiring, KernelState* state,
                         StatusPage* status, bool tally)
    : kernels_(kernels),
      wiring_(wiring),
      state_(state),
      status_(status),
      scheduler_(wiring.placement, wiring.tree, wiring.rank, wiring.geometry.capacity),
      parcel_chooser_{.rank = static_cast<uint32_t>(wiring.rank),
                      .ranks = static_cast<uint32_t>(wiring.placement.rank_count()),
                      .lanes = wiring.geometry.layout.lanes,
                      .block_threads = static_cast<uint32_t>(kernels.block_threads),
                      .wave_size = static_cast<uint32_t>(kernels.device->properties().wave_size),
                      .largest_pair = wiring.geometry.capacity.unplanned_pair_bytes} {
  direct_.tally = tally;
  const int ranks = static_cast<int>(wiring.ports.size());
  // A kernel computes addresses from every port, even those that it does not use.
  const Port any = wiring.ports[wiring.self() == 0 ? ranks - 1 : 0];
  for (int rank = 0; rank < kMaxPacketRanks; ++rank) {
    group_.ports[rank] = packets_.ports[rank] = batch_.ports[rank] = parcels_.ports[rank] =
        short_plan_.tables.ports[rank] =
            rank < ranks && rank != wiring.self() ? wiring.ports[rank] : any;
  }
}

absl::StatusOr<KernelLaunch> CallEncoder::Encode(std::span<const Call>& calls, Replay replay) {
  if (const std::optional<KernelLaunch> batch = EncodeBatch(calls)) return *batch;
  KernelLaunch group{.kernel = kernels_.group, .arguments = BytesOf(group_), .long_arguments = {}};
  group_.word_count = 0;
  const Call& first = calls.front();
  size_t taken = 0;
  while (taken < calls.size() && (taken == 0 || (calls[taken].launch_event == nullptr &&
                                                 calls[taken - 1].bias == nullptr))) {
    const bool direct = EncodeDirect(calls[taken], replay);
    if (calls.size() == 1 && !direct) break;
    ASSIGN_OR_RETURN(const KernelLaunch one, EncodeOne(calls[taken]));
    if (calls.size() == 1 && one.long_arguments.empty()) {
      calls = {};
      lone_.staging_blocks = one.blocks;
      lone_.has_plan = one.kernel == kernels_.plan;
      return KernelLaunch{
          kernels_.direct,
          std::max<int>(one.blocks, direct_.direct.lanes),
          kernels_.block_threads >> (FansOut(direct_.call) && lone_.has_plan ? 1 : 0),
          BytesOf(lone_),
          {},
          /*has_guards=*/true};
    }
    if (!AddToGroup(one, direct, group)) break;
    group.has_guards |= direct;
    ++taken;
  }
  calls = calls.subspan(std::max<size_t>(taken, 1));
  if (taken <= 1 && !group.has_guards) return EncodeAlone(first);
  return group_.word_count == 0 ? KernelLaunch() : group;
}

std::optional<KernelLaunch> CallEncoder::EncodeBatch(std::span<const Call>& calls) {
  const uint32_t blocks =
      ChooseBatch(calls, wiring_.placement.rank_count(), wiring_.geometry.layout, batch_);
  if (blocks == 0) return std::nullopt;
  batch_.call = ArgumentsOf(calls[0]);
  calls = calls.subspan(batch_.call_count);
  // A thread for each call, and a wave for the greetings.
  const uint64_t wave = kernels_.device->properties().wave_size;
  const uint64_t wanted = std::max(DivideUp(batch_.word_count, blocks), batch_.call_count + wave);
  const int threads = std::min(kernels_.block_threads, static_cast<int>(RoundUp(wanted, wave)));
  return KernelLaunch{
      kernels_.batches[LoadedKernels::WidthFor(wiring_.placement.rank_count())],
      static_cast<int>(std::min<uint64_t>(blocks, DivideUp(batch_.word_count, threads))),
      threads,
      BytesOf(batch_),
      {}};
}

bool CallEncoder::EncodeDirect(const Call& call, Replay replay) {
  const uint64_t ended_registrations = wiring_.registry->ended_count();
  if (!wiring_.OffersDirect(call, direct_.direct)) return false;
  const std::optional<PacketLaunch> packets = PacketsFor(call);
  if (packets && packets->beats_in_place) return false;
  direct_.call = ArgumentsOf(call);
  direct_.scalar = call.scalar;
  PrepareDirect(direct_, kernels_.block_threads, kernels_.device->properties().wave_size);
  direct_.guards = GuardsFor(replay, ended_registrations);
  return true;
}

GuardArguments CallEncoder::GuardsFor(Replay replay, uint64_t ended_registrations) const {
  // Peers keep a buffer until the work issued so far is done, so only a replay can outlive that.
  const bool hold =
      replay == Replay::kNever && wiring_.registry->ended_count() == ended_registrations;
  return {hold ? nullptr : wiring_.registry->guard_table(), ended_registrations,
          replay != Replay::kAfterGuards};
}

bool CallEncoder::AddToGroup(const KernelLaunch& one, bool direct, KernelLaunch& group) {
  using Entry = GroupArguments::Entry;
  if (one.kernel == nullptr) return true;
  const bool is_plan = one.kernel == kernels_.plan;
  const size_t plan_bytes = plan_.has_parcels
                                ? sizeof plan_
                                : offsetof(PlanArguments, words) + size_t{4} * plan_.word_count;
  const std::span staged =
      one.arguments.first(is_plan ? plan_bytes : offsetof(PacketArguments, ports));
  const std::span attempt = BytesOf(direct_).first(
      sizeof direct_ - (direct_.direct.pairwise ? 0 : sizeof direct_.direct.pairs));
  const size_t words =
      1 + DivideUp(staged.size(), 8) + (direct ? 1 + DivideUp(attempt.size(), 8) : 0);
  if (!one.long_arguments.empty() || group_.word_count + words > GroupArguments::kWords) {
    return false;
  }
  if (direct) {
    AddEntry(Entry::kDirect, direct_.direct.lanes, attempt);
    group.blocks = std::max<int>(group.blocks, direct_.direct.lanes);
    group.threads = kernels_.block_threads;
  }
  AddEntry(is_plan ? Entry::kPlan : Entry::kPackets, one.blocks, staged);
  group.blocks = std::max(group.blocks, one.blocks);
  group.threads = std::max(group.threads, one.threads);
  return true;
}

void CallEncoder::AddEntry(GroupArguments::Entry::Kind kind, int blocks,
                           std::span<const std::byte> arguments) {
  const auto words = static_cast<uint32_t>(DivideUp(arguments.size(), 8));
  group_.words[group_.word_count] =
      std::bit_cast<uint64_t>(GroupArguments::Entry{words, static_cast<uint16_t>(blocks), kind});
  std::memcpy(group_.words + group_.word_count + 1, arguments.data(), arguments.size());
  group_.word_count += 1 + words;
}

bool CallEncoder::MayHaveParcels(const Call& call) const {
  return call.collective == Collective::kAllToAllV && parcel_chooser_.largest_pair != 0;
}

absl::StatusOr<KernelLaunch> CallEncoder::EncodeAlone(const Call& call) {
  Parcels& parcels = parcels_.parcels;
  const std::optional<PacketLaunch> packets = PacketsFor(call);
  if (packets ? parcel_chooser_.FromExchange(call, packets->exchange, parcels)
              : MayHaveParcels(call) && parcel_chooser_.FromPairs(call, parcels)) {
    parcels_.call = ArgumentsOf(call);
    return KernelLaunch{Reduces(call.collective) ? kernels_.parcel_sums : kernels_.parcels,
                        static_cast<int>(std::max(parcels.blocks, 1U)),
                        static_cast<int>(parcel_chooser_.ThreadsFor(parcels)),
                        BytesOf(parcels_),
                        {}};
  }
  if (packets) return EncodePackets(call, *packets);
  RETURN_IF_ERROR(scheduler_.Make(call));
  const Plan& plan = scheduler_.plan();
  short_plan_.call = ArgumentsOf(call);
  if (!Shorten(plan, short_plan_)) return EncodePlan(call);
  return KernelLaunch{kernels_.short_plan,
                      static_cast<int>(plan.busy_lanes()),
                      ThreadsForShortPlan(plan, kernels_.block_threads),
                      BytesOf(short_plan_),
                      {}};
}

absl::StatusOr<KernelLaunch> CallEncoder::EncodeOne(const Call& call) {
  if (const std::optional<PacketLaunch> packets = PacketsFor(call)) {
    return EncodePackets(call, *packets);
  }
  RETURN_IF_ERROR(scheduler_.Make(call));
  return EncodePlan(call);
}

std::optional<PacketLaunch> CallEncoder::PacketsFor(const Call& call) const {
  return ChoosePackets(call, wiring_.rank, wiring_.placement.rank_count(), wiring_.geometry.layout);
}

KernelLaunch CallEncoder::EncodePackets(const Call& call, const PacketLaunch& packets) {
  // Whole waves, and if there is room one more for the greetings.
  const int most = kernels_.block_threads;
  const int wave = kernels_.device->properties().wave_size;
  const int workers = std::min(most, static_cast<int>(RoundUp(packets.workers, wave)));
  packets_.call = ArgumentsOf(call);
  packets_.exchange = packets.exchange;
  packets_.workers = workers;
  return {kernels_.packets[LoadedKernels::WidthFor(wiring_.placement.rank_count())],
          static_cast<int>(packets.blocks),
          std::min(most, workers + wave),
          BytesOf(packets_),
          {}};
}

KernelLaunch CallEncoder::EncodePlan(const Call& call) {
  const Plan& plan = scheduler_.plan();
  if (wiring_.placement.rank_count() == 1 && plan.move_count == 0) return {};
  plan_.call = ArgumentsOf(call);
  plan_.scalar = call.scalar;
  plan_.outline = static_cast<const PlanOutline&>(plan);
  plan_.word_count = PackedWords(plan);
  const bool is_long = plan_.word_count > PlanArguments::kInlineWords;
  Pack(plan, is_long ? long_plan_ : plan_.words);
  plan_.parcels.blocks = 0;
  if (MayHaveParcels(call)) parcel_chooser_.FromPairs(call, plan_.parcels);
  plan_.has_parcels = plan_.parcels.blocks != 0;
  const uint32_t blocks = std::max(plan.busy_lanes(), plan_.parcels.blocks);
  return {kernels_.plan, static_cast<int>(blocks), kernels_.block_threads, BytesOf(plan_),
          std::as_bytes(std::span(long_plan_, is_long ? plan_.word_count : 0))};
}

CallArguments CallEncoder::ArgumentsOf(const Call& call) const {
  return {.state = state_,
          .status = status_,
          .input = call.input,
          .output = call.output,
          .signature = Signature::Of(call),
          .arithmetic = Arithmetic::Of(call, wiring_.placement.rank_count()),
          .layout = wiring_.geometry.layout,
          .packet_period = wiring_.geometry.packet_period,
          .neighbour_count = static_cast<uint32_t>(wiring_.neighbours().size()),
          .self = static_cast<uint32_t>(wiring_.self())};
}

}  // namespace rccl
