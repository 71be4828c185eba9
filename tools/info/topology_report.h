// A machine, and what the topology layer decides for it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/info/table.h"
#include "topology/machine.h"
#include "topology/nics.h"

namespace rccl::info {

struct Findings {
  // `allowed_cpus` is nothing if the progress thread may run anywhere. Settings say what fuses.
  static absl::StatusOr<Findings> Of(topology::Machine machine, std::vector<std::string> notes,
                                     std::optional<topology::CpuSet> allowed_cpus);

  topology::Machine machine;
  std::vector<std::string> notes;
  std::optional<topology::CpuSet> allowed_cpus;
  std::vector<topology::FusedNic> nics;
  std::vector<topology::Place> places;     // Where ranks can be.
  std::vector<topology::NicShare> shares;  // For each of those.
};

// With `for_people` the paths are a matrix, else a list.
std::vector<Table> Tables(const Findings& findings, bool for_people);

// A bus id, or "node 1".
std::string NameOf(const topology::Place& place);

// "GPU", "NIC", "switch" or "".
const char* RoleOf(const topology::Machine& machine, const topology::BusId& id);

}  // namespace rccl::info
