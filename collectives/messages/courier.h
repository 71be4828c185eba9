// The protocol of sends and receives, for the CPU and for kernels.
//
// Each ordered pair of ranks has a small ring of its own, its mail, which lane 0 serves. Every
// message puts its size there. One that fits in a slot, or goes to another host, travels there too,
// so its send needs no receive while the ring has room and the network holds it.
//
// A larger one borrows the slots of the collectives, on all lanes, but only as far as its receiver
// allows. Both ranks are then in this message, and since no collective ends before all neighbours
// have begun it, they have the same collectives behind them.
//
// A receiver whose buffer is registered allows each lane one message, and says where the buffer is.
// The lane's sender then writes all its pieces there, and that message only says that it has.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/schedule/plan.h"
#include "transport/peer/region.h"

namespace rccl {

// In one group, on one communicator.
inline constexpr uint32_t kMaxMessages = 32768;
// Ranks of other hosts that one bundle sends to, or receives from.
inline constexpr int kMaxFarQueues = 32;
inline constexpr uint32_t kMaxQueues = 2 * (kMaxLocalRanks + kMaxFarQueues);
static_assert(kMaxFarQueues <= kMaxRemoteLinks);

struct Message {
  // With this and a guard in place of its size, it is no message: it comes before a receive, and
  // has that buffer's address in the sender.
  static constexpr uint64_t kOffer = uint64_t{1} << 63;

  constexpr bool is_offer() const { return (size_bytes & kOffer) != 0; }

  std::byte* data;
  uint64_t size_bytes;
};

// A run of messages to or from one peer. To the rank itself it is the sends, and the receives
// follow them.
struct Queue {
  enum Reach : uint8_t { kSelf, kNear, kFar };

  uint32_t first;
  uint32_t count;
  int32_t peer;  // As in a NetAddress.
  uint8_t link;  // An index of Wiring::mail_ports.
  Direction direction;
  Reach reach;
  uint8_t
      turn;  // In 256ths, the lane with a large message's first piece. Spreads pairs over lanes.
};

// The same for all of a rank's couriers.
struct MailLayouts {
  RegionLayout slots;
  RegionLayout near;
  RegionLayout far;
};

// Takes one lane's share of a queue across, and never waits. Trivial, for shared memory.
//
// `Memory` has Acquire, Release and Load and Store of a uint64_t, and Return, a store that follows
// the last piece's loads. Its Expose is a store that follows all that earlier calls and the
// application did with a buffer.
class Courier {
 public:
  enum class State : uint8_t {
    kWaiting,
    kReady,  // Copy the piece, then Commit.
    kDone,
    kMismatch,  // The send has `sent_bytes`.
  };
  struct Piece {
    const std::byte* from;
    std::byte* to;
    uint32_t size_bytes;
  };
  // The pair's messages so far in this direction, which outlive the courier.
  struct Counts {
    uint64_t mail;   // On lane 0.
    uint64_t slots;  // To a neighbour. Shared with the collectives.
  };

  constexpr void Begin(const Queue& queue, uint32_t lane, Port mail, Port slots, Counts counts) {
    queue_ = queue;
    lane_ = lane;
    mail_ = mail;
    slots_ = slots;
    counts_ = counts;
    next_ = queue.first;
    message_ = {};
    offset_ = 0;
    mailing_ = stored_ = direct_ = false;
    direct_receives_ = 0;
  }

  // `messages` gives the bundle's Message of an index, and `holds` whether a guard still does.
  // `mail_credit`, if not null, keeps the last that a sender saw, so that it need not fetch the
  // receiver's for every message.
  template <typename Memory, typename Messages, typename Holds>
  constexpr State Poll(const MailLayouts& layouts, const Messages& messages, const Holds& holds,
                       uint64_t* mail_credit = nullptr) {
    for (;;) {
      if (mailing_) {
        const State state = PollMail<Memory>(layouts, mail_credit);
        if (state != State::kReady || !borrows_) return state;
        CommitMail<Memory>(layouts);
        mailing_ = false;
      }
      if (offset_ < message_.size_bytes) {
        if (!exposed()) return PollSlot<Memory>(layouts.slots);
        if (!Written<Memory>(layouts)) return State::kWaiting;
        direct_receives_ += offset_ == 0 ? 1 : 0;
        offset_ = message_.size_bytes;
        Memory::Return(RegionLayout::Credit(slots_.out, lane_), ++counts_.slots);
      }
      if (next_ == queue_.first + queue_.count) {
        return Drained<Memory>() ? State::kDone : State::kWaiting;
      }
      Open<Memory>(layouts, messages, holds);
    }
  }

