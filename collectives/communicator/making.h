// The ways in which a communicator comes to be.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "collectives/communicator/communicator.h"

namespace rccl {

// A communicator that is not made yet, and what will make it. The arguments have been checked.
// A child has its parent's device and settings, and its config unless it gets one.
struct Making {
  using Parent = std::shared_ptr<Communicator>;
  using Config = std::optional<CommunicatorConfig>;

  // The ranks meet at the first of `ids`.
  static Making Init(JoinRequest request, std::vector<UniqueId> ids, int rank, int size);
  static Making Split(const Parent& parent, const Config& config, std::optional<int> color,
                      int key);
  // `survivors` ascend.
  static Making Shrink(const Parent& parent, const Config& config, std::vector<int> survivors,
                       bool abort);
  // For the parent's ranks, at least one of which has the id. Newcomers Init.
  static Making Grow(const Parent& parent, const Config& config, std::optional<UniqueId> id,
                     int size);

  bool blocking() const { return (parent != nullptr ? parent : child)->blocking(); }

  std::shared_ptr<Communicator> child;
  Parent parent;
  absl::AnyInvocable<absl::StatusOr<std::unique_ptr<Engine>>(const JoinRequest&, const WaitLimit&)>
      make;
  bool stops_parent = false;
  // Takes back what the caller gave out for the child.
  absl::AnyInvocable<void()> retract = [] {};
};

// Runs makings side by side; they are all blocking, or none is. Blocking ones all succeed or are
// all retracted. Others go on in the background.
absl::StatusOr<Completion> MakeAll(std::vector<Making> makings);

// For makings that will not run.
void RetractAll(std::vector<Making>& makings, const absl::Status& cause);

}  // namespace rccl
