// The memory that the ranks of one host map from each other.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "base/device.h"
#include "memmgr/ledger.h"
#include "transport/control/team.h"
#include "transport/peer/region.h"

namespace rccl {

struct ArenaRequest {
  std::span<const int> neighbours;  // The ranks of this host in order, this one included.
  RegionLayout layout;
  bool self_region = false;           // Whether a rank sends messages to itself.
  std::span<const MemoryKind> kinds;  // In order of preference; the same on all ranks.
  // After each region, for the caller's own use. Suspend saves only the tail, which comes last.
  size_t scratch_bytes = 0;
  size_t tail_bytes = 0;
  Lifetime lifetime = Lifetime::kPersistent;
};

// One block for each rank, with a region for each sender. Destroying it may wait for kernels.
class Arena {
 public:
  // Collective over the whole team. Tries each kind until every rank has seen its neighbours'
  // writes arrive. Running out of memory is an error rather than a reason to try the next.
  static absl::StatusOr<Arena> Connect(Team& team, Ledger& ledger, const ArenaRequest& request,
                                       const WaitLimit& limit);
  // Whether `status` is Connect's, and says that no kind worked. All ranks then have such a one.
  static bool CannotShare(const absl::Status& status);

  // By position among the neighbours. Addresses are the device's.
  const std::vector<Port>& ports() const { return ports_; }
  // A zeroed line of that neighbour's, for the executor's own use.
  std::byte* Notice(size_t neighbour) const { return notices_[neighbour]; }

  // Of an address in an arena of kind kHost.
  std::byte* OnHost(const std::byte* address) const;
  MemoryKind kind() const { return blocks_[self_].kind(); }

  // Collective, once no rank uses the arena. Gives back what can be, and keeps the addresses. Of
  // the contents, the slots and packets are lost. In both, the result is the team's error, and
  // `outcome` becomes that of all ranks; after a bad one, Restore may be called either way.
  absl::Status Release(Team& team, const WaitLimit& limit, absl::Status& outcome);
  absl::Status Restore(Team& team, const WaitLimit& limit, absl::Status& outcome);

 private:
  using Taker =
      absl::FunctionRef<absl::Status(size_t neighbour, const MemoryHandle&, const Owner&)>;

  // Errors of the team end the attempt; this rank's own go to `outcome` while it plays along.
  absl::Status Exchange(Team& team, Ledger& ledger, const ArenaRequest& request, MemoryKind kind,
                        const WaitLimit& limit, absl::Status& outcome);
  // Sends this rank's block to each neighbour, and gives each of theirs to `take`.
  absl::Status PassAround(Team& team, const WaitLimit& limit, absl::Status& outcome, Taker take);
  absl::Status ReleaseBlocks();
  bool releasable() const;

  std::vector<int> neighbours_;
  size_t self_ = 0;
  int device_ = 0;
  std::vector<Block> blocks_;
  std::vector<Port> ports_;
  std::vector<std::byte*> notices_;
  std::vector<Extent> kept_;
};

}  // namespace rccl
