#include "benchmarks/life_cycle/rank.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "benchmarks/life_cycle/watchdog.h"
#include "tools/perf/roster.h"

namespace rccl::life_cycle {

absl::StatusOr<Rank> Rank::Create(perf::Team& team, const Library& library, gpu::Driver* driver,
                                  int timeout_seconds) {
  Rank rank(team, library, driver, timeout_seconds);
  ASSIGN_OR_RETURN(rank.setup_, perf::TakeRoster(team, driver));
  if (driver != nullptr) {
    ASSIGN_OR_RETURN(const gpu::Context context,
                     driver->RetainContext(rank.setup_.ranks[team.rank()].device));
    RETURN_IF_ERROR(driver->SwapContext(context).status());
  }
  return rank;
}

std::string Rank::Describe() const {
  const perf::RankInfo& info = setup_.ranks[team_.rank()];
  return absl::StrCat(
      team_.size(), " ", Name(setup_.backend), " ranks", setup_.shares_gpu ? " sharing a GPU" : "",
      ": ",
      driver_ != nullptr ? info.device_name : absl::StrCat(info.cpu_model, ", CPUs ", info.cpus));
}

int Rank::SharersAmong(int ranks) const {
  return static_cast<int>(std::ranges::count(std::span(setup_.ranks).first(ranks),
                                             setup_.ranks[team_.rank()].device,
                                             &perf::RankInfo::device));
}

void Rank::BeginStep(std::string step) {
  step_ = std::move(step);
  // Rank 0 goes first, so that one process tells.
  Watch(step_, timeout_seconds_ + (team_.rank() == 0 ? 0 : 2));
}

absl::StatusOr<Lane*> Rank::AddLane(LaneShape shape) {
  ASSIGN_OR_RETURN(lanes_.emplace_back(), Lane::Create(library_, driver_, team_.size(), shape));
  return lanes_.back().get();
}

absl::StatusOr<ncclUniqueId> Rank::ShareId() {
  ncclUniqueId id = {};
  if (team_.rank() == 0) {
    RETURN_IF_ERROR(library_.Check(library_.get_unique_id(&id), "ncclGetUniqueId"));
  }
  return team_.Gather<ncclUniqueId>({&id, 1}).front();
}

absl::StatusOr<ncclComm_t> Rank::Connect(int ranks) {
  ASSIGN_OR_RETURN(const ncclUniqueId id, ShareId());
  ncclComm_t comm = nullptr;
  if (team_.rank() >= ranks) return comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  RETURN_IF_ERROR(library_.Check(library_.init(&comm, ranks, id, team_.rank(), &config),
                                 "ncclCommInitRankConfig"));
  return comm;
}

absl::StatusOr<ncclComm_t> Rank::ConnectAndUse(Lane& lane, int ranks) {
  ASSIGN_OR_RETURN(ncclComm_t comm, Connect(ranks));
  team_.Barrier();
  if (comm != nullptr) RETURN_IF_ERROR(lane.Exercise(comm));
  team_.Barrier();
  return comm;
}

absl::Status Rank::Destroy(ncclComm_t comm) {
  team_.Barrier();
  return library_.Check(library_.destroy(comm), "ncclCommDestroy");
}

}  // namespace rccl::life_cycle