  // For a queue of one `message` to or from a neighbour that does not borrow, PollMail can then
  // stand in for Poll.
  constexpr void OpenShort(Message message) {
    message_ = message;
    borrows_ = false;
  }

  template <typename Memory>
  constexpr State PollMail(const MailLayouts& layouts, uint64_t* known_credit) {
    const RegionLayout& layout = MailLayout(layouts);
    const uint64_t count = counts_.mail;
    if (sends()) {
      if (count >= layout.depth + (known_credit != nullptr ? *known_credit : 0)) {
        const uint64_t credit = Memory::Acquire(RegionLayout::Credit(mail_.in, 0));
        if (known_credit != nullptr) *known_credit = credit;
        if (credit + layout.depth <= count) return State::kWaiting;
      }
    } else {
      SlotHeader* header = layout.Header(mail_.in, 0, count);
      const uint64_t word = Memory::Acquire(&header->sequence);
      const bool far = queue_.reach == Queue::kFar;
      if (far ? word <= count : word % kTags != (count + 1) % kTags) return State::kWaiting;
      sent_bytes_ = far ? Memory::Load(&header->signature[0]) : word / kTags;
      if (sent_bytes_ != message_.size_bytes) return State::kMismatch;
    }
    if (borrows_) return State::kReady;
    return Carry(layout.Data(sends() ? mail_.out : mail_.in, 0, count), layout.slot_bytes);
  }

  template <typename Memory>
  constexpr void Commit(const MailLayouts& layouts) {
    if (!borrows_) {
      CommitMail<Memory>(layouts);
      offset_ += piece_.size_bytes;
      mailing_ = offset_ < message_.size_bytes;
      if (mailing_) Expect<Memory>();
      return;
    }
    offset_ += stride_;
    if (queue_.reach == Queue::kSelf || (direct_ && offset_ < message_.size_bytes)) return;
    stored_ = true;
    if (sends()) {
      Memory::Release(&layouts.slots.Header(slots_.out, lane_, counts_.slots)->sequence,
                      counts_.slots + 1);
      ++counts_.slots;
    } else {
      Memory::Return(RegionLayout::Credit(slots_.out, lane_), ++counts_.slots);
      Allow<Memory>(layouts.slots);
    }
  }

  // Whether the peer may be writing this rank's buffer. To give up, Retract and then wait a while
  // for Written: the sender stops after its current piece, or finishes.
  constexpr bool exposed() const { return direct_ && !sends() && offset_ < message_.size_bytes; }
  template <typename Memory>
  constexpr void Retract() const {
    Memory::Release(RegionLayout::Allowance(slots_.out, lane_), 0);
  }
  template <typename Memory>
  constexpr bool Written(const MailLayouts& layouts) const {
    return Memory::Acquire(&layouts.slots.Header(slots_.in, lane_, counts_.slots)->sequence) >
           counts_.slots;
  }

  // Where the next piece of the mail belongs. Nowhere if the message needs no more.
  constexpr Piece Expected(const MailLayouts& layouts) const {
    if (!mailing_) return {};
    return {nullptr, message_.data + offset_,
            AtMost(message_.size_bytes - offset_, MailLayout(layouts).slot_bytes)};
  }

