// The end-to-end suite: the C API against an independent reference, on any back end. Each test is a
// job of forked ranks. GoogleTest's flags choose among them.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "gtest/gtest.h"
#include "tests/harness/board.h"
#include "tests/harness/launcher.h"
#include "tests/harness/network.h"
#include "tests/suites.h"

using Words = std::vector<std::string>;

ABSL_FLAG(std::string, backend, "cpu",
          "cpu, fake (a simulated CUDA GPU), fake64 (a simulated gfx942 and HIP) or gpu");
ABSL_FLAG(Words, ranks, Words({"1", "2", "3", "8"}), "Rank counts that are checked thoroughly");
ABSL_FLAG(std::optional<Words>, many_ranks, std::nullopt,
          "Rank counts that are checked briefly; by default 11,17,64, but none on a real GPU");
ABSL_FLAG(std::optional<Words>, launch, std::nullopt,
          "threads, processes or both; by default both, but threads under ThreadSanitizer");
ABSL_FLAG(std::string, network, "pretended",
          "What hosts are made of: pretended, or namespaces with ipv4, ipv6 or cluttered. With "
          "those, only the jobs that have hosts run");
ABSL_FLAG(std::string, fabric, "tcp",
          "What carries data between hosts: tcp, plugin (./librccl-net.so) or rxe (within "
          "./dev guest). With the last two, only the jobs that have hosts run");
ABSL_FLAG(uint64_t, seed, 1, "Decides all data, shapes and delays");
ABSL_FLAG(int, thinning, 0,
          "Each job runs one in so many of its calls; 0 suits the back end and the build");
ABSL_FLAG(uint64_t, max_bytes, 0,
          "The largest buffer, from 256 KiB to 1 GiB; 0 suits the back end and the build");
ABSL_FLAG(int, scenarios, 12, "How many jobs of the suite Chaos there are");
ABSL_FLAG(absl::Duration, patience, absl::Seconds(90),
          "A job fails if none of its ranks makes progress for so long");

namespace rccl::test {
namespace {

constexpr bool kThreadSanitizer = __has_feature(thread_sanitizer);
constexpr bool kSanitized = kThreadSanitizer || __has_feature(address_sanitizer);

absl::StatusOr<std::vector<int>> ParseRankCounts(const Words& words) {
  std::vector<int> counts;
  for (const std::string& word : words) {
    int count = 0;
    if (!absl::SimpleAtoi(word, &count) || count < 1 || count > kMaxRanks) {
      return absl::InvalidArgumentError(
          absl::StrCat("\"", word, "\" is not a rank count from 1 to ", kMaxRanks));
    }
    counts.push_back(count);
  }
  return counts;
}

absl::StatusOr<Options> ReadOptions() {
  Options options;
  const Words backends = {"cpu", "fake", "fake64", "gpu"};
  const auto backend = std::ranges::find(backends, absl::GetFlag(FLAGS_backend));
  if (backend == backends.end()) {
    return absl::InvalidArgumentError("--backend takes cpu, fake, fake64 or gpu");
  }
  options.platform = static_cast<Platform>(backend - backends.begin());

  ASSIGN_OR_RETURN(options.rank_counts, ParseRankCounts(absl::GetFlag(FLAGS_ranks)));
  const Words many = options.platform == Platform::kGpu ? Words() : Words({"11", "17", "64"});
  ASSIGN_OR_RETURN(options.large_rank_counts,
                   ParseRankCounts(absl::GetFlag(FLAGS_many_ranks).value_or(many)));

  const Words usual = kThreadSanitizer ? Words({"threads"}) : Words({"both"});
  for (const std::string& word : absl::GetFlag(FLAGS_launch).value_or(usual)) {
    const size_t before = options.launches.size();
    if (word == "threads" || word == "both") options.launches.push_back(Launch::kThreads);
    if (word == "processes" || word == "both") options.launches.push_back(Launch::kProcesses);
    if (options.launches.size() == before) {
      return absl::InvalidArgumentError("--launch takes threads, processes or both");
    }
  }
  if (options.launches.empty()) return absl::InvalidArgumentError("--launch is empty");

  options.thinning = absl::GetFlag(FLAGS_thinning);
  if (options.thinning == 0) options.thinning = (options.is_fake() ? 4 : 1) * (kSanitized ? 3 : 1);
  if (options.thinning < 0) return absl::InvalidArgumentError("--thinning is negative");
  options.max_bytes = absl::GetFlag(FLAGS_max_bytes);
  if (options.max_bytes == 0) {
    options.max_bytes = options.is_fake() ? 1 << 20 : 8 << 20;
    if (kSanitized) options.max_bytes /= 4;
  }
  if (options.max_bytes < 256 << 10 || options.max_bytes > 1 << 30) {
    return absl::InvalidArgumentError("--max_bytes takes 262144 to 1073741824");
  }
  const std::optional<Network> network = NetworkNamed(absl::GetFlag(FLAGS_network));
  if (!network) return absl::InvalidArgumentError(absl::StrCat("--network takes ", kNetworkNames));
  options.network = *network;
  const Words fabrics = {"tcp", "plugin", "rxe"};
  const auto fabric = std::ranges::find(fabrics, absl::GetFlag(FLAGS_fabric));
  if (fabric == fabrics.end()) {
    return absl::InvalidArgumentError("--fabric takes tcp, plugin or rxe");
  }
  options.fabric = static_cast<Fabric>(fabric - fabrics.begin());
  options.huge_count = !options.is_fake() && !kSanitized;
  options.scenarios = absl::GetFlag(FLAGS_scenarios);
  options.seed = absl::GetFlag(FLAGS_seed);
  options.patience = absl::GetFlag(FLAGS_patience);
  return options;
}

class JobTest : public testing::Test {
 public:
  JobTest(const Options& options, const Job& job) : options_(options), job_(job) {}

