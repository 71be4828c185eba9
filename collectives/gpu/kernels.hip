// The library's kernels. Profilers tell communication from compute by the prefix of their names.

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include "collectives/gpu/device_batch.h"
#include "collectives/gpu/device_direct.h"
#include "collectives/gpu/device_group.h"
#include "collectives/gpu/device_mail.h"
#include "collectives/gpu/device_messages.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/device_parcels.h"
#include "collectives/gpu/device_plan.h"
#include "collectives/gpu/device_root.h"
#include "collectives/gpu/device_short_plan.h"
#include "collectives/gpu/device_signals.h"
#include "collectives/gpu/kernel_arguments.h"

DEVICE_KERNEL(ncclPackets2, rccl::PacketArguments) { rccl::RunPackets<2>(argument); }
DEVICE_KERNEL(ncclPackets4, rccl::PacketArguments) { rccl::RunPackets<4>(argument); }
DEVICE_KERNEL(ncclPackets8, rccl::PacketArguments) { rccl::RunPackets<8>(argument); }

DEVICE_KERNEL(ncclParcels, rccl::ParcelArguments) {
  if (argument.call.state != nullptr) rccl::RunParcels(argument, nullptr);
}

DEVICE_KERNEL(ncclParcelSums, rccl::ParcelArguments) {
  DEVICE_SHARED uint64_t terms[device::kMaxBlockThreads];
  if (argument.call.state != nullptr) rccl::RunParcels(argument, terms);
}

DEVICE_KERNEL(ncclBatch2, rccl::BatchArguments) {
  DEVICE_SHARED rccl::BatchState shared;
  if (argument.call.state != nullptr) rccl::BatchRunner<2>(argument, shared).Run();
}

DEVICE_KERNEL(ncclBatch4, rccl::BatchArguments) {
  DEVICE_SHARED rccl::BatchState shared;
  if (argument.call.state != nullptr) rccl::BatchRunner<4>(argument, shared).Run();
}

DEVICE_KERNEL(ncclBatch8, rccl::BatchArguments) {
  DEVICE_SHARED rccl::BatchState shared;
  if (argument.call.state != nullptr) rccl::BatchRunner<8>(argument, shared).Run();
}

DEVICE_KERNEL(ncclPlan, rccl::PlanArguments) {
  DEVICE_SHARED rccl::LaneState shared;
  if (argument.call.state == nullptr) return;
  rccl::LaneRunner(argument, rccl::DeviceCall(argument.call), shared).Run();
}

DEVICE_KERNEL(ncclShortPlan, rccl::ShortPlanArguments) {
  DEVICE_SHARED rccl::ShortPlanState shared;
  if (argument.call.state != nullptr) rccl::ShortPlanRunner(argument, shared).Run();
}

DEVICE_KERNEL(ncclDirect, rccl::LoneDirectArguments) {
  DEVICE_SHARED rccl::DirectState direct;
  DEVICE_SHARED rccl::LaneState lane;
  if (argument.attempt.call.state == nullptr) return;
  const rccl::DeviceCall call(argument.attempt.call);
  if (rccl::DirectRunner(argument.attempt, argument.packets.ports, call, direct)
          .Run(device::kKernelsEndWithRelease)) {
    return;
  }
  if (device::BlockIndex() >= argument.staging_blocks) return call.Count();
  if (argument.has_plan) return rccl::LaneRunner(argument.plan, call.Greeted(), lane).Run();
  rccl::RunPackets<rccl::kMaxPacketRanks>(argument.packets, call.Greeted(),
                                          argument.staging_blocks);
}

DEVICE_KERNEL(ncclGroup, rccl::GroupArguments) {
  DEVICE_SHARED rccl::GroupState shared;
  rccl::RunGroup(argument, shared);
}

DEVICE_KERNEL(ncclSendRecv, rccl::MessageArguments) {
  DEVICE_SHARED rccl::PostState shared;
  if (argument.state != nullptr) rccl::PostRunner(argument, shared).Run();
}

DEVICE_KERNEL(ncclMail, rccl::MailArguments) {
  DEVICE_SHARED rccl::MailState shared;
  if (argument.state != nullptr) rccl::MailRunner(argument, shared).Run();
}

DEVICE_KERNEL(ncclSignals, rccl::SignalArguments) {
  if (argument.state != nullptr) rccl::RunSignals(argument, device::ThreadIndex());
}

DEVICE_KERNEL(ncclRootCopies, rccl::RootArguments) {
  DEVICE_SHARED rccl::RootState shared;
  rccl::RunRootCopies(argument, shared);
}

DEVICE_KERNEL(ncclBias, rccl::BiasArguments) {
  const uint64_t unit = rccl::UnitWeight(argument.fold.type);
  const uint64_t threads = uint64_t{device::BlockCount()} * device::BlockSize();
  for (uint64_t at =
           8 * (uint64_t{device::BlockIndex()} * device::BlockSize() + device::ThreadIndex());
       at < argument.size_bytes; at += 8 * threads) {
    const auto valid =
        static_cast<uint32_t>(argument.size_bytes - at < 8 ? argument.size_bytes - at : 8);
    const uint64_t words[] = {rccl::LoadWord(argument.output + at, valid),
                              rccl::LoadWord(argument.bias + at, valid)};
    rccl::StoreWord(
        argument.output + at,
        rccl::FoldAnyWords(argument.fold, words, 2, [&](int /*source*/) { return unit; }), valid);
  }
}

DEVICE_KERNEL(ncclArgumentPiece, rccl::ArgumentPiece) {
  for (uint32_t i = device::ThreadIndex(); i < argument.word_count; i += device::BlockSize()) {
    device::Store(argument.to + i, argument.words[i]);
  }
}
