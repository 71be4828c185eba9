// The parts of the end-to-end suite. Each adds the jobs that suit `options`.
//
// Starting processes on a GPU takes seconds, so there are few jobs, and each checks much.
#pragma once

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "tests/harness/calls.h"
#include "tests/harness/job.h"
#include "tests/harness/rank.h"
#include "tests/harness/report.h"

namespace rccl::test {

void AddArgumentJobs(const Options& options, std::vector<Job>& jobs);
void AddChaosJobs(const Options& options, std::vector<Job>& jobs);
void AddCollectiveJobs(const Options& options, std::vector<Job>& jobs);
void AddCommIdJobs(const Options& options, std::vector<Job>& jobs);
void AddCopyEngineJobs(const Options& options, std::vector<Job>& jobs);
void AddFabricJobs(const Options& options, std::vector<Job>& jobs);
void AddFailureJobs(const Options& options, std::vector<Job>& jobs);
void AddGroupJobs(const Options& options, std::vector<Job>& jobs);
void AddHipJobs(const Options& options, std::vector<Job>& jobs);
void AddHostStreamJobs(const Options& options, std::vector<Job>& jobs);
void AddKernelJobs(const Options& options, std::vector<Job>& jobs);
void AddLikeCallJobs(const Options& options, std::vector<Job>& jobs);
void AddLinkJobs(const Options& options, std::vector<Job>& jobs);
void AddLongGroupJobs(const Options& options, std::vector<Job>& jobs);
void AddMessageJobs(const Options& options, std::vector<Job>& jobs);
void AddNetworkJobs(const Options& options, std::vector<Job>& jobs);
void AddOneSidedJobs(const Options& options, std::vector<Job>& jobs);
void AddOptionJobs(const Options& options, std::vector<Job>& jobs);
void AddProcessJobs(const Options& options, std::vector<Job>& jobs);
void AddScheduleJobs(const Options& options, std::vector<Job>& jobs);
void AddShortageJobs(const Options& options, std::vector<Job>& jobs);
void AddStreamJobs(const Options& options, std::vector<Job>& jobs);
void AddSuspendJobs(const Options& options, std::vector<Job>& jobs);
void AddWatchJobs(const Options& options, std::vector<Job>& jobs);
void AddWindowJobs(const Options& options, std::vector<Job>& jobs);
void AddWindowFailureJobs(const Options& options, std::vector<Job>& jobs);

// Replays graphs with new data, among eager calls. For GPUs.
void CheckGraphs(Rank& rank, const Member& member, CallMaker& maker);

// What GPU streams and host streams have in common. For an asynchronous device.
void CheckStreamOrder(Rank& rank, const Member& member, CallMaker& maker);

// Collective. Follows a call that returned `returned` and must fail. A CPU rank says so at once; a
// GPU rank says so later, and holds its stream. A rank that `may_finish` needs nothing that went
// wrong, and only has to hear of it. Aborts the communicator.
void ExpectFailure(Rank& rank, ncclComm_t comm, ncclResult_t returned, ncclResult_t expected,
                   std::initializer_list<std::string_view> phrases, bool may_finish = false,
                   Where where = Where::current());

// `name` is "Suite.Behaviour"; the job's has its shape too.
inline Job MakeJob(std::string_view name, std::function<void(Rank&)> body, int rank_count,
                   Launch launch) {
  return {absl::StrCat(name, "/", rank_count, launch == Launch::kThreads ? "Threads" : "Processes"),
          std::move(body), rank_count, launch};
}

// A job of processes on several hosts; see Job::hosts.
inline Job MakeHostsJob(std::string_view name, std::function<void(Rank&)> body,
                        std::vector<int> hosts) {
  Job job = MakeJob(name, std::move(body), static_cast<int>(hosts.size()), Launch::kProcesses);
  job.hosts = std::move(hosts);
  return job;
}

inline bool LaunchesProcesses(const Options& options) {
  return absl::c_linear_search(options.launches, Launch::kProcesses);
}

inline CallMaker MakerFor(const Rank& rank) {
  return {rank.seed(), rank.count(), rank.max_bytes(), rank.options().thinning};
}

}  // namespace rccl::test
