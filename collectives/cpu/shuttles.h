// Buffers that two CPU ranks of a host hand back and forth with their long messages.
//
// A line of a ring's slot crosses between the cores twice for each message: its writer must first
// take it back from its last reader. A shuttle stays with the rank that has read it, and carries
// that rank's next message, so its lines cross once. A rank that has none uses the ring's slot, and
// so never waits for one. The ring's flags and credits order all of this.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "collectives/reduce/cpu_copy.h"
#include "collectives/wiring/geometry.h"
#include "collectives/wiring/wiring.h"
#include "transport/peer/region.h"

namespace rccl {

// One rank's side of them. `slot` is always the data of the message's slot in the ring.
class Shuttles {
 public:
  struct Place {
    std::byte* address;
    bool in_shuttle;
  };

  Shuttles() = default;
  // Each of `homes` has kShuttles of `size_bytes`, which may be 0. The rank begins with those in
  // its own memory.
  Shuttles(Port homes, uint32_t size_bytes) : homes_(homes), size_bytes_(size_bytes) {
    for (; held_ < kShuttles; ++held_) hand_[held_] = held_;
  }

  // Whether such a message needs the calls below. Both ranks must ask with the same size.
  bool Serve(uint64_t message_bytes) const {
    return message_bytes >= kLeastShuttleBytes && size_bytes_ != 0;
  }

  // Whether the next such message would leave its slot's lines alone.
  bool WouldCarry(uint64_t message_bytes) const { return Serve(message_bytes) && held_ > 0; }

  // For the parts of a message, the lowest `offset` first.
  Place ToWrite(std::byte* slot, uint32_t offset) {
    if (!outgoing_) outgoing_ = {held_ > 0 ? hand_[--held_] : kNone, offset};
    return PlaceOf(*outgoing_, slot, offset);
  }
  // Before the message's flag, even if it has no parts.
  void Seal(std::byte* slot) {
    Label label = outgoing_.value_or(Label{kNone, 0});
    outgoing_.reset();
    // As the receiver numbers it.
    if (label.shuttle != kNone) label.shuttle = (label.shuttle + kShuttles) % kNone;
    std::memcpy(slot, &label, sizeof label);
  }

  Place ToRead(std::byte* slot, uint32_t offset) const {
    return PlaceOf(LabelIn(slot), slot, offset);
  }
  // Once the message has been read, and before its credit.
  void Keep(const std::byte* slot) {
    const uint32_t shuttle = LabelIn(slot).shuttle;
    if (shuttle < kNone && held_ < kNone) hand_[held_++] = shuttle;
  }

 private:
  // Those at home in this rank come first.
  static constexpr uint32_t kNone = 2 * kShuttles;
  // The rest of the header's cache line, which a slot of whole lines has to spare at its end.
  static constexpr uint32_t kLabelBytes = kCacheLineBytes - sizeof(SlotHeader);

  struct Label {
    uint32_t shuttle;
    uint32_t begin;  // The offset that lies first, so that all messages use the same lines.
  };

  static_assert(sizeof(Label) <= kLabelBytes);

  static Label LabelIn(const std::byte* slot) {
    Label label;
    std::memcpy(&label, slot, sizeof label);
    return label;
  }

  Place PlaceOf(Label label, std::byte* slot, uint32_t offset) const {
    if (label.shuttle >= kNone) return {slot + kLabelBytes + (offset - label.begin), false};
    std::byte* home = label.shuttle < kShuttles ? homes_.in : homes_.out;
    return {home + size_t{label.shuttle % kShuttles} * size_bytes_ + (offset - label.begin), true};
  }

  Port homes_ = {};
  uint32_t size_bytes_ = 0;
  uint32_t held_ = 0;
  uint32_t hand_[kNone] = {};  // The last is the likeliest to be in this core's cache.
  std::optional<Label> outgoing_;
};

// By link. Those to the rank itself and to other hosts serve no message.
std::vector<Shuttles> ShuttlesOfSlots(const Wiring& wiring);
std::vector<Shuttles> ShuttlesOfMail(const Wiring& wiring);

}  // namespace rccl
