#include "collectives/cpu/cpu_direct.h"

#include <algorithm>

#include "base/sizes.h"
#include "base/status.h"
#include "collectives/reduce/cpu_copy.h"
#include "collectives/reduce/cpu_fold.h"
#include "transport/peer/flags.h"

namespace rccl {
namespace {

// Between two looks at the peers and the communicator's health.
constexpr uint64_t kStepBytes = 256 * kKiB;

struct Greeting {
  uint64_t sequence;  // A flag: it publishes the rest.
  Signature signature;
  uint64_t weight;
  Offer offer;
};

Greeting& GreetingIn(std::byte* region, uint64_t sequence) {
  return *reinterpret_cast<Greeting*>(RegionLayout::Greeting(region, sequence));
}

}  // namespace

void CpuDirect::Greet(const Call& call, uint64_t sequence, const Arithmetic& arithmetic,
                      uint64_t weight, bool streams_outputs) {
  stage_ = Stage::kMeeting;
  sequence_ = sequence;
  signature_ = Signature::Of(call);
  arithmetic_ = arithmetic;
  caching_ = {.streamed = streams_outputs ? ~0U : 0};
  done_bytes_ = 0;
  heard_[direct_.self] = direct_.offers[direct_.self];
  weights_[direct_.self] = weight;
  for (int rank = 0; rank < direct_.ranks; ++rank) {
    if (rank == direct_.self) continue;
    Greeting& greeting = GreetingIn(wiring_.ports[rank].out, sequence);
    greeting.signature = direct_.SignatureWith(rank, kSend, signature_);
    greeting.weight = direct_.WeightFor(rank, weight);
    greeting.offer = direct_.offers[rank];
    Release(&greeting.sequence, sequence);
    wiring_.DoorbellOf(rank).Ring();
  }
}

bool CpuDirect::Offers(int rank) const {
  return Acquire(&GreetingIn(wiring_.ports[rank].in, sequence_).sequence) == sequence_;
}

bool CpuDirect::HasFinished(int rank) const {
  return Acquire(RegionLayout::Finished(wiring_.ports[rank].in, 0)) >= sequence_;
}

template <typename Holds>
absl::StatusOr<bool> CpuDirect::ForAllPeers(const Holds& holds) {
  bool all = true;
  for (int rank = 0; rank < direct_.ranks; ++rank) {
    const bool departed = health_.HasDeparted(rank);
    if (rank == direct_.self || holds(rank)) continue;
    if (departed) return health_.FailDeparted(sequence_, signature_, rank);
    all = false;
  }
  return all;
}

absl::StatusOr<CpuDirect::Progress> CpuDirect::Advance() {
  if (stage_ == Stage::kMeeting) return Meet();
  if (stage_ == Stage::kMoving) return MoveSome();
  // One that has retracted its offer may have changed its input while this rank read it.
  ASSIGN_OR_RETURN(const bool over,
                   ForAllPeers([&](int rank) { return HasFinished(rank) && Offers(rank); }));
  if (!over) return Progress::kStalled;
  stage_ = Stage::kIdle;
  ++completed_;
  return Progress::kDone;
}

absl::StatusOr<CpuDirect::Progress> CpuDirect::Meet() {
  bool declined = false;
  absl::Status agreement;
  const auto has_come = [&](int rank) {
    std::byte* in = wiring_.ports[rank].in;
    if (!Offers(rank)) {
      const uint64_t messages = flows_[rank][kReceive].messages;
      const bool plans =
          Acquire(&wiring_.geometry.layout.Header(in, 0, messages)->sequence) > messages;
      declined |= plans;
      return plans;
    }
    const Greeting& greeting = GreetingIn(in, sequence_);
    const Signature own = direct_.SignatureWith(rank, kReceive, signature_);
    if (greeting.signature != own) {
      agreement = health_.FailMismatch(sequence_, own, rank, greeting.signature);
    }
    heard_[rank] = direct_.Vetted(rank, greeting.offer, greeting.weight);
    weights_[rank] = greeting.weight;
    return true;
  };
  ASSIGN_OR_RETURN(const bool all, ForAllPeers(has_come));
  RETURN_IF_ERROR(agreement);
  if (declined) {
    stage_ = Stage::kIdle;
    return Progress::kDeclined;
  }
  if (!all) return Progress::kStalled;
  stage_ = Stage::kMoving;
  return Progress::kMoved;
}

absl::StatusOr<CpuDirect::Progress> CpuDirect::MoveSome() {
  ASSIGN_OR_RETURN(const bool offered, ForAllPeers([&](int rank) { return Offers(rank); }));
  if (!offered) return Progress::kStalled;
  for (uint32_t index = 0; index < direct_.job_count(); ++index) {
    std::byte* addresses[Direct::kMaxAddresses];
    const Direct::Job job = direct_.JobAt(index, done_bytes_, heard_, addresses);
    const size_t size_bytes = std::min(job.size_bytes, kStepBytes);
    if (size_bytes == 0) continue;
    const std::span targets(addresses + job.source_count, job.target_count);
    if (direct_.folds) {
      FoldOnCpu(arithmetic_.FoldAt(true, true), {addresses, job.source_count}, weights_, targets,
                size_bytes, caching_);
    } else {
      CopyOnCpu(addresses[0], targets, size_bytes, caching_);
    }
  }
  done_bytes_ += kStepBytes;
  if (done_bytes_ < direct_.size_bytes) return Progress::kMoved;
  stage_ = Stage::kParting;
  for (int rank = 0; rank < direct_.ranks; ++rank) {
    if (rank == direct_.self) continue;
    Release(RegionLayout::Finished(wiring_.ports[rank].out, 0), sequence_);
    wiring_.DoorbellOf(rank).Ring();
  }
  return Progress::kMoved;
}

bool CpuDirect::Retreat() {
  bool gone = true;
  for (int rank = 0; active() && rank < direct_.ranks; ++rank) {
    if (rank == direct_.self) continue;
    Release(&GreetingIn(wiring_.ports[rank].out, sequence_).sequence, 0);
    gone &= HasFinished(rank);
  }
  return gone;
}

}  // namespace rccl
