#include "tools/perf/gpu_workspace.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "tools/perf/pattern_kernel.h"

namespace rccl::perf {
namespace {

constexpr int kMostBlockThreads = 256;
constexpr int kBlocksPerComputeUnit = 8;
constexpr uint64_t kLeastThreadElements = 16;

class GpuWorkspace final : public Workspace {
 public:
  explicit GpuWorkspace(gpu::Driver& driver) : driver_(driver) {}

  ~GpuWorkspace() override {
    for (; !undo_.empty(); undo_.pop_back()) undo_.back()().IgnoreError();
  }

  absl::Status Acquire(int device, int ranks) {
    ASSIGN_OR_RETURN(properties_, driver_.Properties(device));
    ASSIGN_OR_RETURN(const gpu::Context context, driver_.RetainContext(device));
    undo_.emplace_back([this, device] { return driver_.ReleaseContext(device); });
    ASSIGN_OR_RETURN(const gpu::Context previous, driver_.SwapContext(context));
    undo_.emplace_back([this, previous] { return driver_.SwapContext(previous).status(); });
    ASSIGN_OR_RETURN(stream_, driver_.CreateStream());
    undo_.emplace_back([this] { return driver_.DestroyStream(stream_); });
    ASSIGN_OR_RETURN(
        const gpu::Module module,
        driver_.LoadModule({.amd = kPatternKernelAmd, .nvidia = kPatternKernelNvidia}));
    undo_.emplace_back([this, module] { return driver_.UnloadModule(module); });
    ASSIGN_OR_RETURN(kernel_, driver_.FindKernel(module, "RcclPerfPattern"));

    ASSIGN_OR_RETURN(patterns_, Allocate(sizeof(uint64_t) * kPeriod * (ranks + 1)));
    ASSIGN_OR_RETURN(wrong_, Allocate(sizeof(uint64_t)));
    // Zeroes the count, and lets the runtime set up its fills and copies before any rank spins.
    return TakeWrongCount().status();
  }

  Backend backend() const override { return driver_.backend(); }
  void* stream() override { return stream_; }

  absl::StatusOr<std::byte*> Allocate(size_t size_bytes) override {
    ASSIGN_OR_RETURN(void* address, driver_.Allocate(size_bytes, gpu::Coherence::kPrivate));
    undo_.emplace_back([this, address] { return driver_.Free(address); });
    return static_cast<std::byte*>(address);
  }

  bool HasFnuzFloats() const override {
    return absl::StartsWith(properties_.architecture, "gfx942");
  }

  absl::Status LoadPatterns(std::span<const std::byte> patterns) override {
    RETURN_IF_ERROR(driver_.Copy(patterns_, patterns.data(), patterns.size(), stream_));
    return Wait();
  }

  absl::Status Run(const PatternJob& job) override {
    const PatternKernelArgument argument = {job, patterns_, reinterpret_cast<uint64_t*>(wrong_)};
    const int most_blocks = properties_.compute_units * kBlocksPerComputeUnit;
    const int threads = std::min(kMostBlockThreads, properties_.max_block_threads);
    const uint64_t blocks =
        std::min<uint64_t>(job.count / (threads * kLeastThreadElements) + 1, most_blocks);
    return driver_.Launch(kernel_, static_cast<int>(blocks), threads,
                          std::as_bytes(std::span(&argument, 1)), stream_);
  }

  absl::StatusOr<uint64_t> TakeWrongCount() override {
    RETURN_IF_ERROR(driver_.Copy(&wrong_on_host_, wrong_, sizeof(uint64_t), stream_));
    RETURN_IF_ERROR(driver_.Fill(wrong_, 0, sizeof(uint64_t), stream_));
    RETURN_IF_ERROR(Wait());
    return wrong_on_host_;
  }

  absl::Status Wait() override { return driver_.Synchronize(stream_); }

  absl::StatusOr<Action> Capture(Action& work) override {
    RETURN_IF_ERROR(driver_.BeginCapture(stream_));
    RETURN_IF_ERROR(work());
    ASSIGN_OR_RETURN(const gpu::Graph graph, driver_.EndCapture(stream_));
    absl::Cleanup graph_owner = [this, graph] { driver_.DestroyGraph(graph).IgnoreError(); };
    ASSIGN_OR_RETURN(const gpu::GraphExec exec, driver_.Instantiate(graph));
    absl::Cleanup exec_owner = [this, exec] { driver_.DestroyGraphExec(exec).IgnoreError(); };
    return Action(
        [this, exec, graph_owner = std::move(graph_owner), exec_owner = std::move(exec_owner)] {
          return driver_.LaunchGraph(exec, stream_);
        });
  }

 private:
  gpu::Driver& driver_;
  std::vector<Action> undo_;  // Releases what was taken, last first.
  gpu::DeviceProperties properties_;
  gpu::Stream stream_ = nullptr;
  gpu::Kernel kernel_ = nullptr;
  std::byte* patterns_ = nullptr;
  std::byte* wrong_ = nullptr;
  uint64_t wrong_on_host_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Workspace>> MakeGpuWorkspace(gpu::Driver& driver, int device,
                                                            int ranks) {
  auto workspace = std::make_unique<GpuWorkspace>(driver);
  RETURN_IF_ERROR(workspace->Acquire(device, ranks));
  return workspace;
}

}  // namespace rccl::perf
