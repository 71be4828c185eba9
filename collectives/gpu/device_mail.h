// The kernel for a few messages that each fit in a slot of the mail. Each has a block, which runs
// its courier in a straight line. Peers need not use the same kernel.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_messages.h"
#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/device_status.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/messages/courier.h"

namespace rccl {

// A block's shared memory.
struct MailState {
  std::byte* addresses[2];
  bool ready;
};

class MailRunner {
 public:
  DEVICE_FUNCTION MailRunner(const MailArguments& arguments, MailState& shared)
      : arguments_(arguments),
        letter_(arguments.letters[device::BlockIndex()]),
        state_(*arguments.state),
        shared_(shared) {}

  DEVICE_FUNCTION void Run() {
    const bool leads = device::ThreadIndex() == 0;
    if (leads) shared_.ready = Open();
    device::Barrier();
    if (!shared_.ready) return;
    const Transfer transfer =
        MakeCopy(0, static_cast<uint32_t>(letter_.message.size_bytes), shared_.addresses);
#pragma unroll 1
    for (uint32_t tile = device::ThreadIndex() / device::WaveSize(); tile < transfer.tiles;
         tile += device::BlockSize() / device::WaveSize()) {
      Tile(transfer, shared_.addresses, tile).Copy();
    }
    if (letter_.queue.reach == Queue::kSelf) return;
    // It extends the courier's release to the block.
    device::Barrier();
    if (!leads) return;
    courier_.Commit<CourierWords>(arguments_.layouts);
    device::Store(count(), courier_.counts().mail);
  }

 private:
  DEVICE_FUNCTION uint64_t* count() const {
    return &state_.mail[letter_.queue.link][letter_.queue.direction];
  }

  // Waits until the message can be copied. Returns false if the kernel must end.
  DEVICE_FUNCTION bool Open() {
    const uint64_t abandoned = device::LoadRelaxed(&state_.abandoned);
    const uint64_t sent = device::Load(count());
    if (abandoned != 0) [[unlikely]] {
      NoteIfSuspended(arguments_.status, abandoned);
      return false;
    }
    Courier::Piece piece{letter_.message.data, letter_.own_target, 0};
    if (letter_.queue.reach != Queue::kSelf) {
      Queue queue = letter_.queue;
      queue.reach = Queue::kNear;  // As it is, but this drops the code for other hosts.
      courier_.Begin(queue, 0, letter_.port, {}, {sent, 0});
      courier_.OpenShort(letter_.message);
      if (!Await()) [[unlikely]] {
        AbandonMessages(state_);
        return false;
      }
      piece = courier_.piece();
    }
    shared_.addresses[0] = const_cast<std::byte*>(piece.from);
    shared_.addresses[1] = piece.to;
    return true;
  }

  DEVICE_FUNCTION bool Await() {
    uint64_t departed = 0;
    for (uint32_t spins = 0;; ++spins) {
      const Courier::State state = courier_.PollMail<CourierWords>(arguments_.layouts, nullptr);
      if (state == Courier::State::kReady) return true;
      if (state == Courier::State::kMismatch || (departed >> letter_.queue.link & 1) != 0)
          [[unlikely]] {
        ReportCourier(arguments_.status, courier_, state);
        return false;
      }
      if (TimeToLook(spins)) [[unlikely]] {
        if (!LookAtStatus(state_, arguments_.status, spins, departed)) return false;
      }
      device::Pause();
    }
  }

  const MailArguments& arguments_;
  const MailArguments::Letter& letter_;
  KernelState& state_;
  MailState& shared_;
  Courier courier_ = {};  // The first thread's.
};

}  // namespace rccl
