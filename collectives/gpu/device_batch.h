// The kernel that runs a batch of small collectives as one exchange of packets.
//
// No rank knows how its peers have grouped their calls. So the first call's greeting has the
// batch's digest in place of a weight. If all ranks have the same, the calls' words lie side by
// side in the last call's packets. Otherwise each call runs in turn, as its own kernel would.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_packets.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A block's shared memory.
struct BatchState {
  struct Item {
    const std::byte* input;
    std::byte* output;
    Exchange exchanges[2];  // Alone, and in the batch.
  };
  enum Verdict : uint8_t { kAgrees = 0, kDeclines = 1, kFails = 2 };

  Item items[BatchArguments::kMaxCalls];
  uint32_t first_words[BatchArguments::kMaxCalls + 1];  // All ones past the last call.
  Verdict verdicts[kMaxPacketRanks];
};

template <int kRanks>
class BatchRunner {
 public:
  DEVICE_FUNCTION BatchRunner(const BatchArguments& arguments, BatchState& shared)
      : arguments_(arguments), common_(arguments.call), shared_(shared) {}

  DEVICE_FUNCTION void Run() const {
#pragma unroll 1
    for (uint32_t index = 0;; ++index) {
      const DeviceCall call(common_);
      if (const uint32_t rank = device::BlockSize() - 1 - device::ThreadIndex(); rank < kRanks) {
        shared_.verdicts[rank] = Meet(call, index, rank);
      }
      if (index == 0) Load();
      device::Barrier();
      uint32_t verdicts = 0;
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) verdicts |= shared_.verdicts[rank];
      if ((verdicts & BatchState::kFails) != 0) [[unlikely]] {
        // With this count the next kernel cannot take itself for a call that gave up.
        return DeviceCall::SetCount(common_, UINT64_MAX);
      }
      const bool together = verdicts == BatchState::kAgrees;
      const uint32_t more = together ? arguments_.call_count - 1 : 0;
      const DeviceCall last = call.Later(more, arguments_.items[index + more].size_bytes);
      last.Count();
      if (together) RenewTags(last);
      Move(last, index, together);
      if (together || index + 1 == arguments_.call_count) return;
      device::Barrier();
      AwaitAllBlocks(common_, call);
      device::Barrier();
    }
  }

 private:
  DEVICE_FUNCTION bool IsPeer(uint32_t rank) const {
    return rank < common_.neighbour_count && rank != common_.self;
  }

  DEVICE_FUNCTION BatchState::Verdict Meet(const DeviceCall& call, uint32_t index,
                                           uint32_t rank) const {
    if (call.cancelled()) [[unlikely]] {
      call.Skip();
      return BatchState::kFails;
    }
    const bool offers = index == 0 && !call.ClearsWithin(arguments_.call_count);
    const bool greets = device::BlockIndex() == 0;
    if (!IsPeer(rank) || !(greets || offers)) {
      return offers ? BatchState::kAgrees : BatchState::kDeclines;
    }
    const Port port = arguments_.ports[rank];
    const Signature signature{arguments_.items[index].size_bytes, common_.signature.kind};
    if (greets) call.Greet(port, signature, offers ? arguments_.digest : 0);
    DeviceCall::Heard heard;
    if (!call.Later(0, signature.size_bytes).AwaitGreeting(rank, port, signature, heard)) {
      return BatchState::kFails;
    }
    return offers && heard.weight == arguments_.digest ? BatchState::kAgrees
                                                       : BatchState::kDeclines;
  }

  DEVICE_FUNCTION void Load() const {
    const Exchange::Shape shape{common_.signature.collective(), 0, common_.self,
                                common_.neighbour_count};
#pragma unroll 1
    for (uint32_t i = device::ThreadIndex(); i <= BatchArguments::kMaxCalls;
         i += device::BlockSize()) {
      shared_.first_words[i] = UINT32_MAX;
      if (i >= arguments_.call_count) continue;
      const BatchArguments::Item item = arguments_.items[i];
      const uint32_t skew = LowBits(item.input) | LowBits(item.output);
      shared_.first_words[i] = item.first_word;
      shared_.items[i] = {item.input,
                          item.output,
                          {Exchange::Of(shape, item.size_bytes, false, skew),
                           Exchange::Of(shape, item.size_bytes, arguments_.sliced, skew)}};
    }
  }

  // Batches of even length would leave the other greeting as it is until its tag came round again.
  DEVICE_FUNCTION void RenewTags(const DeviceCall& last) const {
    const uint32_t rank = device::BlockSize() - 1 - device::ThreadIndex();
    if (device::BlockIndex() == 0 && arguments_.call_count % 2 == 0 && IsPeer(rank)) {
      last.Greet(arguments_.ports[rank], common_.signature, 0);
    }
  }

  // The call that has this one of the batch's words.
  DEVICE_FUNCTION uint32_t Find(uint32_t word) const {
    uint32_t index = 0;
#pragma unroll
    for (uint32_t step = BatchArguments::kMaxCalls / 2; step > 0; step /= 2) {
      if (shared_.first_words[index + step] <= word) index += step;
    }
    return index;
  }

  // A rank has all words of its peers before it goes on, so their blocks have read its greeting.
  DEVICE_FUNCTION void Move(const DeviceCall& call, uint32_t index, bool together) const {
    const uint32_t words =
        together ? arguments_.word_count : shared_.items[index].exchanges[0].words();
    const uint32_t flag = device::Pinned(call.packet_flag());
    const uint32_t area = device::Pinned(common_.layout.PacketsAt(call.sequence()));
    const uint32_t begin =
        words * device::BlockIndex() / device::BlockCount() + device::ThreadIndex();
    const uint32_t end = words * (device::BlockIndex() + 1) / device::BlockCount();
    const uint32_t first = together ? Find(begin) : index;
    const int steps = together && arguments_.sliced ? 3 : 2;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll 1
      for (uint32_t word = begin, found = first; word < end; word += device::BlockSize()) {
        while (together && shared_.first_words[found + 1] <= word) ++found;
        const uint32_t own_word = together ? word - shared_.first_words[found] : word;
        const BatchState::Item& item = shared_.items[found];
        const Exchange& exchange = item.exchanges[together ? 1 : 0];
        const PacketMover<kRanks> mover(common_, arguments_.ports, call, exchange, item.input,
                                        item.output);
        const uint32_t packet = area + 16 * word;
        if (step == 0) {
          uint64_t values[kRanks];
          mover.Read(exchange.send_to, own_word, values);
          mover.Put(exchange.send_to, packet, flag, values);
        } else if (!mover.Receive(own_word, step == 1, flag, packet, packet + 16 * words)) {
          return;
        }
      }
    }
  }

  const BatchArguments& arguments_;
  const CallArguments& common_;
  BatchState& shared_;
};

}  // namespace rccl
