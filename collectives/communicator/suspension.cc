#include "collectives/communicator/suspension.h"

#include "absl/cleanup/cleanup.h"
#include "base/polling.h"
#include "base/status.h"
#include "transport/control/consensus.h"

namespace rccl {
namespace {

absl::Status AwaitIdle(Engine& engine, const WaitLimit& limit) {
  absl::StatusOr<bool> idle;
  const auto over = [&] {
    idle = engine.Idle();
    if (absl::Status status = limit.Check(); !status.ok()) idle = std::move(status);
    return idle.value_or(true);
  };
  PollUntil(over, absl::InfiniteDuration());
  return absl::IsDeadlineExceeded(idle.status())
             ? WithContext(idle.status(), "waiting for earlier work")
             : idle.status();
}

absl::Status TellKernels(Engine& engine, bool suspended) {
  return engine.gpu() == nullptr ? absl::OkStatus() : engine.gpu()->SetSuspended(suspended);
}

}  // namespace

absl::Status Suspension::Suspend(Engine& engine, const WaitLimit& limit, absl::Status& refusal) {
  if (suspended()) {
    refusal = absl::FailedPreconditionError("the communicator is suspended already");
    return absl::OkStatus();
  }
  state_ = State::kDraining;
  const absl::Cleanup unless_suspended = [this] {
    if (!suspended()) state_ = State::kActive;
  };
  if (engine.shares_ledger()) {
    refusal = absl::FailedPreconditionError(
        "its memory is shared with another communicator through splitShare or shrinkShare");
  } else {
    RETURN_IF_ERROR(AwaitIdle(engine, limit));
  }
  // Also: no peer will write here any more.
  RETURN_IF_ERROR(AgreeOn(engine.team(), "ncclCommSuspend", limit, refusal));
  if (!refusal.ok()) return absl::OkStatus();

  RETURN_IF_ERROR(TellKernels(engine, true));
  state_ = State::kSuspended;
  RETURN_IF_ERROR(engine.arena().Release(engine.team(), limit, refusal));
  if (refusal.ok()) return absl::OkStatus();
  absl::Status unresumed;
  RETURN_IF_ERROR(Resume(engine, limit, unresumed));
  return unresumed;
}

absl::Status Suspension::Resume(Engine& engine, const WaitLimit& limit, absl::Status& refusal) {
  if (!suspended()) {
    refusal = absl::FailedPreconditionError("the communicator is not suspended");
    return absl::OkStatus();
  }
  // A graph that was launched by mistake may still be on its way.
  RETURN_IF_ERROR(AwaitIdle(engine, limit));
  RETURN_IF_ERROR(engine.Failure());
  RETURN_IF_ERROR(AgreeOn(engine.team(), "ncclCommResume", limit, refusal));
  RETURN_IF_ERROR(engine.arena().Restore(engine.team(), limit, refusal));
  if (!refusal.ok()) return absl::OkStatus();
  RETURN_IF_ERROR(TellKernels(engine, false));
  // As at init: no rank launches a kernel while another may make a driver call that would wait for
  // it.
  RETURN_IF_ERROR(AgreeOn(engine.team(), "ncclCommResume", limit, refusal));
  state_ = State::kActive;
  return absl::OkStatus();
}

}  // namespace rccl