  void TestBody() override {
    const Outcome outcome = RunJob(options_, job_);
    for (const std::string& failure : outcome.failures) {
      ADD_FAILURE() << failure << "\n  to repeat, add: --seed=" << options_.seed
                    << " --scenarios=" << options_.scenarios << " --gtest_filter=" << job_.name;
    }
    if (!outcome.missing_hardware.empty()) GTEST_SKIP() << outcome.missing_hardware;
  }

 private:
  const Options& options_;
  const Job& job_;
};

int RunSuite(const Options& options) {
  std::vector<Job> jobs;
  for (const auto add :
       {AddArgumentJobs,      AddCollectiveJobs, AddOptionJobs,     AddMessageJobs, AddGroupJobs,
        AddLongGroupJobs,     AddStreamJobs,     AddHostStreamJobs, AddFailureJobs, AddWindowJobs,
        AddWindowFailureJobs, AddOneSidedJobs,   AddCopyEngineJobs, AddSuspendJobs, AddNetworkJobs,
        AddCommIdJobs,        AddScheduleJobs,   AddFabricJobs,     AddWatchJobs,   AddChaosJobs,
        AddShortageJobs,      AddProcessJobs,    AddLinkJobs,       AddHipJobs,     AddLikeCallJobs,
        AddKernelJobs}) {
    add(options, jobs);
  }
  const bool all = options.network == Network::kPretended && options.fabric == Fabric::kTcp;
  for (const Job& job : jobs) {
    if (!all && job.hosts.empty()) continue;
    const size_t dot = job.name.find('.');
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): GoogleTest owns the factory.
    testing::RegisterTest(job.name.substr(0, dot).c_str(), job.name.substr(dot + 1).c_str(),
                          nullptr, nullptr, __FILE__, __LINE__,
                          [&] { return new JobTest(options, job); });
  }
  return RUN_ALL_TESTS();
}

}  // namespace
}  // namespace rccl::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (absl::ParseCommandLine(argc, argv).size() > 1) {
    std::fprintf(stderr, "end_to_end takes only flags; see --helpfull\n");
    return 2;
  }
  const absl::StatusOr<rccl::test::Options> options = rccl::test::ReadOptions();
  if (!options.ok()) {
    std::fprintf(stderr, "%s\n", std::string(options.status().message()).c_str());
    return 2;
  }
  return rccl::test::RunSuite(*options);
}
