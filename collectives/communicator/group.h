// What a thread does between ncclGroupStart and ncclGroupEnd.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "collectives/communicator/communicator.h"
#include "collectives/communicator/errands.h"
#include "collectives/communicator/making.h"
#include "collectives/communicator/share.h"
#include "collectives/communicator/short_exchange.h"
#include "collectives/cpu/host_stream.h"

namespace rccl {

// One thread's. Outside a group, work runs at once. Inside, it waits for the outermost End.
class Group {
 public:
  using Action = absl::AnyInvocable<absl::StatusOr<Completion>() &&>;

  void Start() { ++depth_; }
  // After a failure the outermost End drops the group's work and returns that failure.
  absl::StatusOr<Completion> End();
  // As End, but the outermost drops the group's communication, and says how long that would have
  // taken by the cost model.
  absl::StatusOr<Completion> Simulate(std::optional<double>& microseconds);
  // Records that a call has failed. No effect outside a group.
  void Fail(const absl::Status& cause) {
    if (depth_ > 0) failure_.Update(cause);
  }

  // Sets the call's method. `stream` is the call's, if that is a host stream.
  absl::Status Submit(std::shared_ptr<Communicator>&& communicator, Call& call,
                      std::shared_ptr<HostStream>&& stream);
  // A quicker Submit for a message with a valid buffer, on the null stream. It runs at the next
  // outermost End. If this returns false it has done nothing.
  bool BeginExchange(std::shared_ptr<Communicator>& communicator, const ShortMessage& message) {
    if (has_calls() || !ShortExchange::Suits(*communicator, message) ||
        !Admit(communicator->blocking()).ok()) {
      return false;
    }
    exchange_.communicator = std::move(communicator);
    exchange_.messages.push_back(message);
    return true;
  }
  // The communicator of that message, for as long as only such have followed. Else null.
  const Communicator* exchanger() const { return exchange_.communicator.get(); }
  // As BeginExchange, for a further message of the exchanger.
  bool ExtendExchange(const ShortMessage& message) {
    if (exchange_.messages.size() == kMostShortMessages ||
        !ShortExchange::Suits(*exchange_.communicator, message)) {
      return false;
    }
    exchange_.messages.push_back(message);
    return true;
  }
  absl::StatusOr<Completion> Make(Making making);
  // In a group it runs after the calls and the makings.
  absl::StatusOr<Completion> Attend(Errand errand);
  // Runs `action` at the outermost End, after the calls, even if the group drops them. If it holds
  // no call or errand that is at once, but what is in progress is reported only at the End.
  absl::StatusOr<Completion> AfterCalls(Action action);

  bool is_open() const { return depth_ > 0; }
  bool has_makings() const { return !makings_.empty(); }
  bool Makes(const Communicator& communicator) const;

 private:
  bool has_calls() const { return share_count_ != 0 || exchanger() != nullptr; }
  absl::Status Admit(bool blocking);
  Share& NextShare();
  void ShareExchange();
  absl::Status Add(std::shared_ptr<Communicator>&& communicator, const Call& call,
                   std::shared_ptr<HostStream>&& stream);
  std::span<Share> shares() { return {shares_.data(), share_count_}; }
  absl::Status RunShares();
  absl::StatusOr<Completion> RunTheRest(absl::Status status);
  void DropShares();

  int depth_ = 0;
  absl::Status failure_;
  std::optional<bool> blocking_;
  bool in_progress_ = false;
  ShortExchange exchange_;     // Only while there are no shares.
  std::vector<Share> shares_;  // The first stays, for its room.
  size_t share_count_ = 0;
  std::vector<std::shared_ptr<HostStream>> host_streams_;
  std::vector<Making> makings_;
  std::vector<Errand> errands_;
  std::vector<Action> after_calls_;
};

}  // namespace rccl
