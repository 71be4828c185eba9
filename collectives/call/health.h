// Whether a communicator still works, and the words for why not.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "base/cancellation.h"
#include "collectives/call/signature.h"
#include "transport/control/team.h"

namespace rccl {

// "ncclReduce of 256 float32 (1024 bytes), sum, root 2".
std::string Describe(const Signature& signature);

// Keeps a communicator's first failure, logs it and tells the other ranks. Thread-safe. `team` must
// outlive the calls that report a failure.
class Health : public TeamObserver {
 public:
  explicit Health(Team& team) : team_(team), absences_(team.size()) {}

  const Cancellation& failure() const { return failure_; }

  // Whether the rank will move no more data: it has left, or withdrawn. Acquire: pairs with the
  // observer's functions, so that a reader that then looks at the rank's flags sees the last that
  // it wrote.
  bool HasDeparted(int rank) const { return absences_[rank].load(std::memory_order_acquire) != 0; }
  bool HasWithdrawn(int rank) const {
    return (absences_[rank].load(std::memory_order_acquire) & kWithdrawn) != 0;
  }

  // Whether the failure is somebody's decision rather than a fault: this rank's abort or revoke,
  // or a peer's revoke.
  bool deliberate() const;
  // Whether a failure should keep the ranks' streams from going on.
  bool holds_streams() const { return releases_ == 0 && !deliberate(); }
  // Counted.
  void ReleaseStreams() { ++releases_; }
  void HoldStreamsAgain() { --releases_; }

  // Each of these returns the communicator's first failure, which may be an earlier one.
  // `sequence` counts the communicator's non-empty collectives from 1, and is 0 for any other call
  // and on copy engines. Fail takes kCancelled for the name of a peer that has withdrawn.
  absl::Status Fail(const absl::Status& cause);
  absl::Status FailMismatch(uint64_t sequence, const Signature& own, int peer,
                            const Signature& theirs);
  absl::Status FailDeparted(uint64_t sequence, const Signature& own, int peer);

  // The application gave up: waits end, and nothing is logged or announced.
  void Abort();

  // The same, and peers that need this rank give up too.
  void Revoke();

  void OnDeparture(int rank) override;
  void OnWithdrawal(int rank) override;
  void OnFailure(int rank, const absl::Status& cause) override;

 private:
  enum Absence : uint8_t { kLeft = 1, kWithdrawn = 2 };

  absl::Status FailWithdrawn(std::string_view peer, std::string_view call);
  absl::Status WithdrawInTurn(absl::Status cause);

  Team& team_;
  Cancellation failure_;
  std::atomic<int> releases_ = 0;
  std::vector<std::atomic<uint8_t>> absences_;
};

}  // namespace rccl
