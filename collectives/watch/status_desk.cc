#include "collectives/watch/status_desk.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "transport/socket/status_socket.h"

namespace rccl {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(50);
// By then every watchdog has looked.
constexpr absl::Duration kOrderTime = absl::Milliseconds(300);
// A communicator may be destroyed before it delivers, and a caller may never read.
constexpr absl::Duration kGatherTime = absl::Seconds(4);
constexpr absl::Duration kCallTime = absl::Seconds(8);

}  // namespace

StatusDesk::StatusDesk() : listener_(ListenForStatusCallers().value_or(UniqueFd())) {}

void StatusDesk::Poll(absl::Time now) {
  if (now < next_poll_) return;
  next_poll_ = now + kPollInterval;
  if (!listener_.valid()) listener_ = ListenForStatusCallers().value_or(UniqueFd());
  if (!caller_.valid()) {
    caller_ = AcceptStatusCaller(listener_);
    if (!caller_.valid()) return;
    called_at_ = now;
    ++round_;
    gathering_ = true;
    promised_ = 0;
    text_.clear();
  }
  if (gathering_ && now - called_at_ < (promised_ == 0 ? kOrderTime : kGatherTime)) return;
  gathering_ = false;
  SendStatus(caller_, text_);
  if (text_.empty() || now - called_at_ > kCallTime) caller_.Reset();
}

bool StatusDesk::TakeOrder(uint64_t& round) {
  if (!gathering_ || std::exchange(round, round_) == round_) return false;
  ++promised_;
  return true;
}

void StatusDesk::Deliver(uint64_t round, std::string_view report) {
  if (!gathering_ || round != round_) return;
  --promised_;
  absl::StrAppend(&text_, report, "\n");
}

}  // namespace rccl
