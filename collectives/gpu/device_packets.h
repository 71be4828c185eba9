// The kernel for small collectives on one host. Every 8-byte store carries 4 bytes of data and a
// flag, so data needs no fence and no second trip.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_access.h"
#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_fold.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A word of data on its way: each half of it, and a flag beside each.
class Packet {
 public:
  Packet() = default;
  DEVICE_FUNCTION Packet(uint64_t word, uint32_t flag)
      : parts_{static_cast<uint32_t>(word), flag, static_cast<uint32_t>(word >> 32), flag} {}

  DEVICE_FUNCTION void Load(const std::byte* from) {
    parts_ = __builtin_bit_cast(device::Vector, device::LoadPair(As<device::Pair>(from)));
  }
  DEVICE_FUNCTION void Store(std::byte* to) const {
    device::StorePair(As<device::Pair>(to), __builtin_bit_cast(device::Pair, parts_));
  }

  DEVICE_FUNCTION bool Has(uint32_t flag) const {
    return ((parts_[1] ^ flag) | (parts_[3] ^ flag)) == 0;
  }
  DEVICE_FUNCTION uint64_t word() const { return parts_[0] | uint64_t{parts_[2]} << 32; }

 private:
  device::Vector parts_;
};

// Moves single words of an Exchange among at most kRanks ranks. One thread handles the same word of
// every block, which makes it safe in place with no barrier. A `packet` is an offset in the
// regions.
//
// A lone wave needs tens of cycles for a branch or an argument, so the usual paths are straight
// runs of predicated accesses with everything else computed beforehand.
template <int kRanks>
class PacketMover {
 public:
  DEVICE_FUNCTION PacketMover(const CallArguments& arguments, const Port* ports,
                              const DeviceCall& call, const Exchange& exchange,
                              const std::byte* const& input, std::byte* const& output)
      : arguments_(arguments),
        ports_(ports),
        call_(call),
        exchange_(exchange),
        input_(input),
        output_(output) {}

