#include "collectives/gpu/copy_engines.h"

#include <array>
#include <numeric>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/log.h"
#include "base/polling.h"
#include "base/status.h"
#include "transport/control/consensus.h"
#include "transport/peer/flags.h"
#include "transport/socket/secret.h"

namespace rccl {
namespace {

using gpu::WordStep;
using Steps = absl::InlinedVector<WordStep, gpu::kMaxWordSteps>;

// The host adds kSeen, which the stream's next phase wipes out.
enum Phase : uint64_t { kIdle, kMeeting, kCopying, kLeaving, kSeen = 4 };

// For a stream that has other work ahead of it in its hardware queue.
constexpr absl::Duration kProofPatience = absl::Seconds(10);
// In which a released stream gets to its next wait, unless it has long copies to make.
constexpr absl::Duration kFollowTime = absl::Milliseconds(5);
constexpr absl::Duration kLongestRelease = absl::Milliseconds(100);

WordStep Write(uint64_t& word, uint64_t value) { return {WordStep::kWrite, &word, value}; }
WordStep Await(uint64_t& word, uint64_t value) { return {WordStep::kAwaitEqual, &word, value}; }

}  // namespace

// What a rank's stream says of its running call.
struct CopyEngines::Slate {
  uint64_t signature[2];
  uint64_t released;  // By the host. Kernels find it after the signature.
  uint64_t window;
  uint64_t offset;
  uint64_t awaits_offsets;  // Whether it waits for each peer to tell it that very offset.
  uint64_t hash;
  uint64_t phase;
  // Not 0: one more than a peer whose stream was released, so that its flags mean nothing.
  uint64_t broken_by;
};

// Of one ordered pair, with the receiver.
struct CopyEngines::Flags {
  uint64_t offset;  // To the root of a gather or scatter, before `posted`.
  uint64_t posted;
  uint64_t done;
};

CopyEngines::Slate* CopyEngines::SlateOf(int rank) const {
  return reinterpret_cast<Slate*>(arena_.Notice(rank));
}
CopyEngines::Flags* CopyEngines::From(int peer) const {
  return reinterpret_cast<Flags*>(arena_.ports()[peer].in);
}
CopyEngines::Flags* CopyEngines::To(int peer) const {
  return reinterpret_cast<Flags*>(arena_.ports()[peer].out);
}

absl::StatusOr<std::unique_ptr<CopyEngines>> CopyEngines::Connect(Team& team, Ledger& ledger,
                                                                  gpu::GpuDevice& device,
                                                                  const KernelMonitor& monitor,
                                                                  const WaitLimit& limit) {
  std::vector<int> everybody(team.size());
  std::iota(everybody.begin(), everybody.end(), 0);
  const MemoryKind kind = MemoryKind::kHost;
  const auto do_without = [](const absl::Status& cause) {
    Log(LogLevel::kWarn,
        absl::StrCat("NCCL_CTA_POLICY_ZERO will launch kernels: ", cause.message()));
    return nullptr;
  };
  absl::StatusOr<Arena> arena = Arena::Connect(
      team, ledger, {.neighbours = everybody, .layout = {}, .kinds = {&kind, 1}}, limit);
  if (Arena::CannotShare(arena.status())) return do_without(arena.status());
  RETURN_IF_ERROR(arena.status());
  std::unique_ptr<CopyEngines> self(
      new CopyEngines(device.driver(), monitor, *std::move(arena), team.rank()));
  absl::Status outcome = self->Prove(device, limit);
  RETURN_IF_ERROR(AgreeOn(team, "a trial of the copy engines", limit, outcome));
  if (!outcome.ok()) {
    Reaper reaper = ledger.reaper();
    reaper.FreeWhen([self = std::move(self)] { return true; }, absl::ZeroDuration());
    return do_without(outcome);
  }
  for (const int peer : everybody) {
    if (peer != team.rank()) {
      monitor.WatchPosting(peer, &self->From(peer)->posted, self->SlateOf(peer)->signature);
    }
  }
  return self;
}

absl::Status CopyEngines::Prove(gpu::GpuDevice& device, const WaitLimit& limit) const {
  if (!device.properties().word_steps) {
    return absl::UnimplementedError("its GPU has no stream memory operations");
  }
  const gpu::SetupScope scope(driver_, device.context());
  RETURN_IF_ERROR(scope.status());
  ASSIGN_OR_RETURN(const auto stream, gpu::OwnedStream::Create(driver_, device.context()));
  Slate* slate = SlateOf(rank_);
  const WordStep steps[] = {Await(slate->offset, 1), Write(slate->hash, 1)};
  RETURN_IF_ERROR(driver_.RunWordSteps(steps, stream.get()));
  // Only now, to show that a wait wakes.
  rccl::Release(&OnHost(slate).offset, 1);
  const auto written = [&] { return Acquire(&OnHost(slate).hash) == 1; };
  PollUntil([&] { return written() || !limit.Check().ok(); }, kProofPatience);
  return written() ? absl::OkStatus()
                   : absl::UnknownError("a stream memory operation had no effect");
}

RootArguments CopyEngines::ArgumentsOf(const CopyPlan& plan, bool gathers) const {
  RootArguments arguments = {};
  arguments.size_bytes = plan.size_bytes;
  arguments.max_offset = plan.max_offset.value_or(0);
  arguments.gathers = gathers;
  for (const CopyPlan::Copy& copy : std::span(plan.copies, plan.copy_count)) {
    auto* from = const_cast<std::byte*>(copy.from);
    arguments.copies[arguments.copy_count++] = {gathers ? copy.to : from, gathers ? from : copy.to,
                                                &From(copy.peer)->offset};
  }
  return arguments;
}

absl::Status CopyEngines::Launch(const CopyPlan& plan, Signature signature, StatusPage* status,
                                 gpu::Stream stream,
                                 absl::FunctionRef<absl::Status(RootArguments&)> launch) {
  const std::array<uint64_t, 4> call = {signature.size_bytes,
                                        signature.kind | Signature::kOnCopyEngines, plan.window,
                                        plan.root ? 0 : plan.offset};
  const bool awaits_offsets = plan.root == rank_ && !plan.max_offset;
  const uint64_t hash =
      KeyedHash({}, {reinterpret_cast<const char*>(call.data()), sizeof call}) | 1;
  Slate& slate = *SlateOf(rank_);
  Steps steps;
  const auto for_peers = [&](const auto& step_of) {
    for (int step = 1; step < ranks_; ++step) steps.push_back(step_of((rank_ + step) % ranks_));
  };

  if (plan.own) {
    RETURN_IF_ERROR(driver_.Copy(plan.own->to, plan.own->from, plan.size_bytes, stream));
  }
  steps = {Write(slate.signature[0], call[0]),
           Write(slate.signature[1], call[1]),
           Write(slate.window, plan.window),
           Write(slate.offset, plan.offset),
           Write(slate.awaits_offsets, awaits_offsets ? 1 : 0),
           Write(slate.hash, hash),
           Write(slate.phase, kMeeting),
           Await(status->gate, 0)};
  if (plan.root && *plan.root != rank_) steps.push_back(Write(To(*plan.root)->offset, plan.offset));
  for_peers([&](int peer) { return Write(To(peer)->posted, hash); });
  for_peers([&](int peer) { return Await(From(peer)->posted, hash); });
  if (awaits_offsets) for_peers([&](int peer) { return Await(From(peer)->offset, plan.offset); });
  steps.push_back(Write(slate.phase, kCopying));
  for_peers([&](int peer) { return Write(From(peer)->posted, 0); });
  RETURN_IF_ERROR(driver_.RunWordSteps(steps, stream));

  if (plan.max_offset) {
    RootArguments arguments = ArgumentsOf(plan, signature.collective() == Collective::kGather);
    arguments.status = status;
    RETURN_IF_ERROR(launch(arguments));
  } else {
    for (const CopyPlan::Copy& copy : std::span(plan.copies, plan.copy_count)) {
      RETURN_IF_ERROR(driver_.Copy(copy.to, copy.from, plan.size_bytes, stream));
    }
  }

  steps.clear();
  for_peers([&](int peer) { return Write(To(peer)->done, 1); });
  for_peers([&](int peer) { return Await(From(peer)->done, 1); });
  steps.push_back(Write(slate.phase, kLeaving));
  for_peers([&](int peer) { return Write(From(peer)->done, 0); });
  steps.push_back(Await(slate.broken_by, 0));
  steps.push_back(Write(slate.phase, kIdle));
  ++launches_;
  return driver_.RunWordSteps(steps, stream);
}

void CopyEngines::Poll(Health& health) {
  if (monitor_.stopped()) return Release();
  if (health.failure().cancelled()) {
    if (Acquire(&OnHost(SlateOf(rank_)).phase) != kIdle) monitor_.NoteWait(/*continued=*/true);
    return;
  }
  if (!examining_.TryLock()) return;
  Examine(health);
  examining_.Unlock();
}

void CopyEngines::Examine(Health& health) {
  Slate& own = OnHost(SlateOf(rank_));
  const std::atomic_ref phase_word(own.phase);
  const uint64_t before = phase_word.load();
  uint64_t expected = before;
  if (before == kIdle || !phase_word.compare_exchange_strong(expected, before | kSeen)) return;
  // If the mark is still there, all that was read belongs to one phase of one call.
  const auto still = [&] { return phase_word.load() == (before | kSeen); };
  const uint64_t phase = before & ~kSeen;
  const auto signature_of = [](Slate& slate) {
    return Signature{Acquire(&slate.signature[0]), Acquire(&slate.signature[1])};
  };
  const auto place_of = [&](int rank) {
    Slate& slate = OnHost(SlateOf(rank));
    return absl::StrCat("rank ", rank, " uses window number ", Acquire(&slate.window),
                        " at offset ", Acquire(&slate.offset));
  };
  const Signature signature = signature_of(own);
  monitor_.NoteWait((before & kSeen) != 0);

  // A mismatch comes first: it may be why another rank left.
  for (int peer = 0; peer < ranks_ && phase == kMeeting; ++peer) {
    const uint64_t posted = peer == rank_ ? 0 : Acquire(&OnHost(From(peer)).posted);
    if (posted == 0 || Acquire(&OnHost(SlateOf(peer)).released) != 0) continue;
    const bool agrees = posted == Acquire(&own.hash) &&
                        (Acquire(&own.awaits_offsets) == 0 ||
                         Acquire(&OnHost(From(peer)).offset) == Acquire(&own.offset));
    if (agrees || !still()) continue;
    const Signature theirs = signature_of(OnHost(SlateOf(peer)));
    if (theirs != signature) return health.FailMismatch(0, signature, peer, theirs).IgnoreError();
    return health
        .Fail(absl::FailedPreconditionError(absl::StrCat(
            "ranks disagree about ", Describe(signature), ": ", place_of(rank_), ", but ",
            place_of(peer), "; NCCL_WIN_COLL_SYMMETRIC promises that these are equal")))
        .IgnoreError();
  }
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer == rank_ || !health.HasDeparted(peer)) continue;
    Flags& flags = OnHost(From(peer));
    const bool missing =
        phase != kLeaving && Acquire(phase == kMeeting ? &flags.posted : &flags.done) == 0;
    if ((missing || Acquire(&own.broken_by) == peer + uint64_t{1}) && still()) {
      return health.FailDeparted(0, signature, peer).IgnoreError();
    }
  }
}

void CopyEngines::Release() {
  Slate& own = OnHost(SlateOf(rank_));
  rccl::Release(&own.released, 1);
  const auto release = [&] {
    if (Acquire(&own.phase) == kIdle) return false;
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer != rank_) rccl::Release(&OnHost(SlateOf(peer)).broken_by, rank_ + 1);
    }
    rccl::Release(&own.broken_by, 0);
    monitor_.OpenGate();
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      rccl::Release(&OnHost(From(peer)).offset, Acquire(&own.offset));
      rccl::Release(&OnHost(From(peer)).posted, Acquire(&own.hash));
      rccl::Release(&OnHost(From(peer)).done, 1);
    }
    return true;
  };
  const absl::Time deadline = absl::Now() + kLongestRelease;
  for (bool follows = release(); follows && absl::Now() < deadline;) {
    absl::SleepFor(absl::Microseconds(20));
    follows = PollUntil(release, kFollowTime);
  }
}

}  // namespace rccl
