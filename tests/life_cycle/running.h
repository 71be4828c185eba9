// Turns a case into a job: how its ranks start and meet, and what they may leave behind.
#pragma once

#include <string>
#include <vector>

#include "tests/harness/job.h"
#include "tests/harness/launcher.h"
#include "tests/life_cycle/cases.h"

namespace rccl::test {

// `rank_command` is what `mpirun` is to run, if the case needs it. It must lead to RunMpiRank.
Outcome RunCase(const Options& options, const Case& chosen, const std::string& mpirun,
                const std::vector<std::string>& rank_command);

[[noreturn]] void RunMpiRank(const Options& options, const Case& chosen);

}  // namespace rccl::test
