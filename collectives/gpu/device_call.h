// What every kernel does besides moving data: it counts calls, compares signatures with its
// neighbours, and waits in a way that can end.
//
// A kernel starts with cold instruction caches, so rare paths are marked to lie out of its way.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_access.h"
#include "collectives/gpu/device_status.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// One thread's view of the running call.
class DeviceCall {
 public:
  DEVICE_FUNCTION explicit DeviceCall(const CallArguments& call)
      // Launches are ordered, and a store by this very call changes no answer.
      : DeviceCall(call, device::LoadCached(&call.state->abandoned)) {}

  DEVICE_FUNCTION DeviceCall(const CallArguments& call, uint64_t abandoned)
      : DeviceCall(call, device::Load(&call.state->sequence[device::BlockIndex()]), abandoned,
                   false) {}

  // Of a call that was not cancelled.
  static DEVICE_FUNCTION DeviceCall Running(const CallArguments& call, uint64_t sequence) {
    return {call, sequence - 1, 0, false};
  }

  // The same call, after an attempt to run it in place if `greeted`.
  DEVICE_FUNCTION DeviceCall Greeted(bool greeted = true) const {
    return {call_, earlier_calls_, abandoned_, greeted};
  }
  // The call that comes so many after this one, and is like it but for its size.
  DEVICE_FUNCTION DeviceCall Later(uint32_t calls, uint32_t size_bytes) const {
    DeviceCall later(call_, earlier_calls_ + calls, 0, false);
    later.size_bytes_ = size_bytes;
    return later;
  }
  // Whether one of the `calls` from this one on has to ClearOldPackets.
  DEVICE_FUNCTION bool ClearsWithin(uint32_t calls) const {
    const uint32_t place = static_cast<uint32_t>(sequence() + 2) & (call_.packet_period - 1);
    return place < 2 || place + calls > call_.packet_period;
  }

  DEVICE_FUNCTION uint64_t sequence() const { return earlier_calls_ + 1; }

  // Whether an earlier call gave up. The same for all threads.
  DEVICE_FUNCTION bool cancelled() const { return abandoned_ != 0 && abandoned_ != sequence(); }

  // Instead of running a cancelled call.
  DEVICE_FUNCTION void Skip() const { NoteIfSuspended(call_.status, abandoned_); }

  // Never 0, which is what a cleared packet holds.
  DEVICE_FUNCTION uint32_t packet_flag() const {
    return (static_cast<uint32_t>(sequence()) & (2 * call_.packet_period - 1)) | 1U << 31;
  }

  // For all threads, after a barrier that follows the construction of their views.
  DEVICE_FUNCTION void Count() const { SetCount(call_, sequence()); }

  static DEVICE_FUNCTION void SetCount(const CallArguments& call, uint64_t count) {
    // Block 0 also stands in for the blocks that were not launched.
    for (uint32_t lane = device::ThreadIndex(); lane < call.layout.lanes;
         lane += device::BlockSize()) {
      if ((lane < device::BlockCount() ? lane : 0) == device::BlockIndex()) {
        device::Store(&call.state->sequence[lane], count);
      }
    }
  }

  // Spins until `missing` returns 0, or returns false if the kernel must end. `missing` gives a bit
  // for each neighbour that it waits for; a wait for another host uses this rank's own.
  template <typename Missing>
  DEVICE_FUNCTION bool Await(const Missing& missing) const {
    uint64_t departed = 0;
    for (uint32_t spins = 0;; ++spins) {
      const uint64_t waiting = missing();
      if (waiting == 0) return true;
      // It had left before this look at its flag, so the flag will never come.
      if ((waiting & departed) != 0) [[unlikely]] {
        Report(__builtin_ctzll(waiting & departed), KernelReport::kDeparted, 0, signature(), {});
        return false;
      }
      if (TimeToLook(spins)) [[unlikely]] {
        if (!LookAtStatus(*call_.state, call_.status, spins, departed)) {
          Abandon();
          return false;
        }
      }
      device::Pause();
    }
  }

  // Block 0 sends every neighbour its signature, whatever the algorithm. Since no call ends without
  // all neighbours' greetings, no rank is ever more than one call ahead, and two places suffice for
  // greetings and for packets. All of it is relaxed: each word carries its own tag. So a Retract
  // must come before an `offer`, to release what earlier work left in the buffers.
  DEVICE_FUNCTION void Greet(const Port& port, Signature signature, uint64_t weight,
                             const Offer* offer = nullptr) const {
    if (greeted_) return;
    if (ClearsWithin(1)) [[unlikely]] {
      ClearOldPackets(port);
    }
    device::Pair addresses = {};
    uint64_t offers = 0;
    if (offer != nullptr) {
      addresses = __builtin_bit_cast(device::Pair, *offer);
      offers = kOffers;
    }
    auto* to = reinterpret_cast<device::Pair*>(RegionLayout::Greeting(port.out, sequence()));
    device::StorePair(to, device::Pair{signature.size_bytes | tag(), signature.kind | tag()});
    device::StorePair(to + 1,
                      device::Pair{(weight & UINT32_MAX) | tag(), weight >> 32 | offers | tag()});
    // Always, or a tag of 256 calls ago would pass for this call's.
    device::StorePair(to + 2, addresses | tag());
  }

  // Spoils the greeting, with release.
  DEVICE_FUNCTION void Retract(const Port& port) const {
    device::StoreRelease(RegionLayout::Greeting(port.out, sequence()), ~tag());
  }

