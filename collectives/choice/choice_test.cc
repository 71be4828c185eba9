#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status_matchers.h"
#include "collectives/choice/chooser.h"
#include "collectives/schedule/schedule.h"
#include "collectives/wiring/geometry.h"

namespace rccl {
namespace {

using ::testing::HasSubstr;

constexpr topology::LinkCosts kCosts = {.launch_us = 4,
                                        .local_us = 2,
                                        .local_gb_per_s = 200,
                                        .net_us = 25,
                                        .message_us = 4,
                                        .net_gb_per_s = 3,
                                        .host_gb_per_s = 12};

Placement Hosts(int hosts, int ranks_on_host) {
  std::vector<std::string> keys;
  for (int host = 0; host < hosts; ++host) {
    keys.insert(keys.end(), ranks_on_host, absl::StrCat(host));
  }
  return Placement(keys);
}

struct Job {
  Job(int hosts, int ranks_on_host) : placement(Hosts(hosts, ranks_on_host)) {}

  Call Choose(Call call, const std::string& algo = "", const std::string& tuner = "none") const {
    Settings settings;
    settings.algorithms = AlgorithmRules::Parse(algo).value_or(AlgorithmRules());
    settings.any_order = any_order;
    Chooser(model, settings, Tuner::Load(tuner, {7, placement, false})).Choose(call);
    return call;
  }
  Algorithm AlgorithmOf(const Call& call, const std::string& algo = "",
                        const std::string& tuner = "none") const {
    return Choose(call, algo, tuner).method.algorithm;
  }

