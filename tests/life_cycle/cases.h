// The suite's cases.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "tests/harness/job.h"
#include "tests/life_cycle/participant.h"

namespace rccl::test {

struct Case {
  std::function<void(Participant&)> body;
  Job job;  // All but its body.
  // mpirun starts the ranks, and they meet through MPI.
  bool under_mpi = false;
  // Each process must end with no more descriptors and threads than it began with.
  bool leaves_nothing = false;
};

// By default the ranks are forked processes, and leave nothing.
inline Case& AddCase(std::vector<Case>& cases, std::string name, int rank_count,
                     std::function<void(Participant&)> body) {
  return cases.emplace_back(Case{.body = std::move(body),
                                 .job = {.name = std::move(name),
                                         .body = {},
                                         .rank_count = rank_count,
                                         .launch = Launch::kProcesses},
                                 .leaves_nothing = true});
}

void AddRevokeCases(const Options& options, std::vector<Case>& cases);
void AddDeviceCases(const Options& options, std::vector<Case>& cases);
void AddMakingCases(std::vector<Case>& cases);
void AddFamilyCases(std::vector<Case>& cases);
void AddTeardownCases(const Options& options, std::vector<Case>& cases);
void AddRandomCases(const Options& options, int steps, std::vector<Case>& cases);

}  // namespace rccl::test
