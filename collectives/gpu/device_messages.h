// The kernel for a group's sends and receives. Each block is a lane, with a courier for each queue.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_guards.h"
#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/device_status.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/messages/courier.h"

namespace rccl {

// A courier's Memory.
struct CourierWords {
  static DEVICE_FUNCTION uint64_t Acquire(const uint64_t* flag) {
    return device::LoadAcquire(flag);
  }
  static DEVICE_FUNCTION void Release(uint64_t* flag, uint64_t value) {
    device::StoreRelease(flag, value);
  }
  static DEVICE_FUNCTION void Return(uint64_t* flag, uint64_t value) {
    device::StoreAfterLoads(flag, value);
  }
  static DEVICE_FUNCTION void Expose(uint64_t* flag, uint64_t value) {
    device::kKernelsEndWithRelease ? Store(flag, value) : Release(flag, value);
  }
  static DEVICE_FUNCTION uint64_t Load(const uint64_t* word) { return device::LoadRelaxed(word); }
  static DEVICE_FUNCTION void Store(uint64_t* word, uint64_t value) {
    device::StoreRelaxed(word, value);
  }
};

// For a courier that has found a mismatch, or else waits for a rank that has left.
DEVICE_FUNCTION void ReportCourier(StatusPage* status, const Courier& courier,
                                   Courier::State state) {
  const Queue& queue = courier.queue();
  ReportAndHold(
      status, queue.link,
      {state == Courier::State::kMismatch ? KernelReport::kMismatch : KernelReport::kDeparted,
       static_cast<uint64_t>(queue.peer), 0,
       Signature::OfMessage(queue.direction == kSend, courier.size_bytes()),
       Signature::OfMessage(true, courier.sent_bytes())});
}

DEVICE_FUNCTION void AbandonMessages(KernelState& state) {
  device::StoreRelaxed(&state.abandoned, UINT64_MAX);
}

// A block's shared memory.
struct PostState {
  Courier couriers[kMaxQueues];
  Courier::State states[kMaxQueues];
  Transfer transfers[kMaxQueues];
  std::byte* addresses[2 * kMaxQueues];
  uint64_t departed;
  // The last rounds in which a courier had a piece, and in which one was not done.
  uint32_t moved_in;
  uint32_t busy_in;
  bool stopped;  // Like `departed`, written while pieces are copied and read while couriers poll.
  bool failed;   // The other way round.
};

// In each round single threads poll the couriers, and then all waves copy the pieces that are
// ready. No courier waits for another, so a peer that is late delays only its own messages.
class PostRunner {
 public:
  DEVICE_FUNCTION PostRunner(const MessageArguments& arguments, PostState& shared)
      : arguments_(arguments), state_(*arguments.state), shared_(shared) {}

  DEVICE_FUNCTION void Run() const {
    ForEachQueue([&](uint32_t i) { Begin(i); });
    if (device::ThreadIndex() == device::BlockSize() - 1) {
      // One thread, since other blocks may give up at any time.
      const uint64_t abandoned = device::LoadRelaxed(&state_.abandoned);
      NoteIfSuspended(arguments_.status, abandoned);
      shared_.stopped = abandoned != 0;
      shared_.failed = false;
      shared_.departed = shared_.moved_in = shared_.busy_in = 0;
    }
    device::Barrier();
    if (shared_.stopped) return;
    uint32_t spins = 0;
#pragma unroll 1
    for (uint32_t round = 1;; ++round) {
      ForEachQueue([&](uint32_t i) { Poll(i, round); });
      device::Barrier();
      if (shared_.failed) break;
      if (shared_.busy_in != round) return;
      if (shared_.moved_in == round) {
        CopyPieces();
        spins = 0;
      } else {
        if (TimeToLook(++spins) && device::ThreadIndex() == 0) Look(spins);
        device::Pause();
      }
      device::Barrier();
      if (shared_.stopped) break;
    }
    AbandonMessages(state_);
    Retreat();
  }

 private:
  template <typename Job>
  DEVICE_FUNCTION void ForEachQueue(const Job& job) const {
    ForEachAcrossWaves(arguments_.queue_count, job);
  }

  template <typename T>
  static DEVICE_FUNCTION T LoadTwoWords(const void* from) {
    const auto* words = static_cast<const uint64_t*>(from);
    return __builtin_bit_cast(T, device::Pair{device::Load(words), device::Load(words + 1)});
  }