  Placement placement;
  Tree tree{placement};
  Geometry geometry = Geometry::Choose(placement, tree, {.on_gpu = true, .max_lanes = 32});
  CostModel model{placement, tree, geometry.spreads, geometry.capacity, kCosts};
  bool any_order = false;
};

constexpr Call kFloatSum = {.type = DataType::kFloat32, .count = 1 << 24};
constexpr Call kIntegerSum = {.type = DataType::kInt32, .count = 1 << 24};

TEST(ChooserTest, FollowsTheSizeOfTheMessage) {
  const Job job(4, 8);
  EXPECT_EQ(job.AlgorithmOf({.type = DataType::kFloat32, .count = 8}), Algorithm::kOneShot);
  EXPECT_EQ(job.Choose(kFloatSum).method, Method{.slices = 32});
  EXPECT_EQ(job.Choose({.collective = Collective::kBroadcast, .count = 8}).method.slices, 1);
  EXPECT_EQ(Job(8, 1).AlgorithmOf({.collective = Collective::kBroadcast, .count = 1 << 30}),
            Algorithm::kRing);
  EXPECT_EQ(
      Job(1, 8).Choose({.collective = Collective::kBroadcast, .count = 1 << 30}, "^tree").method,
      Method());
}

TEST(ChooserTest, NcclAlgoCannotChangeTheOrder) {
  Job job(2, 4);
  for (const auto& [name, algorithm] : {std::pair("ring", Algorithm::kRing),
                                        std::pair("allreduce:tree", Algorithm::kBinaryTrees)}) {
    Call call = kFloatSum;
    job.any_order = false;
    EXPECT_EQ(job.AlgorithmOf(call, name), Algorithm::kStandard);
    EXPECT_EQ(job.AlgorithmOf(kIntegerSum, name), algorithm);
    call.op = ReduceOp::kMax;
    EXPECT_EQ(job.AlgorithmOf(call, name), algorithm);
    job.any_order = true;
    EXPECT_EQ(job.AlgorithmOf(kFloatSum, name), algorithm);
    call.op = ReduceOp::kAverage;
    EXPECT_EQ(job.AlgorithmOf(call, name), Algorithm::kStandard);
  }
}

TEST(ChooserTest, AnAlgorithmThatCannotRunGivesWay) {
  EXPECT_EQ(Job(4, 8).AlgorithmOf(kIntegerSum, "ring"), Algorithm::kRing);
  EXPECT_EQ(Job(11, 3).AlgorithmOf(kIntegerSum, "ring"), Algorithm::kStandard);
  EXPECT_EQ(Job(1, 1).AlgorithmOf(kIntegerSum, "ring,tree"), Algorithm::kStandard);
  EXPECT_EQ(Job(2, 2).AlgorithmOf({.collective = Collective::kAllGather, .count = 9}, "tree"),
            Algorithm::kStandard);
  EXPECT_EQ(Job(2, 2).AlgorithmOf(kIntegerSum, "nvls"), Algorithm::kStandard);
}

// The most that a rank's plans send to other hosts, or receive from them.
double RemoteBytes(const Job& job, Call call) {
  double most = 0;
  for (int rank = 0; rank < job.placement.rank_count(); ++rank) {
    const auto scheduler =
        std::make_unique<Scheduler>(job.placement, job.tree, rank, job.geometry.capacity);
    const Plan& plan = scheduler->plan();
    double bytes[2] = {};
    for (call.method.pass = 0; call.method.pass < call.method.passes; ++call.method.pass) {
      EXPECT_OK(scheduler->Make(call));
      for (const Move& move : std::span(plan.moves, plan.move_count)) {
        for (int i = 0; i < move.source_count + move.target_count; ++i) {
          const Operand operand = plan.operands[move.first_operand + i];
          if (operand.is_user() || operand.link() < job.placement.neighbours(rank).size()) continue;
          bytes[i < move.source_count ? 0 : 1] += 1.0 * move.size_bytes * plan.chunks;
        }
      }
    }
    most = std::max({most, bytes[0], bytes[1]});
  }
  return most;
}

TEST(CostModelTest, CountsTheBytesThatThePlansMove) {
  for (const auto& [hosts, ranks] : {std::pair(2, 1), {4, 4}, {16, 2}, {24, 8}}) {
    const Job job(hosts, ranks);
    for (int i = 0; i <= static_cast<int>(Collective::kAllToAll); ++i) {
      for (const Algorithm algorithm :
           {Algorithm::kStandard, Algorithm::kOneShot, Algorithm::kRing, Algorithm::kBinaryTrees}) {
        Call call{.collective = static_cast<Collective>(i), .count = 1 << 26};
        const std::optional<Method> method = job.model.MethodOf(call, algorithm);
        if (!method) continue;
        call.method = *method;
        SCOPED_TRACE(absl::StrCat(Name(call.collective), " by ", Name(algorithm), " on ", hosts));
        // The model takes rooted trees to go both ways everywhere, and binary ones to be full.
        const bool loose = HasRoot(call.collective) || algorithm == Algorithm::kBinaryTrees;
        const double ratio = job.model.TrafficOf(call).remote_bytes / RemoteBytes(job, call);
        EXPECT_GT(ratio, 0.9);
        EXPECT_LT(ratio, loose ? 2.1 : 1.1);
      }
    }
  }
}

// What the plugins below have heard, and how they answer.
struct {
  std::vector<size_t> job;
  std::vector<size_t> call;
  std::vector<float> times;
  int favourite = 1;  // Ring.
  int init_result = 0;
  int result = 0;
  int live = 0;
} plugin;

using Logger = void(int level, uint64_t subsystem, const char* file, int line, const char* format,
                    ...);

int OldInit(size_t ranks, size_t hosts, Logger* log, void** context) {
  log(2, 0, __FILE__, __LINE__, "%d%% of %s", 7, "it");
  plugin.job = {ranks, hosts};
  *context = &plugin;
  plugin.live += plugin.init_result == 0 ? 1 : 0;
  return plugin.init_result;
}
int NewInit(void** context, uint64_t id, size_t ranks, size_t hosts, Logger* log,
            const int* domains, double* constants) {
  std::fill_n(constants, 144, 1.0);
  const int result = OldInit(ranks, hosts, log, context);
  plugin.job.insert(plugin.job.end(), {id, static_cast<size_t>(domains[2])});
  return result;
}
int Name2(void* context, int function, size_t bytes, int /*collnet*/, int /*nvls*/, int /*calls*/,
          int* algorithm, int* protocol, int* blocks) {
  EXPECT_EQ(context, &plugin);
  plugin.call = {static_cast<size_t>(function), bytes};
  *algorithm = plugin.favourite;
  *protocol = 2;
  *blocks = 3;
  return plugin.result;
}
int Edit3(void* context, int function, size_t bytes, int calls, float* costs, int algorithms,
          int protocols, int* blocks) {
  plugin.times.assign(costs, costs + ptrdiff_t{algorithms} * protocols);
  int algorithm = 0;
  int protocol = 0;
  const int result = Name2(context, function, bytes, 0, 0, calls, &algorithm, &protocol, blocks);
  if (algorithm >= 0) costs[algorithm * protocols + protocol] = 0;
  return result;
}
int Edit4(void* context, int function, size_t bytes, int calls, float* costs, int algorithms,
          int protocols, int /*registered*/, int* blocks) {
  return Edit3(context, function, bytes, calls, costs, algorithms, protocols, blocks);
}
int Finalize(void* /*context*/) {
  --plugin.live;
  return 0;
}

}  // namespace
}  // namespace rccl

