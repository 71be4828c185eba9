// The kernel that runs any plan. Each block is a lane.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_flows.h"
#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/device_parcels.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A block's shared memory.
struct LaneState {
  alignas(8) uint32_t plan[kMaxPlanWords];
  Port ports[kMaxLinks];
  // Each flow's messages before a round, by round % 4: some threads read those of this round and
  // the last while others count the next's.
  uint64_t messages[4][kMaxLinks][2];
  Transfer transfers[kMaxMoves];
  std::byte* addresses[kMaxOperands];
  // By whether a fold is a lowest one: the others have unit weights.
  uint64_t weights[2][kMaxFoldSources];
  uint32_t rounds;
  bool failed;
};

// Between two barriers all waves run a round's moves. Between the next two, single threads each
// signal or wait on one flow, or find one address, side by side.
class LaneRunner {
 public:
  DEVICE_FUNCTION LaneRunner(const PlanArguments& arguments, const DeviceCall& call,
                             LaneState& shared)
      : arguments_(arguments),
        outline_(arguments.outline),
        layout_(arguments.call.layout),
        shared_(shared),
        call_(call) {}

  DEVICE_FUNCTION void Run() const {
    Load();
    if (call_.cancelled()) return call_.Skip();
    device::Barrier();
    call_.Count();
    if (lane().index == 0) Greet();
    if (arguments_.has_parcels) [[unlikely]] {
      parcel_worker().SendAll();
    }
    const uint32_t rounds = shared_.rounds;
#pragma unroll 1
    for (uint32_t round = 0;; ++round) {
      if (round > 0) Signal(round - 1);
      if (round == rounds) break;
      FindAddresses(round);
      if (round == 1) AwaitGreetings();
      AwaitMessages(round);
      device::Barrier();
      if (shared_.failed) return;
      ForEachTile(shared_.transfers, outline_.move_count,
                  [&](const Transfer& transfer, uint32_t index)
                      __attribute__((always_inline)) { RunTile(transfer, index); });
      device::Barrier();
    }
    Finish(rounds);
    if (arguments_.has_parcels) [[unlikely]] {
      parcel_worker().ReceiveAll();
    }
  }

 private:
  // For IndexFrom.
  enum FirstThread : uint32_t { kSignals = 0, kWaits = 128, kGreetings = 256, kAddresses = 384 };

  template <typename Job>
  static DEVICE_FUNCTION void ForEach(uint32_t count, FirstThread first, const Job& job) {
#pragma unroll 1
    for (uint32_t i = IndexFrom(first); i < count; i += device::BlockSize()) job(i);
  }

  template <typename Job>
  DEVICE_FUNCTION void ForEachFlow(FirstThread first, const Job& job) const {
    ForEach(2 * outline_.link_count, first,
            [&](uint32_t flow) { job(flow / 2, static_cast<Direction>(flow % 2)); });
  }

  DEVICE_FUNCTION Lane lane() const { return {device::BlockIndex(), outline_.lanes}; }
  DEVICE_FUNCTION ParcelWorker parcel_worker() const {
    return {arguments_.call, arguments_.parcels, shared_.ports, call_};
  }
  DEVICE_FUNCTION bool IsRemote(uint32_t link) const {
    return link >= arguments_.call.neighbour_count;
  }
  DEVICE_FUNCTION const Link* links() const { return reinterpret_cast<const Link*>(shared_.plan); }
  DEVICE_FUNCTION const Move* moves() const {
    return reinterpret_cast<const Move*>(links() + outline_.link_count);
  }
  DEVICE_FUNCTION const Operand* operands() const {
    return reinterpret_cast<const Operand*>(moves() + outline_.move_count);
  }
  DEVICE_FUNCTION Signature SignatureOf(uint32_t link, Direction direction) const {
    return {links()[link].flows[direction].signed_bytes, arguments_.call.signature.kind};
  }

  DEVICE_FUNCTION SlotRange RangeOf(uint32_t link, Direction direction, uint32_t round) const {
    return SlotRange::Of(links(), moves(), outline_.move_count, operands(), link, direction, lane(),
                         round);
  }