  // What a greeting has besides its signature.
  struct Heard {
    uint64_t weight = 0;
    bool offers = false;
    Offer offer = {};  // Only under kWithOffer.
  };

  // Returns false if the kernel must end.
  template <bool kWithOffer = false>
  DEVICE_FUNCTION bool AwaitGreeting(uint32_t neighbour, const Port& port, Signature expected,
                                     Heard& heard) const {
    const uint64_t* words = RegionLayout::Greeting(port.in, sequence());
    const auto* from = reinterpret_cast<const device::Pair*>(words);
    bool agreed = false;
    uint32_t spins = 0;
    // Compared inside the spin, which a thread cannot leave while others of its wave still wait.
    Await([&]() -> uint64_t {
      // First, since a neighbour that has greeted may go on to such a call.
      const uint64_t* posted = nullptr;
      if (TimeToLook(spins++)) [[unlikely]] {
        posted = PostedSignature(neighbour);
      }
      device::Pair call = device::LoadPair(from);
      device::Pair scalar = device::LoadPair(from + 1);
      device::Pair offer = kWithOffer ? device::LoadPair(from + 2) : device::Pair{tag(), tag()};
      // Last, so that all the loads take one trip.
      if (kWithOffer) call[0] = device::LoadAcquire(words);
      call ^= tag();
      scalar ^= tag();
      offer ^= tag();
      if ((call[0] | call[1] | scalar[0] | scalar[1] | offer[0] | offer[1]) >> 56 != 0) {
        if (posted == nullptr) return uint64_t{1} << neighbour;
        call = device::Pair{device::LoadRelaxed(posted), device::LoadRelaxed(posted + 1)};
      }
      heard = {scalar[0] | scalar[1] << 32, (scalar[1] & kOffers) != 0,
               __builtin_bit_cast(Offer, offer)};
      agreed = Agree(neighbour, 0, expected, {call[0], call[1]});
      return 0;
    });
    return agreed;
  }

  DEVICE_FUNCTION bool Agree(uint32_t link, int peer, Signature own, Signature theirs) const {
    if (own == theirs) [[likely]] {
      return true;
    }
    Report(link, KernelReport::kMismatch, peer, own, theirs);
    return false;
  }

 private:
  static constexpr uint64_t kOffers = uint64_t{1} << 32;

  DEVICE_FUNCTION DeviceCall(const CallArguments& call, uint64_t earlier_calls, uint64_t abandoned,
                             bool greeted)
      : call_(call), earlier_calls_(earlier_calls), abandoned_(abandoned), greeted_(greeted) {}

  DEVICE_FUNCTION Signature signature() const {
    const Signature first = call_.signature;
    return {size_bytes_ != 0 ? size_bytes_ : first.size_bytes, first.kind};
  }
  DEVICE_FUNCTION uint64_t tag() const { return sequence() << 56; }

  // Of a call on copy engines in which the neighbour waits for this rank; else null.
  DEVICE_FUNCTION const uint64_t* PostedSignature(uint32_t neighbour) const {
    if (neighbour >= kMaxDirectRanks) return nullptr;
    const auto* posting = reinterpret_cast<const uint64_t*>(call_.status->postings + neighbour);
    const auto* flag = __builtin_bit_cast(const uint64_t*, device::LoadAcquire(posting));
    if (flag == nullptr || device::LoadAcquire(flag) == 0) return nullptr;
    const auto* signature = __builtin_bit_cast(const uint64_t*, device::LoadRelaxed(posting + 1));
    return device::LoadRelaxed(signature + 2) == 0 ? signature : nullptr;
  }

  DEVICE_FUNCTION void Abandon() const {
    device::StoreRelaxed(&call_.state->abandoned, sequence());
  }

  // A packet that no later call overwrote would look new again when the flags repeat. So twice a
  // period the next call's area is cleared; the neighbour cannot write it before it has our
  // greeting.
  DEVICE_FUNCTION void ClearOldPackets(const Port& port) const {
    auto* words = As<uint64_t>(port.in + call_.layout.PacketsAt(sequence() + 1));
#pragma unroll 1
    for (uint32_t i = 0; i < call_.layout.packet_bytes / 8; ++i) device::StoreRelaxed(words + i, 0);
    // For its release, which orders the clearing before the greeting.
    Retract(port);
  }

  DEVICE_FUNCTION void Report(uint32_t link, KernelReport::Kind kind, int peer, Signature own,
                              Signature theirs) const {
    ReportAndHold(call_.status, link, {kind, static_cast<uint64_t>(peer), sequence(), own, theirs});
    Abandon();
  }

  const CallArguments& call_;
  const uint64_t earlier_calls_;
  const uint64_t abandoned_;
  const bool greeted_;
  uint32_t size_bytes_ = 0;  // If not that of the arguments' signature.
};

// What the end of a kernel does for a single call: a call may read an earlier one's result, and a
// greeting promises that no block still uses the packets of the call before last.
DEVICE_FUNCTION void AwaitAllBlocks(const CallArguments& arguments, const DeviceCall& call) {
  uint64_t* finished = arguments.state->finished;
  for (uint32_t block = device::ThreadIndex(); block < device::BlockCount();
       block += device::BlockSize()) {
    if (block == device::BlockIndex()) device::StoreRelease(finished + block, call.sequence());
  }
  for (uint32_t block = device::ThreadIndex(); block < device::BlockCount();
       block += device::BlockSize()) {
    call.Await([&]() -> uint64_t {
      return device::LoadAcquire(finished + block) < call.sequence() ? uint64_t{1} << arguments.self
                                                                     : 0;
    });
  }
}

}  // namespace rccl
