// Has the application's memory mapped by the ranks of its host, whatever they are doing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "memmgr/ledger.h"
#include "transport/control/team.h"

namespace rccl {

// Both sides, for one rank of a team. Mapping may wait for kernels, so all is done on a worker,
// which has a thread only while it has work. A neighbour that has left never answers. Thread-safe.
// Destroying it unmaps what it has borrowed.
class Lending {
 public:
  // By neighbour, where each has the loan's first byte.
  using Addresses = std::vector<std::byte*>;
  using Answer = absl::AnyInvocable<void(absl::StatusOr<Addresses>) &&>;

  // Before any neighbour can lend. `team` must stay until Detach.
  static std::shared_ptr<Lending> Start(Team& team, std::span<const int> neighbours,
                                        std::shared_ptr<Ledger> ledger);
  void Detach();

  Reaper& worker() { return worker_; }

  // For the worker, which later calls `answer`. After a failure no neighbour keeps the loan.
  void Lend(uint64_t id, const Loan& loan, Answer answer);
  // The same. No neighbour may be using the loan.
  void Recall(uint64_t id, Answer answer);

  // What that neighbour has lent and not recalled; else null.
  std::shared_ptr<const Block> Borrowed(int neighbour, uint64_t id) const;
  // For the worker: ends a use of such a block, in a way that holds up no launch.
  void LetGo(std::shared_ptr<const Block> block) const;

 private:
  struct Note;
  struct Question {
    size_t unanswered = 0;
    absl::Status refusal;
    Addresses addresses;
    Answer answer;
  };
  using Key = std::pair<int, uint64_t>;  // The lender's place among the neighbours, and its id.

  Lending(Team& team, std::span<const int> neighbours, std::shared_ptr<Ledger> ledger);

  void Send(int neighbour, const Note& note, UniqueFd fd = {});
  void Ask(uint64_t id, Answer answer);
  void OnLetter(int rank, Letter letter);
  void OnPiece(int neighbour, const Note& note, UniqueFd fd);
  void OnRecall(int neighbour, uint64_t id);
  void OnAnswer(int neighbour, const Note& note);

  const std::vector<int> neighbours_;
  const int self_;
  const std::shared_ptr<Ledger> ledger_;
  Reaper worker_;

  mutable absl::Mutex mutex_;
  Team* team_ ABSL_GUARDED_BY(mutex_);
  std::map<Key, std::shared_ptr<const Block>> borrowed_ ABSL_GUARDED_BY(mutex_);

  // The worker's.
  std::map<uint64_t, Question> questions_;
  std::map<Key, std::vector<MemoryHandle>> arriving_;
};

}  // namespace rccl