  DEVICE_FUNCTION void Load() const {
    KernelState& state = *arguments_.call.state;
    ForEachFlow(kWaits, [&](uint32_t link, Direction direction) {
      const uint64_t region =
          device::Load(reinterpret_cast<uint64_t*>(state.ports + link) + direction);
      shared_.messages[0][link][direction] =
          device::Load(&state.messages[lane().index][link][direction]);
      Port& port = shared_.ports[link];
      (direction == 0 ? port.in : port.out) = __builtin_bit_cast(std::byte*, region);
    });
    if (arguments_.word_count <= PlanArguments::kInlineWords) {
      ForEach(arguments_.word_count, kAddresses,
              [&](uint32_t i) { shared_.plan[i] = arguments_.words[i]; });
    } else {
      ForEach(arguments_.word_count, kAddresses,
              [&](uint32_t i) { shared_.plan[i] = device::Load(state.long_arguments + i); });
    }
    ForEach(kMaxFoldSources, kSignals, [&](uint32_t i) {
      const Arithmetic& arithmetic = arguments_.call.arithmetic;
      shared_.weights[0][i] = UnitWeight(arithmetic.type);
      shared_.weights[1][i] = arithmetic.weights_by_rank
                                  ? WeightOf(arguments_.scalar, arithmetic.type)
                                  : arithmetic.weight;
    });
    ForEach(1, kGreetings, [&](uint32_t /*only*/) {
      shared_.rounds = outline_.RoundsOf(lane().index);
      shared_.failed = false;
    });
  }

  DEVICE_FUNCTION void Greet() const {
    const uint32_t self = arguments_.call.self;
    ForEach(arguments_.call.neighbour_count, kGreetings, [&](uint32_t link) {
      if (link == self) return;
      call_.Greet(shared_.ports[link], SignatureOf(link, kSend),
                  shared_.weights[1][self % kMaxFoldSources]);
    });
  }

  DEVICE_FUNCTION void AwaitGreetings() const {
    const uint32_t self = arguments_.call.self;
    const bool needs_weights = arguments_.call.arithmetic.weights_by_rank;
    if (lane().index != 0 && !needs_weights) return;
    ForEach(arguments_.call.neighbour_count, kGreetings, [&](uint32_t link) {
      if (link == self) return;
      DeviceCall::Heard heard;
      if (!call_.AwaitGreeting(link, shared_.ports[link], SignatureOf(link, kReceive), heard)) {
        shared_.failed = true;
      }
      // A lowest node of the tree is eight neighbours in a row.
      if (needs_weights && link / kMaxFoldSources == self / kMaxFoldSources) {
        shared_.weights[1][link % kMaxFoldSources] = heard.weight;
      }
    });
  }

  // A `header` is checked inside the spin, which a thread cannot leave while others of its wave
  // still wait.
  DEVICE_FUNCTION bool AwaitTurn(uint32_t link, Turn turn,
                                 const SlotHeader* header = nullptr) const {
    bool agreed = true;
    const bool came = call_.Await([&]() -> uint64_t {
      if (!turn.HasCome()) {
        return uint64_t{1} << (IsRemote(link) ? arguments_.call.self : link);
      }
      agreed =
          header == nullptr ||
          call_.Agree(link, links()[link].peer, SignatureOf(link, kReceive),
                      {device::Load(&header->signature[0]), device::Load(&header->signature[1])});
      return 0;
    });
    return came && agreed;
  }

  DEVICE_FUNCTION void AwaitMessages(uint32_t round) const {
    const uint32_t index = lane().index;
    if (outline_.link_count > arguments_.call.neighbour_count) {
      ForEachFlow(kWaits, [&](uint32_t link, Direction direction) {
        if (direction == kSend || !IsRemote(link)) return;
        if (!links()[link].flows[kReceive].Active(lane(), round)) return;
        // Release: the slot that the message will fill has been read.
        device::StoreRelease(
            RegionLayout::Expectation(shared_.ports[link].out, index),
            NetAddress::Pack(links()[link].peer, RangeOf(link, kReceive, round).begin,
                             shared_.messages[round % 4][link][kReceive] + 1));
      });
    }
    ForEachFlow(kWaits, [&](uint32_t link, Direction direction) {
      const bool active = links()[link].flows[direction].Active(lane(), round);
      const uint64_t message = shared_.messages[round % 4][link][direction];
      shared_.messages[(round + 1) % 4][link][direction] = message + (active ? 1 : 0);
      const bool sends = direction == kSend;
      if (!active || !Turn::Needed(layout_, sends, message)) return;
      std::byte* in = shared_.ports[link].in;
      const bool ok =
          AwaitTurn(link, Turn(layout_, in, sends, message),
                    !sends && IsRemote(link) ? layout_.Header(in, index, message) : nullptr);
      if (!ok) shared_.failed = true;
    });
  }

