// The kernel for the usual plans on one host. It sends and receives just what device_plan.h would,
// so peers need not use the same kernel. But the host has done all that does not depend on the lane
// or on earlier calls, since a kernel's code is cold and each instruction counts.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_flows.h"
#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A block's shared memory, much as LaneState.
struct ShortPlanState {
  ShortPlanArguments::Tables tables;
  // Each flow's messages before a round, by round % 4.
  uint64_t messages[4][ShortPlanArguments::kMaxFlows];
  Transfer transfers[ShortPlanArguments::kMaxMoves];
  std::byte* addresses[ShortPlanArguments::kMaxOperands];
  uint64_t weights[kMaxFoldSources];
  uint64_t sequence;  // In registers, all that follows from it would stay there too, and spill.
  bool failed;
};

// Each block is a lane, and works in rounds as LaneRunner does.
class ShortPlanRunner {
 public:
  DEVICE_FUNCTION ShortPlanRunner(const ShortPlanArguments& arguments, ShortPlanState& shared)
      : arguments_(arguments),
        outline_(arguments.outline),
        layout_(arguments.call.layout),
        shared_(shared) {}

  DEVICE_FUNCTION void Run() const {
    const DeviceCall call(arguments_.call);
    Load(call);
    if (call.cancelled()) return call.Skip();
    device::Barrier();
    call.Count();
    if (const uint32_t peer = PeerToGreet(arguments_.call); peer != arguments_.call.self) {
      call.Greet(shared_.tables.ports[peer], arguments_.call.signature, 0);
    }
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      const uint32_t first_stage = FirstStage(round);
      if (round > 0 && IndexFrom(kSignals) < Arguments::kMaxFlows) {
        Signal(round, IndexFrom(kSignals));
      }
      const uint32_t flow = IndexFrom(kWaits);
      if (first_stage > outline_.last_stage) {
        if (flow < Arguments::kMaxFlows) {
          device::Store(MessagesOf(flow), shared_.messages[round % 4][flow]);
        }
        return;
      }
      if (flow < Arguments::kMaxFlows) AwaitMessage(round, flow);
      FindAddresses(round);
      if (round == 1) AwaitGreetings();
      device::Barrier();
      if (shared_.failed) return;
      MoveAll(first_stage, Lesser(round, outline_.last_stage));
      device::Barrier();
    }
  }

 private:
  using Arguments = ShortPlanArguments;
  // For IndexFrom.
  enum FirstThread : uint32_t { kSignals = 0, kWaits = 64, kAddresses = 128, kTransfers = 192 };

  static DEVICE_FUNCTION uint32_t lane() { return device::BlockIndex(); }
  DEVICE_FUNCTION DeviceCall running() const {
    return DeviceCall::Running(arguments_.call, shared_.sequence);
  }

  DEVICE_FUNCTION uint64_t* MessagesOf(uint32_t flow) const {
    return &arguments_.call.state->messages[lane()][flow / 2][flow % 2];
  }

  // For a stage that is not past the round.
  DEVICE_FUNCTION uint32_t ChunkAt(uint32_t round, uint32_t stage) const {
    return lane() + (round - stage) * outline_.lanes;
  }

  // The first stage that the lane's last chunk has not left.
  DEVICE_FUNCTION uint32_t FirstStage(uint32_t round) const {
    uint32_t first = 0;
#pragma unroll
    for (uint32_t stage = 0; stage < Arguments::kMaxStages; ++stage) {
      first += stage < round && ChunkAt(round, stage) >= outline_.chunks ? 1 : 0;
    }
    return first;
  }

  DEVICE_FUNCTION void Load(const DeviceCall& call) const {
    const uint32_t flow = device::ThreadIndex();
    const uint64_t earlier = flow < Arguments::kMaxFlows ? device::Load(MessagesOf(flow)) : 0;
    const uint32_t size_bytes =
        offsetof(Arguments::Tables, operands) + outline_.operand_count * sizeof(Arguments::Operand);
    using Word __attribute__((may_alias)) = uint64_t;
    ForEachAcrossWaves(size_bytes / 8, [&](uint32_t i) __attribute__((always_inline)) {
      reinterpret_cast<Word*>(&shared_.tables)[i] =
          reinterpret_cast<const Word*>(&arguments_.tables)[i];
    });
    if (flow >= Arguments::kMaxFlows) return;
    shared_.messages[0][flow] = earlier;
    shared_.weights[flow % kMaxFoldSources] = arguments_.call.arithmetic.weight;
    shared_.sequence = call.sequence();
    shared_.failed = false;
  }

  DEVICE_FUNCTION void FindAddresses(uint32_t round) const {
#pragma unroll 1
    for (uint32_t i = IndexFrom(kAddresses); i < outline_.operand_count; i += device::BlockSize()) {
      const Arguments::Operand operand = shared_.tables.operands[i];
      const auto message =
          static_cast<uint32_t>(shared_.messages[round % 4][operand.flow % Arguments::kMaxFlows]);
      const uint32_t slot = lane() * layout_.depth + (message & (layout_.depth - 1));
      const uint32_t offset = operand.flow == Arguments::kMaxFlows
                                  ? ChunkAt(round, operand.stage) * operand.advance
                                  : slot * layout_.slot_stride();
      shared_.addresses[i] = operand.address + offset;
    }
    if (const uint32_t i = IndexFrom(kTransfers); i < outline_.move_count) {
      const Arguments::Move move = shared_.tables.moves[i];
      const uint32_t start = Lesser(move.limit, ChunkAt(round, move.stage) * move.advance);
      const uint32_t size_bytes = Lesser(move.size_bytes, move.limit - start);
      const bool sums = move.source_count > 1;
      // A sum's last bytes go as those of a tile that is not aligned.
      shared_.transfers[i] = MakeTransfer<SkewedPairs::kApart>(
          {.first_operand = move.first_operand,
           .source_count = move.source_count,
           .target_count = move.target_count,
           .flags = static_cast<uint8_t>(sums ? Move::kFolds : 0)},
          arguments_.call.arithmetic, size_bytes, move.skew | (sums ? size_bytes % 16 : 0));
    }
  }

  // Or room for one, if the flow has one in this round.
  DEVICE_FUNCTION void AwaitMessage(uint32_t round, uint32_t flow) const {
    const bool sends = flow % 2 == kSend;
    std::byte* in = shared_.tables.ports[flow / 2].in;
    const Arguments::Flow own = shared_.tables.flows[flow];
    const uint32_t begun = own.stages & ((2U << Lesser(round, Arguments::kMaxStages)) - 1);
    const bool active = begun != 0 && ChunkAt(round, 31 - __builtin_clz(begun)) < own.chunks;
    const uint64_t message = shared_.messages[round % 4][flow];
    shared_.messages[(round + 1) % 4][flow] = message + (active ? 1 : 0);
    if (!active || !Turn::Needed(layout_, sends, message)) return;
    const Turn turn(layout_, in, sends, message);
    if (!running().Await([&]() -> uint64_t { return turn.HasCome() ? 0 : 1U << flow / 2; })) {
      shared_.failed = true;
    }
  }

  DEVICE_FUNCTION void AwaitGreetings() const {
    const uint32_t peer = PeerToGreet(arguments_.call);
    DeviceCall::Heard heard;
    if (peer != arguments_.call.self &&
        !running().AwaitGreeting(peer, shared_.tables.ports[peer], arguments_.call.signature,
                                 heard)) {
      shared_.failed = true;
    }
  }

  DEVICE_FUNCTION void MoveAll(uint32_t first_stage, uint32_t last_stage) const {
    const uint32_t first = arguments_.first_moves[first_stage];
    ForEachTile(shared_.transfers + first, arguments_.first_moves[last_stage + 1] - first,
                [&](const Transfer& transfer, uint32_t index) __attribute__((always_inline)) {
                  const Tile tile(transfer, shared_.addresses, index);
                  if (transfer.source_count == 1) return tile.Copy();
                  tile.Sum<SkewedPairs::kApart>(arguments_.call.arithmetic.type, shared_.weights);
                });
  }

  // For the round before this one.
  DEVICE_FUNCTION void Signal(uint32_t round, uint32_t flow) const {
    const uint64_t count = shared_.messages[round % 4][flow];
    if (count == shared_.messages[(round - 1) % 4][flow]) return;
    SignalFlow(layout_, shared_.tables.ports[flow / 2].out, flow % 2 == kSend, count);
  }

  const Arguments& arguments_;
  const PlanOutline& outline_;
  const RegionLayout& layout_;
  ShortPlanState& shared_;
};

}  // namespace rccl
