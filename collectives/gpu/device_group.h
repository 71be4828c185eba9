// The kernel that runs several collectives in one launch, each just as its own kernel would.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_direct.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/device_plan.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A block's shared memory.
struct GroupState {
  LaneState lane;
  DirectState direct;
  // The running entry's.
  alignas(16) std::byte arguments[sizeof(PlanArguments)];
  uint64_t abandoned;
};

DEVICE_FUNCTION void LoadEntry(const GroupArguments& group, uint32_t at,
                               GroupArguments::Entry entry, GroupState& shared) {
  const auto put = [&](uint32_t offset, const auto& value) {
    __builtin_memcpy(__builtin_assume_aligned(shared.arguments + offset, 8), &value, sizeof value);
  };
  for (uint32_t i = device::ThreadIndex(); i < entry.word_count; i += device::BlockSize()) {
    put(8 * i, group.words[at + i]);
  }
  if (const uint32_t rank = device::ThreadIndex();
      entry.kind == GroupArguments::Entry::kPackets && rank < kMaxPacketRanks) {
    put(offsetof(PacketArguments, ports) + rank * sizeof(Port), group.ports[rank]);
  }
  // One thread, since other blocks may give up at any time.
  if (device::ThreadIndex() == device::BlockSize() - 1) {
    static_assert(offsetof(CallArguments, state) == 0);
    shared.abandoned =
        device::LoadRelaxed(&__builtin_bit_cast(KernelState*, group.words[at])->abandoned);
  }
}

DEVICE_FUNCTION void RunGroup(const GroupArguments& group, GroupState& shared) {
  const auto& packets = *reinterpret_cast<const PacketArguments*>(shared.arguments);
  const auto& plan = *reinterpret_cast<const PlanArguments*>(shared.arguments);
  const auto& direct = *reinterpret_cast<const DirectArguments*>(shared.arguments);
  const auto& common = *reinterpret_cast<const CallArguments*>(shared.arguments);
  const auto entry_at = [&](uint32_t at) {
    return __builtin_bit_cast(GroupArguments::Entry, group.words[at]);
  };
  bool greeted = false;
#pragma unroll 1
  for (uint32_t at = 0; at < group.word_count;) {
    const GroupArguments::Entry entry = entry_at(at);
    LoadEntry(group, at + 1, entry, shared);
    at += 1 + entry.word_count;
    device::Barrier();
    if (shared.abandoned != 0) [[unlikely]] {
      NoteIfSuspended(common.status, shared.abandoned);
      // With this count the next kernel cannot take itself for a call that gave up.
      return DeviceCall::SetCount(common, UINT64_MAX);
    }
    const DeviceCall call = DeviceCall(common, 0).Greeted(greeted);
    greeted = false;
    if (entry.kind == GroupArguments::Entry::kDirect) {
      greeted = !DirectRunner(direct, group.ports, call, shared.direct).Run(/*released=*/false);
      if (greeted) continue;
      at += 1 + entry_at(at).word_count;
    } else if (device::BlockIndex() >= entry.blocks) {
      device::Barrier();
      call.Count();
    } else if (entry.kind == GroupArguments::Entry::kPlan) {
      LaneRunner(plan, call, shared.lane).Run();
    } else {
      RunPackets<kMaxPacketRanks>(packets, call, entry.blocks);
    }
    if (at == group.word_count) return;
    device::Barrier();
    if (device::BlockCount() > 1) {
      AwaitAllBlocks(common, call);
      device::Barrier();
    }
  }
}

}  // namespace rccl
