// What a rank runs on once it has joined: its team, its health and its executor.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/turns.h"
#include "collectives/call/health.h"
#include "collectives/choice/chooser.h"
#include "collectives/communicator/cost_report.h"
#include "collectives/communicator/join_request.h"
#include "collectives/communicator/pumping.h"
#include "collectives/communicator/runtime.h"
#include "collectives/cpu/cpu_executor.h"
#include "collectives/gpu/gpu_executor.h"
#include "collectives/watch/call_history.h"
#include "collectives/watch/trace.h"
#include "collectives/watch/watchdog.h"

namespace rccl {

// How long any one step of ending a communicator waits for the rank's own work or memory, which a
// stuck kernel of anybody's may hold up. No function takes more than two.
inline constexpr absl::Duration kTeardownPatience = absl::Milliseconds(400);

// Engines alone own this, so its use count tells whether a ledger is shared. Blocks that wait to be
// freed own the ledger itself.
struct SharedLedger {
  std::shared_ptr<Ledger> ledger;
};

// Thread-safe, except that calls on a CPU rank need its Claim. Destroying it needs no peer and
// returns promptly: unfinished kernels are stopped, and their memory is freed in the background.
class Engine {
 public:
  // Forms the team, in which this rank has `card`.
  using Meeting = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Team>>(ControlPlane& plane,
                                                                          std::string_view card)>;

  // Collective.
  static absl::StatusOr<std::unique_ptr<Engine>> Start(const JoinRequest& request, Meeting meet,
                                                       const WaitLimit& limit);
  ~Engine();

  Team& team() const { return *team_; }
  Health& health() const { return *health_; }
  CallHistory& history() { return history_; }
  bool traces() const { return runtime_->trace() != nullptr; }
  Trace::Slice TraceLastBatch() const {
    if (!traces()) return {};
    return {runtime_->trace(), history_, team_->id(), team_->rank()};
  }
  Reaper& reaper() const { return runtime_->reaper(); }
  // Exactly one is not null.
  CpuExecutor* cpu() const { return cpu_.get(); }
  GpuExecutor* gpu() const { return gpu_.get(); }
  const Wiring& wiring() const { return gpu_ != nullptr ? gpu_->wiring() : cpu_->wiring(); }
  const Chooser& chooser() const { return *chooser_; }
  // For estimates. `request` is the one that it started with.
  absl::StatusOr<CostModel> Model(const JoinRequest& request) const;
  Arena& arena() const { return gpu_ != nullptr ? gpu_->arena() : cpu_->arena(); }
  Ledger& ledger() const { return *ledger_->ledger; }
  bool shares_ledger() const { return ledger_.use_count() > 1; }
  const std::shared_ptr<SharedLedger>& ledger_for_child() const { return ledger_; }

  struct Releaser {
    void operator()(std::atomic_flag* flag) const { flag->clear(std::memory_order_release); }
  };
  using Claim = std::unique_ptr<std::atomic_flag, Releaser>;
  // The right to use cpu(). Refused while another thread has it.
  absl::StatusOr<Claim> ClaimCpu() {
    // Pairs with the Releaser of the last thread that used the executor. Sequentially consistent:
    // either Abort sees the claim, or the claimant sees the failure.
    if (!cpu_claimed_.test_and_set()) return Claim(&cpu_claimed_);
    return absl::FailedPreconditionError("another thread is in a call on this communicator");
  }
  // Orders a CPU rank's batches.
  Turns& turns() { return turns_; }
  // How many of them host streams still have.
  std::atomic<int>& backlog() { return backlog_; }

  // The first failure, if any, for telling the application.
  absl::Status Failure();
  // The same without a look at the GPU's reports.
  absl::Status KnownFailure();
  // Runs `exchange`, which waits for all ranks on the control plane, under the watchdog's eye.
  template <typename Exchange>
  auto Watched(const Exchange& exchange) {
    exchange_begun_ = true;
    ++exchanges_;
    const absl::Cleanup over = [this] { --exchanges_; };
    return exchange();
  }
  // Whether all work issued so far has ended.
  absl::StatusOr<bool> Idle() const;

  // Ends all waits and kernels; after a revoke peers know that. Waits briefly for the work to end.
  void Abort();
  void Revoke();
  // The application has let go, so nobody will end a stuck operation: that now happens after a
  // failure, and once it has waited `orphan_patience` for a peer.
  void Orphan();
  bool orphaned() const { return orphaned_; }
  absl::Duration orphan_patience() const { return orphan_patience_; }
  // Fails an orphan that has waited too long.
  absl::Status GiveUp();
  // For an engine whose last owner may be the reaper.
  void FreeWithoutWaiting() { patience_ = absl::ZeroDuration(); }

 private:
  Engine(std::shared_ptr<Runtime> runtime, absl::Duration orphan_patience)
      : runtime_(std::move(runtime)), orphan_patience_(orphan_patience) {}

  absl::Status Connect(const JoinRequest& request, std::shared_ptr<const LoadedKernels> kernels,
                       const WaitLimit& limit);
  absl::Status AgreeOnChoices(const JoinRequest& request, std::span<const std::string> bus_ids,
                              const WaitLimit& limit);
  std::optional<HostLinks> OwnLinks(const JoinRequest& request,
                                    std::span<const std::string> bus_ids) const;
  absl::StatusOr<topology::LinkCosts> OwnCosts(const JoinRequest& request) const;
  CostModel ModelWith(const CostReport& report) const;
  absl::Duration Watch();
  void WatchOrphan(Waits waits);
  void LogTally() const;

  const std::shared_ptr<Runtime> runtime_;
  const absl::Duration orphan_patience_;
  std::unique_ptr<Health> health_;
  CallHistory history_;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Team> team_;
  std::shared_ptr<SharedLedger> ledger_;
  std::unique_ptr<CpuExecutor> cpu_;
  std::unique_ptr<GpuExecutor> gpu_;
  std::optional<topology::NicSpeeds> nic_speeds_;
  std::optional<CostReport> costs_;  // All ranks' merged, if any looked.
  std::unique_ptr<Chooser> chooser_;
  std::atomic_flag cpu_claimed_;
  Turns turns_;
  std::atomic<int> backlog_ = 0;
  std::atomic<bool> orphaned_ = false;
  std::atomic<bool> failure_told_ = false;
  std::atomic<bool> exchange_begun_ = false;
  std::atomic<int> exchanges_ = 0;
  absl::Duration patience_ = kTeardownPatience;
  // The progress thread's.
  absl::Time waiting_since_ = absl::InfiniteFuture();
  absl::Time next_look_ = absl::InfinitePast();
  std::unique_ptr<Pumping> pumping_;
  ProgressThread::Registration polling_;
  ProgressThread::Registration watching_;
};

}  // namespace rccl
