// What all ranks of a team conclude together.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "transport/control/team.h"

namespace rccl {

// An all-gather in which ranks that are at different `steps` get kFailedPrecondition. A step is
// named for people to read.
absl::StatusOr<std::vector<std::string>> GatherAt(Team& team, std::string_view step,
                                                  std::string_view bytes, const WaitLimit& limit);

// Makes `outcome` the gravest of all ranks' outcomes, with that rank's name. The result is the
// team's own error.
absl::Status AgreeOn(Team& team, std::string_view step, const WaitLimit& limit,
                     absl::Status& outcome);

}  // namespace rccl
