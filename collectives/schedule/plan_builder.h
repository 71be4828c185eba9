// Writes a plan move by move, and keeps the books of its links.
#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "collectives/reduce/fold.h"
#include "collectives/schedule/plan.h"
#include "topology/placement.h"

namespace rccl {

// How a run of bytes is cut into chunks: Move's fields of the same names.
struct Cut {
  uint64_t limit = 0;
  uint32_t size_bytes = 0;
  uint32_t advance = 0;
  uint32_t chunks = 0;
};

// Places in a message are given out in the order of the calls, so a rank must name what it receives
// from a peer in the order in which that peer names what it sends, one stage later. Allocates
// nothing.
class PlanBuilder {
 public:
  // Whom the plan's messages greet.
  struct Greetings {
    bool neighbours;
    bool other_hosts;  // Only a call's first pass does.
  };

  // Overwrites `plan`. `signed_bytes` is the call's Signature::size_bytes.
  PlanBuilder(const Placement& placement, int rank, uint64_t signed_bytes, Greetings greetings,
              Plan& plan);

  // A move is Begin, its sources in the order of the fold, its targets, and End. With too many
  // targets it becomes several.
  void Begin(int stage, const Cut& cut, uint8_t flags = 0);
  void FromInput(uint64_t offset);
  void From(int peer) { AddOnLink(peer, kReceive); }
  void ToOutput(uint64_t offset);
  void To(int peer) { AddOnLink(peer, kSend); }
  // Drops a move that has no target or no bytes, and joins one to the last if it continues it.
  void End();

  void SignPair(int peer, uint64_t send_bytes, uint64_t receive_bytes);

  // Fails if the plan outgrew a limit of plan.h, or a message its slot.
  absl::Status Finish(uint32_t lanes, uint32_t slot_bytes);

 private:
  bool IsFar(int peer) const { return placement_.host_of(peer) != placement_.host_of(rank_); }
  int LinkTo(int peer);
  void AddOnLink(int peer, Direction direction);
  void Add(Operand operand, Direction direction);
  bool Continues(const Move& last) const;
  void Greet(int peer, Direction direction);

  const Placement& placement_;
  const int rank_;
  const uint64_t signed_bytes_;
  Plan& plan_;
  bool overflowed_ = false;
  uint32_t received_bytes_[kMaxLinks];

  Move move_;
  uint32_t move_chunks_ = 0;
  Operand operands_[kMaxFoldSources + kMaxTargets];
};

}  // namespace rccl
