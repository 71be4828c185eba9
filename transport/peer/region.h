// The memory through which one rank writes to another. Also compiled into kernels.
//
// Each ordered pair of ranks has a region in the receiver's memory, so that ranks write remotely
// and poll locally. For each lane the region holds a ring of slots. Message n of a lane goes in
// slot n % depth; its sender then stores n + 1 in the slot's header. Once the receiver has used the
// message it stores n + 1 as the credit in the opposite region. Both stores release, and the loads
// that wait for them acquire.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rccl {

struct SlotHeader {
  uint64_t sequence;
  uint64_t signature[2];
  // To a rank of another host: the message's NetAddress. Else the user's.
  uint64_t extra;
};

// In one whole store: a rank of another host, a place in a slot, and a number of bytes or messages.
struct NetAddress {
  // Added to a rank: its one-sided traffic, which is apart from its sends and receives.
  static constexpr int kOneSided = 1 << 19;
  static constexpr uint32_t kOffsetUnit = 16;

  static constexpr uint64_t Pack(int peer, uint32_t offset, uint64_t number) {
    return static_cast<uint64_t>(peer) << 44 | uint64_t{offset / kOffsetUnit} << 24 |
           Number(number);
  }
  static constexpr int RankOf(int peer) { return peer & ~kOneSided; }
  static constexpr int Peer(uint64_t packed) { return static_cast<int>(packed >> 44); }
  static constexpr uint32_t Offset(uint64_t packed) {
    return (packed >> 24 & 0xfffff) * kOffsetUnit;
  }
  static constexpr uint32_t Number(uint64_t packed) { return packed & 0xffffff; }
};

// One rank's two regions with a peer. For the rank itself they are one.
struct Port {
  std::byte* in;
  std::byte* out;
};

// The same on all ranks.
struct RegionLayout {
  static constexpr uint32_t kLine = 128;

  uint32_t lanes = 1;
  uint32_t depth = 2;  // A power of two.
  uint32_t header_bytes = sizeof(SlotHeader);
  uint32_t slot_bytes = 0;
  // Of each of the two areas, used in turn, for data that carries its own flags.
  uint32_t packet_bytes = 0;

  constexpr uint32_t slot_stride() const {
    return (header_bytes + slot_bytes + kLine - 1) / kLine * kLine;
  }
  // What a network carries of a header: not its sequence number, which each side keeps for itself.
  constexpr uint32_t wire_header_bytes() const { return header_bytes - sizeof(uint64_t); }
  constexpr uint32_t packets_offset() const { return kLine * (1 + lanes); }
  constexpr uint32_t slots_offset() const { return packets_offset() + 2 * packet_bytes; }
  constexpr size_t size_bytes() const {
    return slots_offset() + size_t{lanes} * depth * slot_stride();
  }

  // Eight words for each parity of a call's sequence number.
  static constexpr uint64_t* Greeting(std::byte* region, uint64_t sequence) {
    return At<uint64_t>(region + (sequence & 1) * 64);
  }
  static constexpr uint64_t* Credit(std::byte* region, uint32_t lane) {
    return At<uint64_t>(region + size_t{kLine} * (1 + lane));
  }
  // In `out`, the NetAddress of the message that this rank wants next from another host.
  static constexpr uint64_t* Expectation(std::byte* region, uint32_t lane) {
    return Credit(region, lane) + 1;
  }
  // Beside the credit: how many messages the lane may have had in all once it has carried what the
  // receiver now expects of a send. Ordered as the credit is.
  static constexpr uint64_t* Allowance(std::byte* region, uint32_t lane) {
    return Credit(region, lane) + 2;
  }
  // Stored with an allowance, in two words: where the sender may write the message in place, and
  // its size.
  static constexpr uint64_t* Destination(std::byte* region, uint32_t lane) {
    return Credit(region, lane) + 4;
  }
  // The last call in which the sender's lane has finished with the receiver's buffers.
  static constexpr uint64_t* Finished(std::byte* region, uint32_t lane) {
    return Credit(region, lane) + 3;
  }
  // How many one-sided signals there have been.
  static constexpr uint64_t* Signals(std::byte* region) { return Credit(region, 0) + 6; }
  // An offset in a region.
  constexpr uint32_t PacketsAt(uint64_t sequence) const {
    return packets_offset() + static_cast<uint32_t>(sequence & 1) * packet_bytes;
  }
  constexpr SlotHeader* Header(std::byte* region, uint32_t lane, uint64_t message) const {
    return At<SlotHeader>(Slot(region, lane, message));
  }
  constexpr std::byte* Data(std::byte* region, uint32_t lane, uint64_t message) const {
    return Slot(region, lane, message) + header_bytes;
  }

 private:
  constexpr std::byte* Slot(std::byte* region, uint32_t lane, uint64_t message) const {
    return region + slots_offset() +
           (size_t{lane} * depth + (message & (depth - 1))) * slot_stride();
  }

  template <typename T>
  static constexpr T* At(std::byte* address) {
    // Kernels may call only constexpr functions, where reinterpret_cast is not allowed.
    // NOLINTNEXTLINE(bugprone-casting-through-void)
    return static_cast<T*>(static_cast<void*>(address));
  }
};

}  // namespace rccl
