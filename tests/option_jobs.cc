// What can be added to a plain call: a bias, a config, and registered buffers.
#include <array>
#include <cstddef>
#include <cstring>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Collective;

void BiasedCallsShareAGroupAndAGraph(Rank& rank, const Member& member, CallMaker& maker) {
  Script script(rank, rank.device());
  for (size_t size_bytes = 3; size_bytes < rank.max_bytes() / 4; size_bytes *= 5) {
    for (const bool biased : {true, false}) {
      Call call = maker.Make(Collective::kAllReduce, size_bytes);
      call.biased = biased;
      script.AddCall(member, call);
    }
  }
  script.Run(rank.index() == 1 ? Grouping::kNone : Grouping::kSections);
  if (!rank.options().has_streams()) return;
  script.Upload();
  rank.Barrier();
  const Graph graph(rank.device(), [&] { script.Issue(Grouping::kSections); });
  rank.Barrier();
  script.Upload();
  graph.Replay();
  script.Verify();
  rank.Barrier();
}

void CheckBias(Rank& rank) {
  const Member member = rank.Join();
  // The types and operators are not thinned, so their larger size is kept small.
  RunCalls(rank, member, CallMaker(rank.seed(), rank.count(), 40'000, 1).Biased());
  CallMaker maker = MakerFor(rank);
  RunCalls(rank, member, maker.Biased());
  BiasedCallsShareAGroupAndAGraph(rank, member, maker);
  rank.Destroy(member);
}

// Runs each collective at two sizes, with the first `size_bytes` of `config` and rubbish after
// them. Rank 0 groups its calls, and the config is gone before the group ends.
void RunWithConfig(Rank& rank, const Member& member, CallMaker& maker,
                   const ncclCollConfig_t* config, size_t size_bytes = sizeof(ncclCollConfig_t)) {
  Batch batch(rank.device());
  for (const size_t call_bytes : {size_t{500}, rank.max_bytes() / 9}) {
    for (const Call& call : maker.EachCollective(call_bytes)) {
      if (call.collective != Collective::kAlltoAllv) batch.Add(member, call);
    }
  }
  batch.Upload();
  std::array<ncclCollConfig_t, 2> copy;
  std::memset(copy.data(), 0x81, sizeof copy);
  if (config != nullptr) std::memcpy(copy.data(), config, size_bytes);
  if (rank.index() == 0) Require(ncclGroupStart());
  for (size_t index = 0; index < batch.size(); ++index) {
    batch.IssueWithConfig(index, config == nullptr ? nullptr : copy.data());
  }
  std::memset(copy.data(), 0x81, sizeof copy);
  if (rank.index() == 0) Require(ncclGroupEnd());
  batch.Verify();
}

void ConfigsChangeNoResult(Rank& rank, const Member& member, CallMaker& maker) {
  RunWithConfig(rank, member, maker, nullptr);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  RunWithConfig(rank, member, maker, rank.index() == 1 ? nullptr : &config);

  config.maxCTAs = 1;
  config.algSelection = "";
  RunWithConfig(rank, member, maker, &config);

  ncclConfigExt_t last = {nullptr, {1234, 2}, {.s = "another vendor's"}};
  ncclConfigExt_t first = {&last, {1234, 1}, {.i = 7}};
  config.ext = &first;
  config.minCTAs = 2;
  config.maxCTAs = 3;
  config.nvlsCTAs = 4;
  config.cgaClusterSize = 0;
  config.algSelection = "no such %s algorithm";
  config.forceAlgSelection = 0;
  config.CTAPolicy = NCCL_CTA_POLICY_EFFICIENCY;
  config.userProfilerTag = 99;
  RunWithConfig(rank, member, maker, &config);

  // An older program's struct, and a newer one's.
  config.size = offsetof(ncclCollConfig_t, algSelection);
  config.maxCTAs = 1000;
  RunWithConfig(rank, member, maker, &config, config.size);
  config.size = 2 * sizeof config;
  config.version = NCCL_VERSION(2, 99, 0);
  RunWithConfig(rank, member, maker, &config);
}

// Rank 0 makes two calls, and the others join them one at a time.
void TheEventMarksTheLaunch(Rank& rank, const Member& member, CallMaker& maker, bool grouped) {
  const Device& device = rank.device();
  gpu::Driver& driver = *device.driver();
  const gpu::Event event = Require(driver.CreateEvent(/*timing=*/false));
  Batch batch(device);
  batch.Add(member, maker.Make(Collective::kAllReduce, 100));
  batch.Add(member, maker.Make(Collective::kAllGather, 100));
  batch.Upload();
  device.Synchronize();
  rank.Barrier();
  if (rank.index() == 0) {
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.launchCompletionEvent = event;
    batch.Issue(0);
    if (grouped) Require(ncclGroupStart());
    batch.IssueWithConfig(1, &config);
    if (grouped) Require(ncclGroupEnd());
    Expect(!Require(driver.EventDone(event)), "the event waits for the stream's earlier work");
  }
  rank.Barrier();
  if (rank.index() == 0) {
    Step("waiting for the launch's event");
    while (!Require(driver.EventDone(event))) absl::SleepFor(absl::Milliseconds(1));
    Expect(!device.Idle(), "the call still waits for its peers");
  } else {
    batch.Issue(0);
  }
  rank.Barrier();
  if (rank.index() != 0) batch.Issue(1);
  batch.Verify();
  Require(driver.DestroyEvent(event));
}

// Ranks register different, overlapping stretches, and rank 1 none.
void RegistrationsChangeNoResult(Rank& rank, const Member& member) {
  const Device& device = rank.device();
  Script script(rank, device);
  script.AddRing(member, rank.max_bytes() / 4);
  script.AddRandom(member, 20, rank.max_bytes() / 2);
  std::array<void*, 3> handles = {};
  const auto add = [&](size_t index, size_t offset, size_t size_bytes) {
    if (rank.index() == 1) return;
    Require(ncclCommRegister(member.comm, device.memory() + offset, size_bytes, &handles[index]));
  };
  add(0, 0, 2 * rank.max_bytes());
  script.Upload();
  Require(ncclGroupStart());
  add(1, 1001 + rank.index(), 70'000);
  script.Issue(Grouping::kSections);
  add(2, 0, 2 * rank.max_bytes());
  Require(ncclGroupEnd());
  script.Verify();

  Require(ncclCommDeregister(member.comm, handles[0]));
  Require(ncclGroupStart());
  Require(ncclCommDeregister(member.comm, handles[2]));
  Require(ncclGroupEnd());
  // The last one is left to the communicator's end.
  script.Run(Grouping::kNone);
}

void CheckOptions(Rank& rank) {
  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  ConfigsChangeNoResult(rank, member, maker);
  if (rank.options().has_streams()) {
    for (const bool grouped : {false, true}) TheEventMarksTheLaunch(rank, member, maker, grouped);
  }
  RegistrationsChangeNoResult(rank, member);
  rank.Destroy(member);
}

}  // namespace

void AddOptionJobs(const Options& options, std::vector<Job>& jobs) {
  constexpr std::string_view kBias = "Options.BiasMatchesTheReference";
  jobs.push_back(MakeJob(kBias, CheckBias, 1, options.launches.front()));
  jobs.push_back(MakeJob(kBias, CheckBias, 3, options.launches.front()));
  if (LaunchesProcesses(options)) {
    jobs.push_back(MakeHostsJob(absl::StrCat(kBias, "AcrossHosts"), CheckBias, {0, 1, 0}));
    jobs.back().max_bytes = 256 << 10;
  }
  jobs.push_back(MakeJob("Options.ConfigsAndRegistrationsChangeNoResult", CheckOptions, 3,
                         options.launches.back()));
}

}  // namespace rccl::test
