#include "collectives/communicator/group.h"

#include <algorithm>
#include <new>
#include <tuple>
#include <utility>

#include "base/status.h"
#include "collectives/communicator/cpu_batch.h"
#include "collectives/communicator/gpu_batch.h"
#include "collectives/watch/trace.h"

namespace rccl {
namespace {

// For the steps whose memory grows with the group. It must end in order whatever becomes of them,
// or its calls would run with the next.
template <typename Step>
absl::Status Guarded(const Step& step) {
  try {
    return step();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("no memory for the group's calls");
  }
}

}  // namespace

absl::Status Group::Submit(std::shared_ptr<Communicator>&& communicator, Call& call,
                           std::shared_ptr<HostStream>&& stream) {
  RETURN_IF_ERROR(communicator->CheckUsable());
  if (call.empty()) return absl::OkStatus();
  Engine& engine = communicator->engine();
  if (IsCollective(call.collective)) engine.chooser().Choose(call);
  if (depth_ > 0) return Add(std::move(communicator), call, std::move(stream));

  // A lone collective of one pass needs no batch, and so allocates nothing.
  if (IsCollective(call.collective) && call.method.passes == 1) {
    const auto note = [&] {
      engine.history().BeginBatch();
      engine.history().Add(call);
      return engine.TraceLastBatch();
    };
    if (engine.gpu() != nullptr) {
      const Trace::Slice slice = note();
      return engine.gpu()->Launch(call, static_cast<gpu::Stream>(call.stream));
    }
    if (stream == nullptr && engine.backlog() == 0) {
      ASSIGN_OR_RETURN(const Engine::Claim claim, engine.ClaimCpu());
      const Trace::Slice slice = note();
      return engine.cpu()->Run(call);
    }
  }
  Start();
  Fail(Guarded([&] { return Add(std::move(communicator), call, std::move(stream)); }));
  return End().status();
}

absl::Status Group::Admit(bool blocking) {
  if (blocking_.value_or(blocking) != blocking) {
    return absl::InvalidArgumentError(
        "a group cannot have both blocking and non-blocking communicators");
  }
  blocking_ = blocking;
  return absl::OkStatus();
}

absl::Status Group::Add(std::shared_ptr<Communicator>&& communicator, const Call& call,
                        std::shared_ptr<HostStream>&& stream) {
  RETURN_IF_ERROR(Admit(communicator->blocking()));
  if (stream != nullptr && std::ranges::count(host_streams_, stream) == 0) {
    host_streams_.push_back(std::move(stream));
  }
  ShareExchange();
  for (Share& share : shares()) {
    if (share.communicator == communicator) return share.Add(call);
  }
  Share& added = NextShare();
  ++share_count_;
  added.communicator = std::move(communicator);
  return added.Add(call);
}

Share& Group::NextShare() {
  return share_count_ == shares_.size() ? shares_.emplace_back() : shares_[share_count_];
}

void Group::ShareExchange() {
  if (exchanger() == nullptr) return;
  exchange_.CopyTo(NextShare());
  ++share_count_;
  exchange_.Clear();
}

void Group::DropShares() {
  exchange_.Clear();
  host_streams_.clear();
  if (std::exchange(share_count_, 0) == 0) return;
  shares_.erase(shares_.begin() + 1, shares_.end());
  shares_.front().Clear();
}

absl::StatusOr<Completion> Group::Make(Making making) {
  makings_.push_back(std::move(making));
  Start();
  const absl::Status admitted = Admit(makings_.back().blocking());
  Fail(admitted);
  absl::StatusOr<Completion> ended = End();
  RETURN_IF_ERROR(admitted);
  return ended;
}

absl::StatusOr<Completion> Group::Attend(Errand errand) {
  errands_.push_back(std::move(errand));
  Start();
  return End();
}

bool Group::Makes(const Communicator& communicator) const {
  return std::ranges::any_of(
      makings_, [&](const Making& making) { return making.child.get() == &communicator; });
}

absl::StatusOr<Completion> Group::AfterCalls(Action action) {
  if (has_calls() || !errands_.empty()) {
    after_calls_.push_back(std::move(action));
    return Completion::kDone;
  }
  absl::StatusOr<Completion> result = std::move(action)();
  if (depth_ == 0 || !result.ok()) return result;
  in_progress_ |= *result == Completion::kInProgress;
  return Completion::kDone;
}

absl::StatusOr<Completion> Group::End() {
  if (depth_ == 0) return absl::FailedPreconditionError("no group was started");
  if (--depth_ > 0) return Completion::kDone;
  blocking_.reset();
  absl::Status status = std::exchange(failure_, {});
  if (makings_.empty()) {
    const auto run = [&] {
      return exchanger() != nullptr ? RunShortExchange(exchange_, NextShare()) : RunShares();
    };
    if (status.ok()) status = Guarded(run);
  } else if (has_calls()) {
    status.Update(
        absl::FailedPreconditionError("a group cannot both make communicators and communicate"));
  }
  DropShares();
  if (status.ok() && makings_.empty() && errands_.empty() && after_calls_.empty() &&
      !in_progress_) {
    return Completion::kDone;
  }
  return RunTheRest(std::move(status));
}

absl::StatusOr<Completion> Group::RunTheRest(absl::Status status) {
  bool in_progress = std::exchange(in_progress_, false);
  const auto note = [&](const absl::StatusOr<Completion>& result) {
    status.Update(result.status());
    in_progress |= result.value_or(Completion::kDone) == Completion::kInProgress;
  };
  if (!makings_.empty()) {
    std::vector<Making> makings = std::exchange(makings_, {});
    if (status.ok()) {
      note(MakeAll(std::move(makings)));
    } else {
      RetractAll(makings, status);
    }
  }
  if (std::vector<Errand> errands = std::exchange(errands_, {}); status.ok() && !errands.empty()) {
    status = RunErrands(std::move(errands));
  }
  for (Action& action : std::exchange(after_calls_, {})) note(std::move(action)());
  RETURN_IF_ERROR(status);
  return in_progress ? Completion::kInProgress : Completion::kDone;
}

absl::StatusOr<Completion> Group::Simulate(std::optional<double>& microseconds) {
  if (depth_ != 1) return End();
  Fail(Guarded([&] {
    ShareExchange();
    return absl::OkStatus();
  }));
  // Communicators run side by side.
  double longest = 0;
  for (Share& share : shares()) {
    Fail(share.Seal());
    const absl::StatusOr<double> time = share.Microseconds();
    Fail(time.status());
    longest = std::max(longest, time.value_or(0));
  }
  DropShares();
  if (failure_.ok()) microseconds = longest;
  return End();
}

absl::Status Group::RunShares() {
  const std::span<Share> shares = this->shares();
  for (Share& share : shares) RETURN_IF_ERROR(share.Seal());
  std::vector<Trace::Slice> slices;
  for (const Share& share : shares) {
    share.NoteInHistory();
    if (share.engine().traces()) slices.push_back(share.engine().TraceLastBatch());
  }
  const auto on_cpu = [](const Share& share) { return share.engine().cpu() != nullptr; };
  // Ranks that group the same communicators launch them in the same order, however they listed
  // them.
  std::ranges::sort(shares, {}, [&](const Share& share) {
    return std::tuple(on_cpu(share), share.communicator->id(), share.communicator->rank());
  });
  const auto first_on_cpu = std::ranges::find_if(shares, on_cpu);
  if (first_on_cpu != shares.begin()) {
    RETURN_IF_ERROR(LaunchOnGpus({shares.begin(), first_on_cpu}));
  }
  if (first_on_cpu == shares.end()) return absl::OkStatus();
  return RunOnCpu({first_on_cpu, shares.end()}, host_streams_);
}

}  // namespace rccl
