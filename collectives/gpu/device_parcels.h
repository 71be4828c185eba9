// Packets of which each thread deals with one peer, so that each pair may have its own
// size, and a thread has little to do. The packets are those of device_packets.h, so peers need not
// use the same kernel.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_access.h"
#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_fold.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/device_sums.h"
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

  // In both, the words for this rank go to their places. Or each thread has at most one, and leaves
  // it in `terms`.
  DEVICE_FUNCTION void SendAll(uint64_t* terms = nullptr) const {
    if (!works()) return;
    const Parcel& parcel = parcels_.by_rank[rank_];
    const uint32_t end = parcel.send_bytes;
#pragma unroll 1
    for (uint32_t at = first(); at < end; at += step()) {
      // It is under way before the call's sequence number is needed.
      const uint64_t word = LoadWord(parcel.from + at, end - at);
      if (call_.cancelled()) return;
      if (rank_ == arguments_.self) {
        Keep(word, parcel.to + at, end - at, terms);
      } else {
        Packet(word, call_.packet_flag()).Store(ports_[rank_].out + PacketAt(at));
      }
    }
  }

  DEVICE_FUNCTION void ReceiveAll(uint64_t* terms = nullptr) const {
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
      Keep(packet.word(), parcel.to + at, end - at, terms);
    }
  }

  // For a common sum, after a barrier. The rank's own parcel says where it goes.
  DEVICE_FUNCTION void Sum(const uint64_t* terms) const {
    const Parcel& own = parcels_.by_rank[arguments_.self];
    const uint32_t at = first();
    if (rank_ != 0 || at >= own.receive_bytes) return;
    const uint32_t count = arguments_.neighbour_count;
    uint64_t words[kMaxPacketRanks];
#pragma unroll
    for (uint32_t k = 0; k < kMaxPacketRanks; ++k) {
      words[k] = k < count ? terms[(k << parcels_.run_shift) + device::ThreadIndex()] : 0;
    }
    const Arithmetic& arithmetic = arguments_.arithmetic;
    const auto sum = [&]<DataType T>() __attribute__((always_inline)) {
      return FoldWords<T, FoldOp::kWeightedSum>({}, words, static_cast<int>(count),
                                                [&](int /*source*/) { return arithmetic.weight; });
    };
    StoreWord(own.to + at, WithSumType(arithmetic.type, sum), own.receive_bytes - at);
  }

 private:
  static DEVICE_FUNCTION void Keep(uint64_t word, std::byte* to, uint32_t valid, uint64_t* terms) {
    if (terms == nullptr) return StoreWord(to, word, valid);
    terms[device::ThreadIndex()] = word;
  }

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

// For a call that is all parcels. It greets as RunPackets does. A sum has `terms`, a word of shared
// memory for each thread.
DEVICE_FUNCTION void RunParcels(const ParcelArguments& arguments, uint64_t* terms) {
  const DeviceCall call(arguments.call);
  const ParcelWorker worker(arguments.call, arguments.parcels, arguments.ports, call);
  worker.SendAll(terms);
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
  worker.ReceiveAll(terms);
  device::Barrier();
  if (terms != nullptr) worker.Sum(terms);
  call.Count();
}

}  // namespace rccl