  DEVICE_FUNCTION void Read(uint32_t ranks, uint32_t word, uint64_t (&values)[kRanks]) const {
    const uint32_t stride = exchange_.input_stride;
    const uint64_t only = stride == 0 && ranks != 0 ? ReadOne(0, word) : 0;
#pragma unroll
    for (uint64_t& value : values) value = only;
    if (stride == 0 || ranks == 0) return;
    if (word < exchange_.plain_words) {
      const std::byte* from = input_ + size_t{word} * 8;
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank, from += stride) {
        if (Has(ranks, rank)) values[rank] = device::Load(As<uint64_t>(from));
      }
      return;
    }
    if (word < exchange_.even_words) return ReadEven(ranks, word, values);
    ForEachPiece(word, [&]<typename Unit>(Unit, uint32_t at) __attribute__((always_inline)) {
      // No load waits for another, since none is used under its condition.
      Unit units[kRanks] = {};
      ForEachBlock(ranks, stride, at,
                   [&](int rank, uint32_t offset) __attribute__((always_inline)) {
                     units[rank] = device::Load(As<Unit>(input_ + offset));
                   });
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) values[rank] |= uint64_t{units[rank]} << at % 8 * 8;
    });
  }

  DEVICE_FUNCTION void Put(uint32_t ranks, uint32_t packet, uint32_t flag,
                           const uint64_t (&values)[kRanks]) const {
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      std::byte* to = ports_[rank].out + packet;
      if (Has(ranks, rank)) Packet(values[rank], flag).Store(to);
    }
  }

  // Returns false if the kernel must end.
  DEVICE_FUNCTION bool Receive(uint32_t word, bool first_pass, uint32_t flag, uint32_t packet,
                               uint32_t shared_packet) const {
    const uint32_t self = arguments_.self;
    const uint32_t peers = ((1U << arguments_.neighbour_count) - 1) & ~(1U << self);
    const uint32_t wanted = first_pass ? exchange_.receive_from : peers;
    const uint32_t others = wanted & peers;
    const uint64_t own = wanted != others ? ReadOne(self, word) : 0;
    uint64_t values[kRanks] = {};
    if (!Take(others, device::Pinned(first_pass ? packet : shared_packet), flag, values)) {
      return false;
    }
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) values[rank] = Has(others, rank) ? values[rank] : own;
    if (!first_pass || exchange_.mode == Exchange::kCopy) {
      Write(wanted, word, values);
      return true;
    }

    const Arithmetic& arithmetic = arguments_.arithmetic;
    uint64_t result = 0;
    if (exchange_.mode == Exchange::kCopyAndShare) [[unlikely]] {
#pragma unroll
      for (const uint64_t value : values) result |= value;
    } else {
      result = FoldAnyWords(arithmetic.FoldAt(true, true), values,
                            static_cast<int>(arguments_.neighbour_count),
                            [&](int /*source*/) { return arithmetic.weight; });
    }
    if (exchange_.sliced()) {
#pragma unroll
      for (uint64_t& value : values) value = result;
      Put(peers, device::Pinned(shared_packet), flag, values);
    }
    WriteOne(self, word, result);
    return true;
  }

 private:
  static DEVICE_FUNCTION bool Has(uint32_t ranks, int rank) { return (ranks >> rank & 1) != 0; }

  // Of the word in the block at `block`.
  DEVICE_FUNCTION uint32_t ValidBytes(uint32_t block, uint32_t word) const {
    const uint32_t in_buffer = exchange_.limit - Lesser(exchange_.limit, block + word * 8);
    return Lesser(exchange_.block_bytes - word * 8, in_buffer);
  }

  // By halves: the loads of whole words would outgrow the registers.
  DEVICE_FUNCTION void ReadEven(uint32_t ranks, uint32_t word, uint64_t (&values)[kRanks]) const {
#pragma unroll 1
    for (uint32_t at = 0; at < 8; at += 4) {
      const std::byte* from = input_ + (word * 8 + at);
      uint32_t low[kRanks] = {};
      uint32_t high[kRanks] = {};
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank, from += exchange_.input_stride) {
        if (Has(ranks, rank)) low[rank] = device::Load(As<uint16_t>(from));
        if (Has(ranks, rank)) high[rank] = device::Load(As<uint16_t>(from + 2));
      }
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        // Pinned, or each shift would join its load's condition, and wait there.
        const uint32_t half = low[rank] + (device::Pinned(high[rank]) << 16);
        values[rank] = values[rank] >> 32 | uint64_t{half} << 32;
      }
    }
  }

  DEVICE_FUNCTION uint64_t ReadOne(uint32_t rank, uint32_t word) const {
    const uint32_t block = rank * exchange_.input_stride;
    const std::byte* from = input_ + (block + word * 8);
    if (word < exchange_.plain_words) return device::Load(As<uint64_t>(from));
    if (word < exchange_.even_words) return LoadEvenWord(from);
    return LoadWord(from, ValidBytes(block, word));
  }

  DEVICE_FUNCTION void WriteOne(uint32_t rank, uint32_t word, uint64_t value) const {
    const uint32_t block = rank * exchange_.output_stride;
    std::byte* to = output_ + (block + word * 8);
    if (word < exchange_.plain_words) return device::Store(As<uint64_t>(to), value);
    if (word < exchange_.even_words) return StoreEvenWord(to, value);
    StoreWord(to, value, ValidBytes(block, word));
  }

  DEVICE_FUNCTION void Write(uint32_t ranks, uint32_t word,
                             const uint64_t (&values)[kRanks]) const {
    const uint32_t stride = exchange_.output_stride;
    if (word < exchange_.plain_words) {
      std::byte* to = output_ + size_t{word} * 8;
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank, to += stride) {
        if (Has(ranks, rank)) device::Store(As<uint64_t>(to), values[rank]);
      }
      return;
    }
    if (word < exchange_.even_words) {
      std::byte* to = output_ + size_t{word} * 8;
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank, to += stride) {
        if (Has(ranks, rank)) StoreEvenWord(to, values[rank]);
      }
      return;
    }
    ForEachPiece(word, [&]<typename Unit>(Unit, uint32_t at) __attribute__((always_inline)) {
      ForEachBlock(ranks, stride, at,
                   [&](int rank, uint32_t offset) __attribute__((always_inline)) {
                     device::Store(As<Unit>(output_ + offset),
                                   static_cast<Unit>(values[rank] >> at % 8 * 8));
                   });
    });
  }

  // For any other word. `job` gets each piece's offset in the blocks.
  template <typename Job>
  DEVICE_FUNCTION void ForEachPiece(uint32_t word, const Job& job) const {
    const uint32_t end = Lesser(8 * word + 8, exchange_.block_bytes);
    WithUnitOf(exchange_.skew, [&](auto unit) __attribute__((always_inline)) {
#pragma unroll 1
      for (uint32_t at = 8 * word; at < end; at += sizeof unit) job(unit, at);
    });
  }

  // For those of `ranks` whose blocks have such a piece. `job` gets its offset in the buffer.
  template <typename Job>
  DEVICE_FUNCTION void ForEachBlock(uint32_t ranks, uint32_t stride, uint32_t at,
                                    const Job& job) const {
    // Pinned, or all ranks' offsets would stay in registers.
    const uint32_t step = device::Pinned(stride);
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank, at += step) {
      if (Has(ranks, rank) && at < exchange_.limit) job(rank, at);
    }
  }

  // Fills the values of `ranks`.
  DEVICE_FUNCTION bool Take(uint32_t ranks, uint32_t packet, uint32_t flag,
                            uint64_t (&values)[kRanks]) const {
    Packet packets[kRanks];
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) packets[rank] = Packet(values[rank], flag);
    const bool came = call_.Await([&]() -> uint64_t {
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        const std::byte* from = ports_[rank].in + packet;
        if (Has(ranks, rank)) packets[rank].Load(from);
      }
      uint32_t missing = 0;
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) missing |= packets[rank].Has(flag) ? 0 : 1U << rank;
      return missing;
    });
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) values[rank] = packets[rank].word();
    return came;
  }

  const CallArguments& arguments_;
  const Port* const ports_;
  const DeviceCall& call_;
  const Exchange& exchange_;
  const std::byte* const& input_;
  std::byte* const& output_;
};

