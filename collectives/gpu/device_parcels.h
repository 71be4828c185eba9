// Copies by packets in which each thread deals with one peer, so that each pair may have its own
// size, and a thread has little to do. The packets are those of device_packets.h, so peers need not
// use the same kernel.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_access.h"
#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// One thread receives the very words of a pair that it has sent, so they may be in the same place.
class ParcelWorker {
 public:
  DEVICE_FUNCTION ParcelWorker(const CallArguments& arguments, const Parcels& parcels,
                               const Port* ports, const DeviceCall& call)
      : arguments_(arguments),
        parcels_(parcels),
        ports_(ports),
        call_(call),
        rank_(device::ThreadIndex() >> parcels.run_shift) {}

  DEVICE_FUNCTION void SendAll() const {
    if (!works()) return;
    const Parcel& parcel = parcels_.by_rank[rank_];
    const uint32_t end = parcel.send_bytes;
#pragma unroll 1
    for (uint32_t at = first(); at < end; at += step()) {
      // It is under way before the call's sequence number is needed.
      const uint64_t word = LoadWord(parcel.from + at, end - at);
      if (call_.cancelled()) return;
      if (rank_ == arguments_.self) {
        StoreWord(parcel.to + at, word, end - at);
      } else {
        Packet(word, call_.packet_flag()).Store(ports_[rank_].out + PacketAt(at));
      }
    }
  }

  DEVICE_FUNCTION void ReceiveAll() const {
    if (!works() || rank_ == arguments_.self) return;
    const Parcel& parcel = parcels_.by_rank[rank_];
    const uint32_t end = parcel.receive_bytes;
    const uint32_t flag = device::Pinned(call_.packet_flag());
#pragma unroll 1
    for (uint32_t at = first(); at < end; at += step()) {
      const std::byte* from = ports_[rank_].in + PacketAt(at);
      Packet packet;
      const bool came = call_.Await([&]() -> uint64_t {
        packet.Load(from);
        return packet.Has(flag) ? 0 : 1U << rank_;
      });
      if (!came) return;
      StoreWord(parcel.to + at, packet.word(), end - at);
    }
  }

 private:
  DEVICE_FUNCTION bool works() const {
    return rank_ < arguments_.neighbour_count && device::BlockIndex() < parcels_.blocks;
  }
  // In bytes of a parcel.
  DEVICE_FUNCTION uint32_t first() const {
    return 8 * (device::ThreadIndex() + ((device::BlockIndex() - rank_) << parcels_.run_shift));
  }
  DEVICE_FUNCTION uint32_t step() const { return 8 * parcels_.blocks << parcels_.run_shift; }
  DEVICE_FUNCTION uint32_t PacketAt(uint32_t at) const {
    return arguments_.layout.PacketsAt(call_.sequence()) + 2 * at;
  }

  const CallArguments& arguments_;
  const Parcels& parcels_;
  const Port* const ports_;
  const DeviceCall& call_;
  const uint32_t rank_;
};

// For a call that is all parcels. It greets as RunPackets does.
DEVICE_FUNCTION void RunParcels(const ParcelArguments& arguments) {
  const DeviceCall call(arguments.call);
  const ParcelWorker worker(arguments.call, arguments.parcels, arguments.ports, call);
  worker.SendAll();
  if (call.cancelled()) return call.Skip();
  if (const uint32_t peer = PeerToGreet(arguments.call); peer != arguments.call.self) {
    const Port port = arguments.ports[peer];
    const Parcel parcel = arguments.parcels.by_rank[peer];
    const Signature whole = arguments.call.signature;
    const bool by_pair = whole.collective() == Collective::kAllToAllV;
    DeviceCall::Heard heard;
    call.Greet(port, by_pair ? Signature{parcel.send_bytes, whole.kind} : whole, 0);
    call.AwaitGreeting(peer, port, by_pair ? Signature{parcel.receive_bytes, whole.kind} : whole,
                       heard);
  }
  worker.ReceiveAll();
  device::Barrier();
  call.Count();
}

}  // namespace rccl