  // The queues and then the messages, which have two words each.
  template <typename T>
  DEVICE_FUNCTION T Item(size_t index) const {
    if (arguments_.word_count > MessageArguments::kInlineWords) {
      return LoadTwoWords<T>(state_.long_arguments + 4 * index);
    }
    return __builtin_bit_cast(
        T, device::Pair{arguments_.words[2 * index], arguments_.words[2 * index + 1]});
  }

  DEVICE_FUNCTION uint64_t* MailCount(const Queue& queue) const {
    return &state_.mail[queue.link][queue.direction];
  }
  DEVICE_FUNCTION uint64_t* SlotCount(const Queue& queue) const {
    return &state_.messages[device::BlockIndex()][queue.link][queue.direction];
  }

  DEVICE_FUNCTION void Begin(uint32_t i) const {
    const auto queue = Item<Queue>(i);
    const uint32_t lane = device::BlockIndex();
    shared_.couriers[i].Begin(
        queue, lane, LoadTwoWords<Port>(state_.mail_ports + queue.link),
        LoadTwoWords<Port>(state_.ports + queue.link),
        {lane == 0 ? device::Load(MailCount(queue)) : 0, device::Load(SlotCount(queue))});
    shared_.states[i] = Courier::State::kWaiting;
  }

  DEVICE_FUNCTION void Poll(uint32_t i, uint32_t round) const {
    using enum Courier::State;
    Courier& courier = shared_.couriers[i];
    if (shared_.states[i] == kDone) return;
    // The barrier since the copy extends the courier's release to the block.
    if (shared_.states[i] == kReady) courier.Commit<CourierWords>(arguments_.layouts);
    const Queue& queue = courier.queue();
    const bool departed = queue.reach == Queue::kNear && (shared_.departed >> queue.link & 1) != 0;
    const Courier::State state = shared_.states[i] = courier.Poll<CourierWords>(
        arguments_.layouts,
        [&](uint32_t index) { return Item<Message>(arguments_.queue_count + index); },
        [&](uint64_t guard) { return GuardHolds(arguments_.guards, state_, guard); });
    shared_.transfers[i].tiles = 0;
    if (state == kDone) {
      if (device::BlockIndex() == 0) device::Store(MailCount(queue), courier.counts().mail);
      device::Store(SlotCount(queue), courier.counts().slots);
      if (arguments_.tally && courier.direct_receives() != 0) {
        uint64_t* tally = arguments_.status->direct_receives + queue.link;
        device::StoreRelaxed(tally, device::LoadRelaxed(tally) + courier.direct_receives());
      }
      return;
    }
    shared_.busy_in = round;
    if (state == kReady) {
      const Courier::Piece& piece = courier.piece();
      const uint32_t first = 2 * i;
      shared_.addresses[first] = const_cast<std::byte*>(piece.from);
      shared_.addresses[first + 1] = piece.to;
      shared_.transfers[i] = MakeCopy(first, piece.size_bytes, shared_.addresses);
      shared_.moved_in = round;
    } else if (state == kMismatch || departed) {
      ReportCourier(arguments_.status, courier, state);
      shared_.failed = true;
    }
  }

  DEVICE_FUNCTION void Look(uint32_t spins) const {
    shared_.stopped = !LookAtStatus(state_, arguments_.status, spins, shared_.departed);
  }

  // The buffers are about to be the application's again, so senders must stop writing them.
  DEVICE_FUNCTION void Retreat() const {
    ForEachQueue([&](uint32_t i) {
      if (shared_.couriers[i].exposed()) shared_.couriers[i].Retract<CourierWords>();
    });
    Linger([&] {
      bool gone = true;
      ForEachQueue([&](uint32_t i) {
        const Courier& courier = shared_.couriers[i];
        if (courier.exposed() && !courier.Written<CourierWords>(arguments_.layouts)) gone = false;
      });
      return gone;
    });
  }

  DEVICE_FUNCTION void CopyPieces() const {
    ForEachTile(shared_.transfers, arguments_.queue_count,
                [&](const Transfer& transfer, uint32_t index) {
                  Tile(transfer, shared_.addresses, index).Copy();
                });
  }

  const MessageArguments& arguments_;
  KernelState& state_;
  PostState& shared_;
};

}  // namespace rccl
