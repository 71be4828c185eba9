// Timing and checks on the CPU and on the fake GPU.
#include "tools/perf/meter.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <thread>

#include "absl/strings/match.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/select_driver.h"
#include "base/status.h"
#include "gtest/gtest.h"
#include "tools/perf/gpu_workspace.h"
#include "tools/perf/host_workspace.h"
#include "tools/perf/local_launcher.h"
#include "tools/perf/sweep.h"

namespace rccl::perf {
namespace {

constexpr size_t kCount = 2 * kPeriod + 5;

enum class Flaw : uint8_t { kNone, kSkipsLastElement, kShiftsByOne, kSlow };

// The collectives of a lone rank, which are copies.
class Copier final : public Contender {
 public:
  Copier(gpu::Driver* driver, Flaw flaw) : driver_(driver), flaw_(flaw) {}

  ContenderInfo info() const override { return {}; }
  bool Supports(const Call& /*call*/) const override { return true; }

  absl::StatusOr<Action> Bind(const Call& call, std::vector<Operands> group) override {
    bound_count = call.count;
    bound_operands = group[0];
    const size_t width = SizeBytes(call.type);
    const size_t size_bytes = (call.count - (flaw_ == Flaw::kSkipsLastElement)) * width;
    return Action([=, this] {
      for (const Operands& operands : group) {
        ++calls;
        if (flaw_ == Flaw::kSlow) std::this_thread::sleep_for(std::chrono::milliseconds(1));
        const std::byte* from = operands.send + (flaw_ == Flaw::kShiftsByOne ? width : 0);
        if (driver_ == nullptr) {
          std::memcpy(operands.receive, from, size_bytes);
        } else {
          RETURN_IF_ERROR(driver_->Copy(operands.receive, from, size_bytes,
                                        static_cast<gpu::Stream>(operands.stream)));
        }
      }
      return absl::OkStatus();
    });
  }

  int calls = 0;
  size_t bound_count = 0;
  Operands bound_operands;

 private:
  gpu::Driver* const driver_;
  const Flaw flaw_;
};

struct Bench {
  Bench(Backend backend, const std::vector<Flaw>& flaws) {
    constexpr size_t kBufferBytes = 2 * (kCount + 1) * sizeof(double);
    if (backend != Backend::kCpu) driver = gpu::fake::MakeFakeDriver({.backend = backend});
    workspace = driver ? MakeGpuWorkspace(*driver, 1, 1).value() : MakeHostWorkspace();
    const Buffers pair = {workspace->Allocate(kBufferBytes).value(),
                          workspace->Allocate(kBufferBytes).value()};
    buffers.assign(flaws.size(), pair);
    for (const Flaw flaw : flaws) {
      contenders.push_back(std::make_unique<Copier>(driver.get(), flaw));
    }
    options.contenders.resize(flaws.size());
    options.iterations = 3;
    options.turns = 2;
  }

  Cell Measure(DataType type, Mode mode) {
    Cell cell;
    const Call call = {Collective::kAllGather, type, Op::kNone, -1, kCount};
    const auto rank = [&](Team& team) {
      cell = Meter(options, team, *workspace, contenders, buffers).Measure(call, mode).value();
    };
    EXPECT_TRUE(RunThreads(1, rank).ok());
    return cell;
  }

