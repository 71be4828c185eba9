// What communicators cost to make, keep and end: see --help and docs/performance.md.
#include <cstdlib>

#include "absl/strings/str_format.h"
#include "base/gpu/select_driver.h"
#include "base/settings.h"
#include "base/status.h"
#include "benchmarks/life_cycle/run.h"
#include "benchmarks/life_cycle/watchdog.h"
#include "tools/perf/local_launcher.h"

namespace rccl::life_cycle {
namespace {

absl::StatusOr<int> Run(std::span<char*> words) {
  ASSIGN_OR_RETURN(const Options options, ParseOptions(words));
  if (options.help) {
    absl::PrintF("%s", Usage());
    return 0;
  }
  unsetenv("NCCL_COMM_BLOCKING");  // The parts choose.
  ASSIGN_OR_RETURN(Settings settings, ReadSettings());
  if (!settings.device) {
    // If there is no GPU, this says so once, and no rank need repeat it.
    constexpr int kNoGpu = 2;  // The watchdog's status is 1.
    const auto probe = [&] {
      Watch("looking for GPUs", options.timeout_seconds);
      return gpu::SelectDriver({}).value_or(nullptr) == nullptr ? kNoGpu : 0;
    };
    ASSIGN_OR_RETURN(const int found, perf::RunInChild(probe));
    if (found == 1) return 1;
    if (found == kNoGpu) {
      settings.device = Backend::kCpu;
      setenv("RCCL_DEVICE", "cpu", /*overwrite=*/1);
    }
  }
  return RunParts(options, {.driver = [&] { return gpu::SelectDriver(settings.device); },
                            .library = [&] { return Library::Open(options.library); }});
}

}  // namespace
}  // namespace rccl::life_cycle

int main(int argc, char** argv) {
  const absl::StatusOr<int> status = rccl::life_cycle::Run({argv, argv + argc});
  return status.ok() ? *status : rccl::perf::ReportFailure(status.status());
}
