// Calls in which a rank waits on the host for the other ranks of its communicator.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "collectives/communicator/communicator.h"

namespace rccl {

struct Errand {
  std::shared_ptr<Communicator> communicator;
  absl::AnyInvocable<absl::Status(Communicator&)> run;
};

// Runs each communicator's in order, and the communicators side by side. Returns the first failure.
absl::Status RunErrands(std::vector<Errand> errands);

}  // namespace rccl