  Options options;
  std::unique_ptr<gpu::Driver> driver;
  std::unique_ptr<Workspace> workspace;
  std::vector<std::unique_ptr<Contender>> contenders;
  std::vector<Buffers> buffers;
};

TEST(MeterTest, CountsEachContendersWrongElements) {
  for (const auto& [backend, mode] : {std::pair(Backend::kCpu, Mode::kEager),
                                      {Backend::kCuda, Mode::kEager},
                                      {Backend::kCuda, Mode::kGraph},
                                      {Backend::kHip, Mode::kGraph}}) {
    Bench bench(backend, {Flaw::kNone, Flaw::kSkipsLastElement, Flaw::kShiftsByOne});
    for (const DataType type :
         {DataType::kInt8, DataType::kFloat16, DataType::kFloat32, DataType::kFloat64}) {
      SCOPED_TRACE(testing::Message() << Name(backend) << " " << Label(mode) << " " << Name(type));
      const Cell cell = bench.Measure(type, mode);
      EXPECT_EQ(cell.outcomes[0].wrong, 0);
      EXPECT_EQ(cell.outcomes[1].wrong, 2);  // Once after a batch and once after a single call.
      EXPECT_GT(cell.outcomes[2].wrong, 2 * kCount * 98 / 100);
      EXPECT_EQ(cell.Ratio(), std::nullopt);
    }
  }
}

TEST(MeterTest, ShiftedAndShortenedCallsAreCheckedWhereTheyLie) {
  for (const auto& [backend, mode] :
       {std::pair(Backend::kCpu, Mode::kEager), {Backend::kCuda, Mode::kGraph}}) {
    Bench bench(backend, {Flaw::kNone, Flaw::kNone, Flaw::kSkipsLastElement, Flaw::kNone});
    for (const int i : {1, 2}) {
      bench.options.contenders[i].shift = 1;
      bench.options.contenders[i].fewer = 3;
    }
    bench.options.contenders[3].fewer = kCount;
    const Cell cell = bench.Measure(DataType::kFloat16, mode);
    EXPECT_EQ(cell.outcomes[0].wrong, 0);
    EXPECT_EQ(cell.outcomes[1].wrong, 0);
    EXPECT_EQ(cell.outcomes[2].wrong, 2);
    EXPECT_FALSE(cell.outcomes[3].ran());
    const auto& shifted = static_cast<Copier&>(*bench.contenders[1]);
    EXPECT_EQ(shifted.bound_count, kCount - 3);
    EXPECT_EQ(shifted.bound_operands.send, bench.buffers[1].input + 2);
    EXPECT_EQ(shifted.bound_operands.receive, bench.buffers[1].output + 2);
  }
}

TEST(MeterTest, TimesTheCallsThatItMakes) {
  for (const Backend backend : {Backend::kCpu, Backend::kCuda}) {
    Bench bench(backend, {Flaw::kSlow});
    bench.options.calls_per_group = 2;
    bench.options.warmup_iterations = 4;
    const Outcome outcome = bench.Measure(DataType::kFloat32, Mode::kEager).outcomes[0];
    ASSERT_EQ(outcome.turns_us.size(), 2);
    EXPECT_GE(std::ranges::min(outcome.turns_us), 1000);
    // Warm-up, the rehearsal and two turns, all in groups; then the checked call.
    EXPECT_EQ(static_cast<Copier&>(*bench.contenders[0]).calls, (4 + 3 * 3) * 2 + 1);
  }
}

TEST(MeterTest, EachCallOfAGroupHasItsOwnCheckedBuffers) {
  Bench bench(Backend::kCpu, {Flaw::kNone, Flaw::kSkipsLastElement});
  bench.options.calls_per_group = 3;
  const Cell cell = bench.Measure(DataType::kFloat32, Mode::kEager);
  EXPECT_EQ(cell.outcomes[0].wrong, 0);
  EXPECT_EQ(cell.outcomes[1].wrong, 3 + 1);
}

TEST(MeterTest, AGroupOfLargeCallsSharesBuffers) {
  Options options;
  options.contenders.resize(1);
  options.calls_per_group = 1024;
  options.sizes_bytes = {1024};
  EXPECT_EQ(BufferBytes(options), 1 << 20);
  options.sizes_bytes = {1024, 1 << 30};
  EXPECT_EQ(BufferBytes(options), 1 << 30);
}

TEST(MeterTest, GraphsAreCapturedOnce) {
  Bench bench(Backend::kCuda, {Flaw::kNone});
  bench.options.graph_replays = 4;
  bench.Measure(DataType::kFloat32, Mode::kGraph);
  EXPECT_EQ(static_cast<Copier&>(*bench.contenders[0]).calls, 1 + 3 + 1);
}

// The report of three ranks on two fake GPUs.
std::string SweepOnGpus(std::vector<std::string> flags) {
  const auto driver = gpu::fake::MakeFakeDriver({.device_count = 2});
  gpu::SubstituteDriver(driver.get());
  flags.insert(flags.begin(), {"rccl-perf", "-b1K", "-e64K", "-f64", "-n2", "--turns=1"});
  const Options options = ParseOptions(flags).value();
  testing::internal::CaptureStdout();
  EXPECT_TRUE(RunThreads(3, [&](Team& team) { RunSweep(options, {}, nullptr, team); }).ok());
  gpu::SubstituteDriver(nullptr);
  return testing::internal::GetCapturedStdout();
}

TEST(SweepTest, APeerAllocatesTheLibrarysWindowsOnAGpu) {
  const std::string peer = testing::TempDir() + "peer.so";
  std::ofstream(peer) << std::ifstream("tools/perf/libtoy.so").rdbuf();
  // Only with this setting does the toy library register memory that is not its own.
  const std::string library = "tools/perf/libtoy.so,NCCL_MAX_CTAS=63";
  const std::string report =
      SweepOnGpus({"-R2", "--library", library, "--against", library, "--against", peer});
  EXPECT_TRUE(absl::StrContains(report,
                                "# Buffers: windows; ncclMemAlloc of peer2 for library, of peer2 "
                                "for peer1, of peer2 for peer2\n"))
      << report;
  EXPECT_TRUE(absl::StrContains(report, "Out of bounds values : 0 OK")) << report;
}

TEST(SweepTest, RanksShareGpusRoundRobin) {
  const std::string report = SweepOnGpus(
      {"--library=tools/perf/libtoy.so", "--collective=all_reduce,alltoallv,gather,sendrecv"});
  EXPECT_TRUE(absl::StrContains(report, "3 cuda ranks (threads) sharing a GPU")) << report;
  EXPECT_LT(report.find("device  1"), report.rfind("device  0")) << report;
  EXPECT_TRUE(absl::StrContains(report, "Out of bounds values : 0 OK")) << report;
}

}  // namespace
}  // namespace rccl::perf
