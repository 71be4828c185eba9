// One of the benchmark's processes: its device, and how it meets the others.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "benchmarks/life_cycle/lane.h"
#include "benchmarks/life_cycle/library.h"
#include "tools/perf/results.h"
#include "tools/perf/team.h"

namespace rccl::life_cycle {

// After an error the process must end without destroying it, as its lanes may be stuck.
class Rank {
 public:
  // Makes the GPU's context current for the rest of the process. `driver` is null on the CPU.
  // Borrows its arguments. Collective.
  static absl::StatusOr<Rank> Create(perf::Team& team, const Library& library, gpu::Driver* driver,
                                     int timeout_seconds);

  perf::Team& team() const { return team_; }
  const Library& library() const { return library_; }
  gpu::Driver* driver() const { return driver_; }

  // "8 cuda ranks sharing a GPU: NVIDIA H100 (sm_90)"
  std::string Describe() const;
  // How many of the first `ranks` ranks use this rank's GPU.
  int SharersAmong(int ranks) const;

  // Names what the rank does next, and gives it the whole timeout.
  void BeginStep(std::string step);
  const std::string& step() const { return step_; }

  // The rank owns the lane.
  absl::StatusOr<Lane*> AddLane(LaneShape shape = {});

  // Rank 0 makes an id and all get it. Collective.
  absl::StatusOr<ncclUniqueId> ShareId();
  // A blocking communicator of the first `ranks` ranks; null on the others. Collective.
  absl::StatusOr<ncclComm_t> Connect(int ranks);
  absl::StatusOr<ncclComm_t> Connect() { return Connect(team_.size()); }
  // The same, after `lane` has exercised it.
  absl::StatusOr<ncclComm_t> ConnectAndUse(Lane& lane, int ranks);
  absl::StatusOr<ncclComm_t> ConnectAndUse(Lane& lane) { return ConnectAndUse(lane, team_.size()); }
  // Once all ranks are here. `comm` may be null.
  absl::Status Destroy(ncclComm_t comm);

 private:
  Rank(perf::Team& team, const Library& library, gpu::Driver* driver, int timeout_seconds)
      : team_(team), library_(library), driver_(driver), timeout_seconds_(timeout_seconds) {}

  perf::Team& team_;
  const Library& library_;
  gpu::Driver* driver_;
  int timeout_seconds_;
  perf::Setup setup_;
  std::string step_;
  std::vector<std::unique_ptr<Lane>> lanes_;
};

}  // namespace rccl::life_cycle