  // Counted on the lane that has their first pieces, which is one for each queue.
  constexpr uint32_t direct_receives() const { return direct_receives_; }
  constexpr const Queue& queue() const { return queue_; }
  constexpr const Piece& piece() const { return piece_; }
  // Whether the piece goes straight into the receiver's buffer.
  constexpr bool direct() const { return direct_; }
  constexpr Counts counts() const { return counts_; }
  // Of the message that it is at.
  constexpr uint64_t size_bytes() const { return message_.size_bytes; }
  constexpr uint64_t sent_bytes() const { return sent_bytes_; }
  // Whether it has stored a flag for the peer since the last call.
  constexpr bool TakeStored() {
    const bool stored = stored_;
    stored_ = false;
    return stored;
  }

  // Whether lanes other than 0 may have a share of such a message.
  static constexpr bool Borrows(const MailLayouts& layouts, Queue::Reach reach,
                                uint64_t size_bytes) {
    return reach != Queue::kFar && size_bytes > layouts.near.slot_bytes;
  }

 private:
  // A further lane pays when it has this much.
  static constexpr uint32_t kLeastPiece = 16384;
  // Between neighbours a header of the mail is one word: the message's size times this, plus its
  // number modulo this. So the size needs no fence.
  static constexpr uint64_t kTags = 256;
  // In an allowance: the receiver has stored a destination.
  static constexpr uint64_t kInPlace = uint64_t{1} << 63;

  static constexpr uint32_t AtMost(uint64_t value, uint32_t most) {
    return value < most ? static_cast<uint32_t>(value) : most;
  }

  constexpr bool sends() const { return queue_.direction == kSend; }
  constexpr const RegionLayout& MailLayout(const MailLayouts& layouts) const {
    return queue_.reach == Queue::kFar ? layouts.far : layouts.near;
  }

  template <typename Memory, typename Messages, typename Holds>
  constexpr void Open(const MailLayouts& layouts, const Messages& messages, const Holds& holds) {
    const bool self = queue_.reach == Queue::kSelf;
    if (self) target_ = messages(next_ + queue_.count).data;
    message_ = messages(next_++);
    direct_ = false;
    const Message offer = message_;
    if (offer.is_offer()) message_ = messages(next_++);
    const bool large = Borrows(layouts, queue_.reach, message_.size_bytes);
    borrows_ = large || self;
    mailing_ = lane_ == 0 && !self;
    offset_ = lane_ == 0 ? 0 : message_.size_bytes;
    piece_bytes_ = stride_ = layouts.near.slot_bytes;
    if (mailing_) Expect<Memory>();
    if (!large) return;

    const uint32_t lanes = layouts.slots.lanes;
    const uint32_t slot_bytes = layouts.slots.slot_bytes;
    const uint32_t share =
        ((AtMost(message_.size_bytes, lanes * slot_bytes) - 1) / lanes | 255) + 1;
    piece_bytes_ = AtMost(share < kLeastPiece ? kLeastPiece : share, slot_bytes);
    stride_ = lanes * piece_bytes_;
    offset_ = uint64_t{(lane_ + lanes - queue_.turn * lanes / 256) % lanes} * piece_bytes_;
    if (self || sends() || offset_ >= message_.size_bytes) return;
    direct_ = offer.is_offer() && holds(offer.size_bytes & ~Message::kOffer);
    target_ = offer.data;
    Allow<Memory>(layouts.slots);
  }

  // Asks the pump for the next piece.
  template <typename Memory>
  constexpr void Expect() const {
    if (queue_.reach != Queue::kFar || sends()) return;
    Memory::Release(RegionLayout::Expectation(mail_.out, 0),
                    NetAddress::Pack(queue_.peer, 0, counts_.mail + 1));
  }

  template <typename Memory>
  constexpr void Allow(const RegionLayout& layout) {
    if (exposed()) {
      uint64_t* destination = RegionLayout::Destination(slots_.out, lane_);
      Memory::Store(destination, __builtin_bit_cast(uint64_t, target_));
      Memory::Store(destination + 1, message_.size_bytes);
      Memory::Expose(RegionLayout::Allowance(slots_.out, lane_), (counts_.slots + 1) | kInPlace);
      stored_ = true;
      return;
    }
    uint32_t ahead = 0;
    while (ahead < layout.depth && offset_ + uint64_t{ahead} * stride_ < message_.size_bytes) {
      ++ahead;
    }
    if (ahead == 0) return;
    Memory::Return(RegionLayout::Allowance(slots_.out, lane_), counts_.slots + ahead);
    stored_ = true;
  }

