// Finds out what this machine is.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "topology/machine.h"
#include "topology/nvml.h"

namespace rccl::topology {

struct Sources {
  std::string root{};  // What stands for "/". hwloc does not heed it.
  std::vector<std::string> hwloc_names = {"libhwloc.so.15"};
  gpu::Driver* driver = nullptr;
  // Asked only with a CUDA driver.
  absl::StatusOr<Nvml> (*open_nvml)() = Nvml::Open;
  // A network's own list, such as a plugin's, in place of what Linux lists.
  std::optional<std::vector<Nic>> nics{};
};

struct Survey {
  Machine machine;
  std::vector<std::string> notes;  // Lines for the log: what was missing, and which file was read.
};

// Never fails: what cannot be found out stays unknown. Leaves the thread's affinity alone.
Survey Discover(const Sources& sources);

// `found` under the topology file at `path` (NCCL_TOPO_FILE); if that is empty, under the one that
// a hypervisor has left in `root`, if any.
absl::StatusOr<Survey> ApplyFile(Survey found, std::string path, const std::string& root = "");

// The CPUs that the calling thread may run on.
CpuSet AllowedCpus();

// Binds the calling thread.
absl::Status RunOn(const CpuSet& cpus);

}  // namespace rccl::topology
