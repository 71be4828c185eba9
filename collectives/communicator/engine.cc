#include "collectives/communicator/engine.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/cpu_device.h"
#include "base/log.h"
#include "base/polling.h"
#include "base/status.h"
#include "collectives/communicator/agreement.h"
#include "collectives/communicator/locality.h"
#include "collectives/communicator/network_choice.h"
#include "topology/discovery.h"
#include "topology/host_key.h"
#include "topology/preferred_node.h"
#include "transport/socket/poller.h"

namespace rccl {
namespace {

// How soon kernels hear of a departure, and their reports are logged if nobody asks.
constexpr absl::Duration kMonitorInterval = absl::Milliseconds(100);

Card CardOf(const JoinRequest& request, const gpu::GpuDevice* gpu) {
  const Settings& settings = request.settings;
  Card card{.facts = {.bytes_per_peer = settings.buffer_bytes.value_or(0),
                      .host_memory = !settings.shm_disable,
                      .stripes = settings.sockets() > 1},
            .host_key = HostKey(settings.host_id)};
  Card::Facts& facts = card.facts;
  if (request.driver == nullptr) {
    const topology::CpuSet cpus = topology::AllowedCpus();
    const size_t digest = std::hash<std::string>()(topology::CpuList(cpus));
    facts.compute_units = cpus.size();
    std::memcpy(facts.uuid.data(), &digest, sizeof digest);
  }
  if (gpu == nullptr) return card;
  // Settings beat the config.
  facts.max_lanes =
      Budget::LanesFor(settings.min_ctas ? settings.min_ctas : request.config.min_ctas,
                       settings.max_ctas ? settings.max_ctas : request.config.max_ctas);
  facts.compute_units = gpu->properties().compute_units;
  facts.backend = gpu->backend();
  facts.may_share_gpu = settings.multi_rank_gpu;
  facts.virtual_memory = settings.virtual_memory && gpu->properties().virtual_memory;
  facts.peer_access = !settings.p2p_disable;
  facts.uuid = gpu->identity().uuid;
  gpu->identity().pci_bus_id.copy(facts.pci_bus_id.data(), facts.pci_bus_id.size());
  return card;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Engine>> Engine::Start(const JoinRequest& request, Meeting meet,
                                                      const WaitLimit& limit) {
  ASSIGN_OR_RETURN(std::shared_ptr<Runtime> runtime, Runtime::Acquire(request.settings));
  std::unique_ptr<Engine> self(new Engine(runtime, request.settings.destroy_timeout));

  // A rank whose GPU fails still joins, to tell the others.
  absl::StatusOr<std::shared_ptr<const LoadedKernels>> kernels = nullptr;
  if (request.driver != nullptr) kernels = runtime->KernelsOn(*request.driver, request.device);
  Card card = CardOf(request, kernels.ok() && *kernels ? (*kernels)->device.get() : nullptr);
  if (request.driver != nullptr) card.facts.backend = request.driver->backend();
  ASSIGN_OR_RETURN(self->team_, meet(runtime->control(), card.Encode()));
  Team& team = *self->team_;
  self->health_ = std::make_unique<Health>(team);
  // Mapping memory may wait for a kernel that needs a peer, so the peers must not wait for this
  // thread to tell them.
  const Cancellation::Hook hook(limit.cancellation,
                                [&] { team.Announce(limit.cancellation->cause()); });

  absl::Status status =
      kernels.ok() ? self->Connect(request, *std::move(kernels), limit) : kernels.status();
  if (!status.ok()) {
    // A cause of this rank's own, such as a want of memory, names no rank.
    team.Announce({status.code(),
                   absl::StrCat(status.message(), "; reported by ", team.Describe(team.rank()))});
    return status;
  }
  team.Observe(self->health_.get());
  Log(LogLevel::kInfo, absl::StrCat("rank ", team.rank(), " of ", team.size(), " is ready on ",
                                    Name(card.facts.backend), " device ", request.device,
                                    ", communicator ", absl::Hex(team.id())));
  return self;
}

absl::Status Engine::Connect(const JoinRequest& request,
                             std::shared_ptr<const LoadedKernels> kernels, const WaitLimit& limit) {
  std::vector<std::string_view> cards;
  cards.reserve(team_->size());
  for (int rank = 0; rank < team_->size(); ++rank) cards.push_back(team_->card(rank));
  ASSIGN_OR_RETURN(Agreement agreement,
                   Agreement::Reach(cards, [&](int rank) { return team_->Describe(rank); }));
  const DeviceIdentity device = kernels ? kernels->device->identity() : DeviceIdentity();
  ASSIGN_OR_RETURN(
      const int numa_node,
      ApplyTopology(request, team_->rank(), device, agreement.placement.host_count() > 1,
                    {&runtime_->progress(), &runtime_->sending()}));

  ledger_ = request.ledger.lock();
  if (ledger_ == nullptr) {
    ledger_ = std::make_shared<SharedLedger>(Ledger::Create(
        kernels ? std::shared_ptr<Device>(kernels->device) : MakeCpuDevice(), runtime_->reaper()));
  }
  NetChoice nets;
  const auto wire = [&]() -> absl::StatusOr<std::unique_ptr<Wiring>> {
    if (agreement.placement.host_count() > 1 && nets == nullptr) {
      ASSIGN_OR_RETURN(ChosenNetwork network, ChooseNetwork(request, *team_, device, limit));
      nets = std::move(network.nets);
      nic_speeds_ = network.speeds;
    }
    // The pumps' memory is pinned there, on this thread.
    const topology::PreferredNode preferred(numa_node);
    if (preferred.holds()) {
      Log(LogLevel::kInfo, absl::StrCat("rank ", team_->rank(), " prefers NUMA node ", numa_node,
                                        " for its pinned memory"));
    }
    return Wiring::Connect(*team_, *health_, ledger(), agreement.placement,
                           {agreement.budget, agreement.kinds, nets, request.settings.peer_timeout},
                           limit);
  };
  absl::StatusOr<std::unique_ptr<Wiring>> wired = wire();
  if (Arena::CannotShare(wired.status()) && agreement.placement.largest_host() > 1) {
    const std::string why(wired.status().message());
    agreement.PartRanks();
    // It is slow and changes the order of reductions, so one rank says so unasked.
    Log(team_->rank() == 0 ? LogLevel::kError : LogLevel::kWarn,
        absl::StrCat(why, "; all ranks use the network instead"));
    wired = wire();
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Wiring> wiring, std::move(wired));
  if (kernels == nullptr) {
    cpu_ = std::make_unique<CpuExecutor>(std::move(wiring), *health_);
  } else {
    ASSIGN_OR_RETURN(gpu_, GpuExecutor::Create(std::move(kernels), ledger(), std::move(wiring)));
    if (!gpu_->wiring().pumps.empty()) {
      ASSIGN_OR_RETURN(pumping_, Pumping::Start(gpu_->wiring(), *health_, runtime_->progress(),
                                                runtime_->sending()));
    }
    ASSIGN_OR_RETURN(polling_, runtime_->progress().Add([this] {
      gpu_->Poll(*health_);
      return kMonitorInterval;
    }));
  }
  watchdog_ =
      std::make_unique<Watchdog>(*team_, *health_, history_, runtime_->desk(), request.settings);
  ASSIGN_OR_RETURN(watching_, runtime_->progress().Add([this] { return Watch(); }));
  this->wiring().registry->Attach([this] {
    // In this order: work that was given up ends only after a failure.
    const bool idle = !(gpu_ != nullptr && gpu_->launching()) && Idle().value_or(true);
    if (health_->failure().cancelled()) return Registry::Work::kFailed;
    return idle ? Registry::Work::kDone : Registry::Work::kRunning;
  });
  return AgreeOnChoices(request, agreement.bus_ids, limit);
}

absl::Status Engine::AgreeOnChoices(const JoinRequest& request,
                                    std::span<const std::string> bus_ids, const WaitLimit& limit) {
  const Placement& placement = wiring().placement;
  const Settings& settings = request.settings;
  std::unique_ptr<Tuner> tuner =
      Tuner::Load(settings.tuner_plugin,
                  {team_->id(), placement,
                   request.driver != nullptr && request.driver->backend() == Backend::kHip,
                   request.plugin != nullptr ? request.plugin->plugin_file : std::nullopt});
  const std::optional<HostLinks> links = OwnLinks(request, bus_ids);
  // Otherwise the costs decide nothing, and finding them would slow init down.
  std::string own;
  if (placement.host_count() > 1 || tuner != nullptr || links) {
    ASSIGN_OR_RETURN(const topology::LinkCosts costs, OwnCosts(request));
    own = CostReport{costs, links}.Encode();
  }
  // No rank launches a kernel while another may still make a driver call that would wait for it.
  ASSIGN_OR_RETURN(const std::vector<std::string> all, team_->AllGather(own, limit));
  for (const std::string& bytes : all) {
    if (const std::optional<CostReport> report = CostReport::Decode(bytes, placement)) {
      costs_ ? costs_->Merge(*report) : void(costs_ = report);
    }
  }
  chooser_ = std::make_unique<Chooser>(ModelWith(costs_.value_or(CostReport())), settings,
                                       std::move(tuner));
  return absl::OkStatus();
}

// Rank 0 looks for all, since their files and what they see of the host may differ. Data that
// passes through host memory takes other ways than those between the GPUs.
std::optional<HostLinks> Engine::OwnLinks(const JoinRequest& request,
                                          std::span<const std::string> bus_ids) const {
  const Placement& placement = wiring().placement;
  if (team_->rank() != 0 || gpu_ == nullptr || !HostLinks::MayMatter(placement) ||
      arena().kind() == MemoryKind::kHost) {
    return std::nullopt;
  }
  const std::optional<topology::LinkMap> map = SurveyLinks(request, bus_ids);
  if (!map) return std::nullopt;
  Log(LogLevel::kInfo, "the GPUs share links, so large calls may go round a ring along those",
      Subsystem::kGraph);
  return HostLinks::Of(placement, *map);
}

absl::StatusOr<topology::LinkCosts> Engine::OwnCosts(const JoinRequest& request) const {
  ASSIGN_OR_RETURN(
      const topology::LinkCosts costs,
      SurveyCosts(request, gpu_ != nullptr ? gpu_->device().identity() : DeviceIdentity(),
                  static_cast<int>(wiring().neighbours().size())));
  return nic_speeds_ ? OverRdma(costs, *nic_speeds_) : costs;
}

CostModel Engine::ModelWith(const CostReport& report) const {
  const Wiring& own = wiring();
  return CostModel(own.placement, own.tree, own.geometry.spreads, own.geometry.capacity,
                   report.costs, report.links);
}

absl::StatusOr<CostModel> Engine::Model(const JoinRequest& request) const {
  if (costs_) return ModelWith(*costs_);
  ASSIGN_OR_RETURN(const topology::LinkCosts costs, OwnCosts(request));
  return ModelWith({costs});
}

Engine::~Engine() {
  watching_.reset();
  polling_.reset();
  pumping_.reset();
  chooser_.reset();
  if (gpu_ != nullptr) gpu_->Stop();
  if (gpu_ != nullptr || cpu_ != nullptr) {
    wiring().registry->Detach();
    if (wiring().landing != nullptr) wiring().landing->Stop();
    LogTally();
  }
  team_.reset();
  if (gpu_ != nullptr) {
    for (const std::unique_ptr<NetPump>& pump : gpu_->wiring().pumps) pump->HangUp();
    // Calls on copy engines need releasing as their streams get to them.
    auto stop = [gpu = std::move(gpu_)] {
      gpu->Stop();
      return true;
    };
    runtime_->reaper().FreeWhen(std::move(stop), patience_);
  }
  runtime_->ForgetServedIds();
}

void Engine::LogTally() const {
  if (!LogEnabled(LogLevel::kInfo)) return;
  const Tally tally = gpu_ != nullptr ? gpu_->tally() : cpu_->tally();
  Log(LogLevel::kInfo,
      absl::StrCat("communicator ", absl::Hex(team_->id()), ": rank ", team_->rank(), " ran ",
                   tally.direct_calls, " collectives and ", tally.direct_receives,
                   " receives in place, and ", tally.copy_engine_calls,
                   " collectives on copy engines"),
      Subsystem::kColl);
}

absl::Duration Engine::Watch() {
  const absl::Time now = SteadyNow();
  if (now < next_look_) return next_look_ - now;
  next_look_ = now + Watchdog::kLookInterval;
  const Waits waits = gpu_ != nullptr ? gpu_->monitor().TakeWaits() : cpu_->TakeWaits();
  if (gpu_ != nullptr && orphaned_) WatchOrphan(waits);
  const bool held = gpu_ != nullptr && waits.continued && health_->failure().cancelled() &&
                    health_->holds_streams();
  const Waits all = {.begun = exchange_begun_.exchange(false) || waits.begun,
                     .continued = exchanges_ > 0 || waits.continued};
  watchdog_->Look(now, all, held && !failure_told_);
  return Watchdog::kLookInterval;
}

// A kernel that is still behind other work on its stream waits for no peer, and has all the time.
void Engine::WatchOrphan(Waits waits) {
  const absl::Time now = absl::Now();
  if (waits.begun) waiting_since_ = absl::InfiniteFuture();
  if (!waits.continued) return;
  waiting_since_ = std::min(waiting_since_, now);
  if (now - waiting_since_ > orphan_patience_) GiveUp().IgnoreError();
}

absl::Status Engine::GiveUp() {
  return health_->Fail(absl::UnavailableError(absl::StrCat(
      team_->Describe(team_->rank()),
      " destroyed the communicator, and its unfinished work was stopped after it had waited ",
      absl::FormatDuration(orphan_patience_),
      " (RCCL_DESTROY_TIMEOUT) for a peer, so its results are undefined; ncclCommFinalize waits "
      "without a limit")));
}

absl::Status Engine::Failure() {
  if (gpu_ != nullptr) gpu_->Poll(*health_);
  return KnownFailure();
}

absl::Status Engine::KnownFailure() {
  absl::Status cause = health_->failure().cause();
  if (!cause.ok()) failure_told_ = true;
  return cause;
}

absl::StatusOr<bool> Engine::Idle() const {
  if (gpu_ != nullptr) return gpu_->Idle();
  return backlog_ == 0 && !cpu_claimed_.test();
}

void Engine::Abort() {
  health_->Abort();
  if (wiring().landing != nullptr) wiring().landing->Stop();
  // The destructor waits for kernels.
  if (gpu_ != nullptr) return gpu_->Stop();
  // Work that is behind another communicator's on its stream keeps this rank from leaving.
  if (!PollUntil([&] { return *Idle(); }, kTeardownPatience)) team_->Withdraw();
}

void Engine::Revoke() {
  health_->Revoke();
  Abort();
  const auto ended = [&] {
    gpu_->Stop();
    return Idle().value_or(true);
  };
  if (gpu_ != nullptr) PollUntil(ended, kTeardownPatience);
}

void Engine::Orphan() {
  orphaned_ = true;
  health_->ReleaseStreams();
}

}  // namespace rccl