  constexpr State Carry(std::byte* slot, uint32_t most) {
    std::byte* user = message_.data + offset_;
    const uint32_t size_bytes = AtMost(message_.size_bytes - offset_, most);
    piece_ = sends() ? Piece{user, slot, size_bytes} : Piece{slot, user, size_bytes};
    return State::kReady;
  }

  template <typename Memory>
  constexpr void CommitMail(const MailLayouts& layouts) {
    stored_ = true;
    if (!sends()) return Memory::Return(RegionLayout::Credit(mail_.out, 0), ++counts_.mail);
    SlotHeader* header = MailLayout(layouts).Header(mail_.out, 0, counts_.mail);
    if (queue_.reach != Queue::kFar) {
      const uint64_t word = message_.size_bytes * kTags + ++counts_.mail % kTags;
      return borrows_ ? Memory::Return(&header->sequence, word)
                      : Memory::Release(&header->sequence, word);
    }
    Memory::Store(&header->signature[0], message_.size_bytes);
    // A put begins with an empty message, which says where it goes: see landing.h.
    const std::byte* address = message_.size_bytes == 0 ? message_.data : nullptr;
    Memory::Store(&header->signature[1], __builtin_bit_cast(uint64_t, address));
    Memory::Store(&header->extra, NetAddress::Pack(queue_.peer, 0, piece_.size_bytes));
    Memory::Release(&header->sequence, ++counts_.mail);
  }

  template <typename Memory>
  constexpr State PollSlot(const RegionLayout& layout) {
    if (queue_.reach == Queue::kSelf) return Carry(target_ + offset_, piece_bytes_);
    const uint64_t count = counts_.slots;
    uint64_t* flag = sends() ? RegionLayout::Allowance(slots_.in, lane_)
                             : &layout.Header(slots_.in, lane_, count)->sequence;
    const uint64_t value = Memory::Acquire(flag);
    if ((value & ~kInPlace) <= count) return State::kWaiting;
    if ((value & kInPlace) == 0) {
      return Carry(layout.Data(sends() ? slots_.out : slots_.in, lane_, count), piece_bytes_);
    }
    if (!direct_ && !TakeDestination<Memory>()) return State::kWaiting;
    return Carry(target_ + offset_, piece_bytes_);
  }

  // It may come after its allowance. The sender clears it, so that it can tell the next from this.
  template <typename Memory>
  constexpr bool TakeDestination() {
    uint64_t* destination = RegionLayout::Destination(slots_.in, lane_);
    target_ = __builtin_bit_cast(std::byte*, Memory::Load(destination));
    // The receiver reports a mismatch.
    if (Memory::Load(destination + 1) != message_.size_bytes || target_ == nullptr) return false;
    Memory::Store(destination, 0);
    Memory::Store(destination + 1, 0);
    return direct_ = true;
  }

  // Once the call is over its process may exit, and on the CPU nobody polls the pump.
  template <typename Memory>
  constexpr bool Drained() const {
    return queue_.reach != Queue::kFar || !sends() || lane_ != 0 ||
           Memory::Acquire(RegionLayout::Credit(mail_.in, 0)) >= counts_.mail;
  }

  Queue queue_;
  Port mail_;
  Port slots_;
  Counts counts_;
  Message message_;
  std::byte* target_;  // Of a message to this rank, or of a direct one in its sender.
  uint64_t offset_;    // Of this lane's next piece of the message.
  uint64_t sent_bytes_;
  Piece piece_;
  uint32_t lane_;
  uint32_t next_;
  uint32_t piece_bytes_;
  uint32_t stride_;
  uint32_t direct_receives_;
  bool mailing_;  // The message still needs the mail.
  bool borrows_;  // Its data goes another way.
  bool stored_;
  bool direct_;  // It goes straight into the receiver's buffer.
};

}  // namespace rccl
