// Runs a job in child processes, so that the caller never touches a GPU runtime or the library.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/harness/job.h"

namespace rccl::test {

struct Outcome {
  std::vector<std::string> failures;
  std::string missing_hardware;  // Why the job could not run, if so.
};

// A job fails if a rank reports a failure, a child crashes or exits with an error (as a sanitizer
// makes it), or no rank begins a step for `options.patience`. No child outlives the call, or the
// caller, who must have no other thread.
Outcome RunJob(const Options& options, const Job& job);

// The same for ranks that another program starts, each of which calls JoinJob. `command` gives that
// program and its arguments. Its parameter is a folder that lasts as long as the job, and that is
// the program's HOME and TMPDIR.
Outcome RunJobThrough(const Options& options, const Job& job,
                      const std::function<std::vector<std::string>(const std::string&)>& command);
[[noreturn]] void JoinJob(const Options& options, const Job& job, int rank);

}  // namespace rccl::test