  DEVICE_FUNCTION void Signal(uint32_t round) const {
    ForEachFlow(kSignals, [&](uint32_t link, Direction direction) {
      const uint64_t count = shared_.messages[(round + 1) % 4][link][direction];
      if (count == shared_.messages[round % 4][link][direction]) return;
      std::byte* out = shared_.ports[link].out;
      if (direction == kSend && IsRemote(link)) {
        SlotHeader* header = layout_.Header(out, lane().index, count - 1);
        const Signature signature = SignatureOf(link, kSend);
        device::Store(&header->signature[0], signature.size_bytes);
        device::Store(&header->signature[1], signature.kind);
        const SlotRange range = RangeOf(link, kSend, round);
        device::Store(&header->extra,
                      NetAddress::Pack(links()[link].peer, range.begin, range.end - range.begin));
      }
      SignalFlow(layout_, out, direction == kSend, count);
    });
  }

  DEVICE_FUNCTION void Finish(uint32_t rounds) const {
    ForEachFlow(kWaits, [&](uint32_t link, Direction direction) {
      const uint64_t count = shared_.messages[rounds % 4][link][direction];
      device::Store(&arguments_.call.state->messages[lane().index][link][direction], count);
      // Once the call is over its process may exit, and the next may give the port another peer.
      if (direction == kSend && IsRemote(link)) {
        // Once it has room for a whole ring more, all have left.
        AwaitTurn(link, Turn(layout_, shared_.ports[link].in, true, count + layout_.depth - 1));
      }
    });
  }

  DEVICE_FUNCTION void FindAddresses(uint32_t round) const {
    constexpr uint32_t kJobs = kMaxFoldSources + kMaxTargets;
    ForEach(outline_.move_count * kJobs, kAddresses, [&](uint32_t job) {
      const Move& move = moves()[job / kJobs];
      const uint32_t k = job % kJobs;
      const uint32_t chunk = lane().ChunkAt(round, move.stage);
      const uint32_t size_bytes = move.BytesOf(chunk);
      if (k == 0) shared_.transfers[job / kJobs] = TransferOf(move, size_bytes);
      if (size_bytes == 0 || k >= uint32_t{move.source_count} + move.target_count) return;
      const Operand operand = operands()[move.first_operand + k];
      const Direction direction = k < move.source_count ? kReceive : kSend;
      std::byte*& address = shared_.addresses[move.first_operand + k];
      if (operand.is_user()) {
        address = direction == kSend
                      ? arguments_.call.output + move.output_offset
                      : const_cast<std::byte*>(arguments_.call.input) + move.input_offset;
        address += move.Start(chunk);
      } else {
        const Port& port = shared_.ports[operand.link()];
        address = layout_.Data(direction == kSend ? port.out : port.in, lane().index,
                               shared_.messages[round % 4][operand.link()][direction]) +
                  operand.offset();
      }
    });
  }

  DEVICE_FUNCTION Transfer TransferOf(const Move& move, uint32_t size_bytes) const {
    uint64_t skew = 0;
    if ((move.flags & Move::kReadsInput) != 0) {
      skew |= LowBits(arguments_.call.input) + move.input_offset;
    }
    if ((move.flags & Move::kWritesOutput) != 0) {
      skew |= LowBits(arguments_.call.output) + move.output_offset;
    }
    return MakeTransfer(move, arguments_.call.arithmetic, size_bytes, skew % 16);
  }

  DEVICE_FUNCTION void RunTile(const Transfer& transfer, uint32_t index) const {
    const Tile tile(transfer, shared_.addresses, index);
    if ((transfer.flags & Move::kFolds) == 0) return tile.Copy();
    const bool lowest = (transfer.flags & Move::kLowest) != 0;
    tile.Reduce(arguments_.call.arithmetic.FoldAt(lowest, (transfer.flags & Move::kTopmost) != 0),
                shared_.weights[lowest ? 1 : 0]);
  }

  const PlanArguments& arguments_;
  const PlanOutline& outline_;
  const RegionLayout& layout_;
  LaneState& shared_;
  const DeviceCall& call_;
};

}  // namespace rccl
