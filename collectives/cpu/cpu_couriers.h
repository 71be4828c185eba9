// Runs a bundle of sends and receives on host buffers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call/health.h"
#include "collectives/cpu/flow_state.h"
#include "collectives/cpu/short_message.h"
#include "collectives/cpu/shuttles.h"
#include "collectives/messages/bundle.h"
#include "collectives/wiring/wiring.h"

namespace rccl {

// Part of a CpuExecutor, from which it borrows its arguments.
class CpuCouriers {
 public:
  CpuCouriers(const Wiring& wiring, Health& health, FlowStates& flows,
              std::span<Shuttles> slot_shuttles)
      : wiring_(wiring),
        layouts_(wiring.mail_layouts()),
        health_(health),
        flows_(flows),
        slot_shuttles_(slot_shuttles) {
    // Starting cannot fail.
    couriers_.reserve(2 * wiring.mail_ports.size());
  }

  // `bundle` must stay until it is done.
  void Start(const Bundle& bundle);
  bool done() const { return couriers_.empty(); }
  // Gives each courier one turn. Returns whether any got anywhere.
  absl::StatusOr<bool> Step();
  // As CpuDirect's.
  bool Retreat();

  // Whether it is to or from a neighbour, and fits in the mail. Any thread may ask.
  bool IsShort(const ShortMessage& message) const {
    return message.peer != wiring_.rank && wiring_.IsNeighbour(message.peer) &&
           !Courier::Borrows(layouts_, Queue::kNear, message.size_bytes);
  }
  // Spares such messages the making of a bundle: carries and removes those that need no more than a
  // brief spin.
  void CarryAtOnce(ShortMessages& messages);

  uint64_t direct_receives() const { return direct_receives_; }

 private:
  absl::StatusOr<Courier::State> Step(Courier& courier);
  void CopyNearPiece(const Courier& courier);
  void CopyLongPiece(const Courier& courier);
  void Commit(Courier& courier);
  template <Direction kDirection>
  bool Carry(const ShortMessage& message);

  const Wiring& wiring_;
  const MailLayouts layouts_;
  const size_t least_streamed_output_ = LeastStreamedOutput(wiring_.neighbours().size());
  Health& health_;
  FlowStates& flows_;
  const std::span<Shuttles> slot_shuttles_;
  std::vector<Shuttles> mail_shuttles_ = ShuttlesOfMail(wiring_);
  uint64_t mail_counts_[kMaxLinks][2] = {};
  uint64_t mail_credits_[kMaxLinks] = {};
  uint64_t direct_receives_ = 0;
  const Message* messages_ = nullptr;
  std::vector<Courier> couriers_;  // Those that are not done.
};

}  // namespace rccl
