// One rank's calls in a group.
#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call/call.h"
#include "collectives/communicator/communicator.h"
#include "collectives/messages/bundle.h"
#include "collectives/messages/signals.h"

namespace rccl {

// The collectives run first, in order; then puts and signals, sends and receives, and waits for
// signals. Ranks may list those anywhere among the collectives.
struct Share {
  // For a call that is not empty. A collective has its method, and is added once for each pass.
  absl::Status Add(const Call& call);
  // After the last Add. Refuses what could not run.
  absl::Status Seal();
  // Forgets its communicator and calls, but keeps their room for another group unless it is large.
  void Clear();

  void NoteInHistory() const;

  // How long it would take, by the cost model.
  absl::StatusOr<double> Microseconds() const;

  Engine& engine() const { return communicator->engine(); }

  std::shared_ptr<Communicator> communicator;
  std::vector<void*> streams = {};  // Each once.
  std::vector<Call> collectives = {};
  std::vector<std::vector<size_t>> pair_arrays = {};  // What their `pairs` point into.
  std::vector<Call> messages = {};
  // One-sided calls to other hosts, as the messages that carry them.
  std::vector<Call> far_puts = {};
  std::vector<Call> far_waits = {};
  std::vector<Bundle> bundles = {};  // Of those three, once sealed.
  Signals signals = {};
};

}  // namespace rccl