// One thread's words of a call.
template <int kRanks>
class PacketWorker {
 public:
  // It has every `step`-th word from `first`.
  DEVICE_FUNCTION PacketWorker(const PacketArguments& arguments, const DeviceCall& call,
                               uint32_t first, uint32_t step)
      : mover_(arguments.call, arguments.ports, call, arguments.exchange, arguments.call.input,
               arguments.call.output),
        layout_(arguments.call.layout),
        exchange_(arguments.exchange),
        call_(call),
        first_(first),
        step_(step) {}

  DEVICE_FUNCTION void SendAll() {
    if (first_ >= exchange_.words()) return;
    // The first loads are under way before the call's sequence number is needed.
    const uint32_t send_to = exchange_.send_to;
    uint64_t values[kRanks];
    mover_.Read(send_to, first_, values);
    if (call_.cancelled()) return;
    flag_ = device::Pinned(call_.packet_flag());
    area_ = device::Pinned(layout_.PacketsAt(call_.sequence()));
#pragma unroll 1
    for (uint32_t word = first_;;) {
      mover_.Put(send_to, area_ + 16 * word, flag_, values);
      word += step_;
      if (word >= exchange_.words()) break;
      mover_.Read(send_to, word, values);
    }
  }

  DEVICE_FUNCTION void ReceiveAll() const {
    const int passes = exchange_.sliced() ? 2 : exchange_.receive_from != 0;
#pragma unroll 1
    for (int pass = 0; pass < passes; ++pass) {
#pragma unroll 1
      for (uint32_t word = first_; word < exchange_.words(); word += step_) {
        // The shared blocks lie after the first pass's packets.
        const uint32_t packet = area_ + 16 * word;
        if (!mover_.Receive(word, pass == 0, flag_, packet, packet + 16 * exchange_.words())) {
          return;
        }
      }
    }
  }

 private:
  const PacketMover<kRanks> mover_;
  const RegionLayout& layout_;
  const Exchange& exchange_;
  const DeviceCall& call_;
  const uint32_t first_;
  const uint32_t step_;
  uint32_t flag_ = 0;
  uint32_t area_ = 0;  // This call's packets, as an offset in the regions.
};

// Block 0's last threads exchange the greetings, beside the data's trip. Unless the block is full
// they do nothing else. The other threads get this rank itself.
DEVICE_FUNCTION uint32_t PeerToGreet(const CallArguments& arguments) {
  const uint32_t peer = device::BlockSize() - 1 - device::ThreadIndex();
  const uint32_t self = arguments.self;
  return device::BlockIndex() == 0 && peer < arguments.neighbour_count ? peer : self;
}

template <int kRanks>
DEVICE_FUNCTION void RunPackets(const PacketArguments& arguments, const DeviceCall& call,
                                uint32_t blocks) {
  const uint32_t thread = device::ThreadIndex();
  const uint32_t workers = arguments.workers;
  PacketWorker<kRanks> worker(
      arguments, call, thread < workers ? device::BlockIndex() * workers + thread : UINT32_MAX,
      blocks * workers);
  worker.SendAll();
  if (call.cancelled()) return call.Skip();
  if (const uint32_t peer = PeerToGreet(arguments.call); peer != arguments.call.self) {
    const Port port = arguments.ports[peer];
    DeviceCall::Heard heard;
    call.Greet(port, arguments.call.signature, 0);
    call.AwaitGreeting(peer, port, arguments.call.signature, heard);
  }
  worker.ReceiveAll();
  device::Barrier();
  call.Count();
}

template <int kRanks>
DEVICE_FUNCTION void RunPackets(const PacketArguments& arguments) {
  if (arguments.call.state == nullptr) return;
  RunPackets<kRanks>(arguments, DeviceCall(arguments.call), device::BlockCount());
}

}  // namespace rccl
