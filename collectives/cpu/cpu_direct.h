// The CPU's side of collectives/windows/direct.h.
#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "collectives/call/arithmetic.h"
#include "collectives/call/health.h"
#include "collectives/cpu/flow_state.h"
#include "collectives/reduce/cpu_copy.h"
#include "collectives/windows/direct.h"
#include "collectives/wiring/wiring.h"

namespace rccl {

// Part of a CpuExecutor, from which it borrows its arguments. An offer goes where a GPU's greeting
// would. A rank that has none starts its plan, whose first message says so.
class CpuDirect {
 public:
  enum class Progress : uint8_t { kStalled, kMoved, kDone, kDeclined };

  CpuDirect(const Wiring& wiring, Health& health, const FlowStates& flows)
      : wiring_(wiring), health_(health), flows_(flows) {}

  // Makes an offer if it can. `weight` is this rank's.
  void Start(const Call& call, uint64_t sequence, const Arithmetic& arithmetic, uint64_t weight,
             bool streams_outputs) {
    if (wiring_.OffersDirect(call, direct_)) {
      Greet(call, sequence, arithmetic, weight, streams_outputs);
    }
  }
  // From an offer until kDone or kDeclined.
  bool active() const { return stage_ != Stage::kIdle; }
  absl::StatusOr<Progress> Advance();
  // After a failure. Returns whether no peer can be using this rank's buffers any more.
  bool Retreat();

  uint64_t completed() const { return completed_; }

 private:
  enum class Stage : uint8_t { kIdle, kMeeting, kMoving, kParting };

  void Greet(const Call& call, uint64_t sequence, const Arithmetic& arithmetic, uint64_t weight,
             bool streams_outputs);
  bool Offers(int rank) const;
  bool HasFinished(int rank) const;
  absl::StatusOr<Progress> Meet();
  absl::StatusOr<Progress> MoveSome();
  // Whether `holds` for all peers. One that has left without that is a failure.
  template <typename Holds>
  absl::StatusOr<bool> ForAllPeers(const Holds& holds);

  const Wiring& wiring_;
  Health& health_;
  const FlowStates& flows_;
  uint64_t completed_ = 0;

  Stage stage_ = Stage::kIdle;
  Direct direct_ = {};
  uint64_t sequence_ = 0;
  Signature signature_;
  Arithmetic arithmetic_;
  Caching caching_;
  uint64_t done_bytes_ = 0;
  Offer heard_[kMaxDirectRanks] = {};
  uint64_t weights_[kMaxDirectRanks] = {};
};

}  // namespace rccl
