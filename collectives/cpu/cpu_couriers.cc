#include "collectives/cpu/cpu_couriers.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "collectives/cpu/waiter.h"
#include "collectives/reduce/cpu_copy.h"
#include "collectives/windows/guard.h"
#include "transport/peer/flags.h"

namespace rccl {
namespace {

struct HostWords {
  static uint64_t Acquire(uint64_t* flag) { return rccl::Acquire(flag); }
  static void Release(uint64_t* flag, uint64_t value) { rccl::Release(flag, value); }
  static void Return(uint64_t* flag, uint64_t value) { rccl::Release(flag, value); }
  static void Expose(uint64_t* flag, uint64_t value) { rccl::Release(flag, value); }
  static uint64_t Load(const uint64_t* word) { return *word; }
  static void Store(uint64_t* word, uint64_t value) { *word = value; }
};

}  // namespace

void CpuCouriers::Start(const Bundle& bundle) {
  messages_ = bundle.messages.data();
  couriers_.clear();
  size_t urgent = 0;
  for (const Queue& queue : bundle.queues) {
    couriers_.emplace_back().Begin(
        queue, 0, wiring_.mail_ports[queue.link], wiring_.ports[queue.link],
        {mail_counts_[queue.link][queue.direction], flows_[queue.link][queue.direction].messages});
    // Its sender waits to be allowed, and should not have to wait for this rank's copies too.
    if (queue.direction == kReceive &&
        (messages_[queue.first].is_offer() ||
         Courier::Borrows(layouts_, queue.reach, messages_[queue.first].size_bytes))) {
      std::swap(couriers_[urgent++], couriers_.back());
    }
  }
}

absl::StatusOr<bool> CpuCouriers::Step() {
  bool moved = false;
  for (size_t i = 0; i < couriers_.size();) {
    Courier& courier = couriers_[i];
    ASSIGN_OR_RETURN(const Courier::State state, Step(courier));
    moved |= state != Courier::State::kWaiting;
    if (state != Courier::State::kDone) {
      ++i;
      continue;
    }
    const Queue& queue = courier.queue();
    mail_counts_[queue.link][queue.direction] = courier.counts().mail;
    flows_[queue.link][queue.direction].messages = courier.counts().slots;
    direct_receives_ += courier.direct_receives();
    courier = couriers_.back();
    couriers_.pop_back();
  }
  return moved;
}

bool CpuCouriers::Retreat() {
  bool gone = true;
  for (const Courier& courier : couriers_) {
    if (!courier.exposed()) continue;
    courier.Retract<HostWords>();
    gone &= courier.Written<HostWords>(layouts_);
  }
  return gone;
}

[[gnu::always_inline]] inline void CpuCouriers::CopyNearPiece(const Courier& courier) {
  const Courier::Piece& piece = courier.piece();
  if (piece.size_bytes >= kLeastShuttleBytes) return CopyLongPiece(courier);
  // An empty one's pointers may be null.
  if (piece.size_bytes != 0) CopyOnCpu(piece.from, {&piece.to, 1}, piece.size_bytes);
}

[[gnu::always_inline]] inline void CpuCouriers::CopyLongPiece(const Courier& courier) {
  const Queue& queue = courier.queue();
  const auto [from, to, size_bytes] = courier.piece();
  const bool staged = queue.reach == Queue::kNear && !courier.direct();
  const bool borrows = Courier::Borrows(layouts_, queue.reach, courier.size_bytes());
  Shuttles& shuttles = borrows ? slot_shuttles_[queue.link] : mail_shuttles_[queue.link];
  const bool shuttled = staged && shuttles.Serve(size_bytes);
  if (staged && queue.direction == kSend) {
    const Shuttles::Place place = shuttled ? shuttles.ToWrite(to, 0) : Shuttles::Place{to, false};
    const bool streams =
        !place.in_shuttle && flows_[queue.link][kSend].gauge.Streams(place.address, size_bytes);
    CopyOnCpu(from, {&place.address, 1}, size_bytes, {.streamed = streams});
    if (shuttled) shuttles.Seal(to);
    return;
  }
  auto* const slot = const_cast<std::byte*>(from);
  const Shuttles::Place place = shuttled ? shuttles.ToRead(slot, 0) : Shuttles::Place{slot, false};
  CopyOnCpu(
      place.address, {&to, 1}, size_bytes,
      {.streamed = courier.size_bytes() >= least_streamed_output_, .claimed = place.in_shuttle});
  if (shuttled) shuttles.Keep(slot);
}

[[gnu::always_inline, gnu::flatten]] inline void CpuCouriers::Commit(Courier& courier) {
  courier.Commit<HostWords>(layouts_);
  const Queue& queue = courier.queue();
  if (queue.reach != Queue::kNear || queue.direction != kSend) return;
  const bool carried = mail_shuttles_[queue.link].WouldCarry(courier.size_bytes());
  ClaimNextSlot(layouts_.near, wiring_.mail_ports[queue.link].out, courier.counts().mail,
                mail_credits_[queue.link], carried ? 0 : courier.size_bytes());
}

// With a queue that is known here, little is left of the courier.
template <Direction kDirection>
[[gnu::flatten]] bool CpuCouriers::Carry(const ShortMessage& message) {
  const auto link = static_cast<uint8_t>(wiring_.placement.local_index(message.peer));
  Courier courier;
  courier.Begin({0, 1, message.peer, link, kDirection, Queue::kNear, 0}, 0,
                wiring_.mail_ports[link], {}, {mail_counts_[link][kDirection], 0});
  courier.OpenShort({message.data, message.size_bytes});
  for (Spinner spinner(wiring_.geometry.crowded);;) {
    if (kDirection == kReceive) {
      FetchSlot(layouts_.near, wiring_.mail_ports[link].in, courier.counts().mail,
                courier.size_bytes());
    }
    if (courier.PollMail<HostWords>(layouts_, &mail_credits_[link]) == Courier::State::kReady) {
      break;
    }
    // A full mail may stay so until this rank receives.
    if (kDirection == kSend || !spinner.Spin()) return false;
  }
  CopyNearPiece(courier);
  // The credit for the other way goes along, so that ranks in an exchange never have to fetch it.
  // Other senders leave an earlier one there.
  const Port& port = wiring_.mail_ports[link];
  const uint64_t number = courier.counts().mail;
  if (kDirection == kSend) {
    layouts_.near.Header(port.out, 0, number)->extra = mail_counts_[link][kReceive];
  } else {
    mail_credits_[link] =
        std::max(mail_credits_[link], layouts_.near.Header(port.in, 0, number)->extra);
  }
  Commit(courier);
  mail_counts_[link][kDirection] = courier.counts().mail;
  wiring_.DoorbellOf(link).Ring();
  return true;
}

void CpuCouriers::CarryAtOnce(ShortMessages& messages) {
  const auto sends = [](const ShortMessage& message) { return message.direction == kSend; };
  // It stops at the first that is late, which keeps every pair's order.
  auto* const unsent = std::ranges::find_if(messages, [&](const ShortMessage& message) {
    return sends(message) && !Carry<kSend>(message);
  });
  auto* unreceived = messages.begin();
  if (unsent == messages.end()) {
    unreceived = std::ranges::find_if(messages, [&](const ShortMessage& message) {
      return !sends(message) && !Carry<kReceive>(message);
    });
  }
  if (unreceived == messages.end()) return messages.clear();
  const auto carried = unreceived - messages.begin();
  messages.erase(std::remove_if(unreceived, unsent, sends), unsent);
  messages.erase(messages.begin(), messages.begin() + carried);
}

absl::StatusOr<Courier::State> CpuCouriers::Step(Courier& courier) {
  const Queue& queue = courier.queue();
  // The pump judges ranks of other hosts, whose last messages may still be on their way.
  const bool near = queue.reach == Queue::kNear;
  const bool departed = near && health_.HasDeparted(queue.peer);
  const auto holds = [this](uint64_t guard) {
    uint64_t* table = wiring_.registry->guard_table();
    return table == nullptr || Guard::Holds(guard, Acquire(table + Guard::Slot(guard)));
  };
  const Courier::State state = courier.Poll<HostWords>(
      layouts_, [this](uint32_t i) { return messages_[i]; }, holds, &mail_credits_[queue.link]);
  const Signature own = Signature::OfMessage(queue.direction == kSend, courier.size_bytes());
  if (state == Courier::State::kMismatch) {
    return health_.FailMismatch(0, own, queue.peer,
                                Signature::OfMessage(true, courier.sent_bytes()));
  }
  if (state == Courier::State::kWaiting && departed) {
    return health_.FailDeparted(0, own, queue.peer);
  }
  // The network reads and writes the user's buffers itself.
  const bool far = queue.reach == Queue::kFar;
  const int port = queue.link - static_cast<int>(wiring_.neighbours().size());
  if (state == Courier::State::kReady) {
    const Courier::Piece& piece = courier.piece();
    if (!far) CopyNearPiece(courier);
    if (far && queue.direction == kSend) {
      wiring_.mail_pump().DivertSend(port, courier.counts().mail,
                                     {0, {const_cast<std::byte*>(piece.from), piece.size_bytes}});
    }
    Commit(courier);
  }
  if (far && queue.direction == kReceive) {
    if (const Courier::Piece next = courier.Expected(layouts_); next.size_bytes != 0) {
      wiring_.mail_pump().DivertReceive(port, courier.counts().mail,
                                        {0, {next.to, next.size_bytes}});
    }
  }
  if (courier.TakeStored() && near) wiring_.DoorbellOf(queue.link).Ring();
  return state;
}

}  // namespace rccl
