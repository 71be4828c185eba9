// What the library would do for one collective of a job, and how long that takes by its model.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/settings.h"
#include "tools/info/table.h"
#include "topology/machine.h"

namespace rccl::info {

// `flags` has values by names such as "--hosts". All hosts are like `machine`. A bad flag is
// kInvalidArgument.
absl::StatusOr<std::vector<Table>> PlanTables(const std::map<std::string, std::string>& flags,
                                              const topology::Machine& machine,
                                              const Settings& settings);

}  // namespace rccl::info