// Each of the test's libraries has one version's symbol, and gets its functions from here.
extern "C" __attribute__((visibility("default"))) void FillTestTuner(int version,
                                                                     void** functions) {
  using namespace rccl;  // NOLINT(google-build-using-namespace)
  functions[0] = version >= 5 ? reinterpret_cast<void*>(NewInit) : reinterpret_cast<void*>(OldInit);
  functions[1] = version == 2   ? reinterpret_cast<void*>(Name2)
                 : version == 3 ? reinterpret_cast<void*>(Edit3)
                                : reinterpret_cast<void*>(Edit4);
  functions[2] = reinterpret_cast<void*>(Finalize);
}

namespace rccl {
namespace {

std::string PluginOf(int version) {
  return absl::StrCat("collectives/choice/test_tuner_v", version, ".so");
}

class TunerTest : public testing::Test {
 protected:
  void SetUp() override { plugin = {}; }
  void TearDown() override { EXPECT_EQ(plugin.live, 0); }

  const Job job_{2, 3};
};

TEST_F(TunerTest, EveryVersionPicksTheScheduleAndTheBlocks) {
  for (int version = 2; version <= 6; ++version) {
    SCOPED_TRACE(version);
    const Call call =
        job_.Choose({.collective = Collective::kAllGather, .count = 100}, "", PluginOf(version));
    EXPECT_EQ(call.method.algorithm, Algorithm::kRing);
    EXPECT_EQ(call.max_blocks, 3);
    EXPECT_EQ(plugin.job,
              (version >= 5 ? std::vector<size_t>{6, 2, 7, 3} : std::vector<size_t>{6, 2}));
    EXPECT_EQ(plugin.call, (std::vector<size_t>{2, 600}));
    EXPECT_EQ(LastWarning(), "plugin: 7% of it");
  }
}

TEST_F(TunerTest, GetsTheModelsTimesAndCannotChangeTheOrder) {
  const Call call = job_.Choose(kFloatSum, "", PluginOf(4));
  EXPECT_EQ(call.method.algorithm, Algorithm::kStandard);
  ASSERT_EQ(plugin.times.size(), 21);
  EXPECT_FLOAT_EQ(plugin.times[2], static_cast<float>(job_.model.Microseconds(call)));
  EXPECT_EQ(plugin.times[12], -1);
}

TEST_F(TunerTest, AdviceThatCannotBeTakenLeavesTheModelsChoice) {
  const Call small = {.type = DataType::kInt32, .count = 8};
  for (const int favourite : {-1, 4}) {
    plugin.favourite = favourite;
    EXPECT_EQ(job_.AlgorithmOf(small, "", PluginOf(5)), Algorithm::kOneShot);
  }
  plugin.favourite = 1;
  EXPECT_EQ(job_.AlgorithmOf(small, "tree", PluginOf(5)), Algorithm::kBinaryTrees);
  plugin.result = 3;
  EXPECT_EQ(job_.AlgorithmOf(small, "", PluginOf(5)), Algorithm::kOneShot);
  EXPECT_EQ(job_.Choose(small, "", PluginOf(5)).max_blocks, 0);
}

TEST_F(TunerTest, OneThatDoesNotLoadIsNamedAndLeftOut) {
  const auto why_not = [&](const std::string& setting) {
    EXPECT_EQ(Tuner::Load(setting, {0, job_.placement, false}), nullptr);
    return LastWarning();
  };
  EXPECT_THAT(why_not("absent"), HasSubstr("libnccl-tuner-absent.so"));
  EXPECT_THAT(why_not("libm.so.6"), HasSubstr("libm.so.6 has none of ncclTunerPlugin_v2"));
  plugin.init_result = 2;
  EXPECT_THAT(why_not(PluginOf(6)), HasSubstr("failed to start"));
}

}  // namespace
}  // namespace rccl
