#include "benchmarks/life_cycle/holdings.h"

#include <malloc.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <thread>

#include "base/mapping.h"
#include "base/status.h"
#include "benchmarks/life_cycle/report.h"

namespace rccl::life_cycle {
namespace {

absl::StatusOr<double> CountEntries(const char* folder) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(folder, error);
  if (error) return SystemError(error.value(), folder);
  return static_cast<double>(std::distance(entries, {}));
}

absl::StatusOr<double> CountMappings() {
  std::ifstream maps("/proc/self/maps");
  if (!maps) return SystemError(errno, "/proc/self/maps");
  return static_cast<double>(std::count(std::istreambuf_iterator<char>(maps), {}, '\n'));
}

absl::StatusOr<double> ResidentMib() {
  std::ifstream statm("/proc/self/statm");
  double total_pages = 0;
  double resident_pages = 0;
  if (!(statm >> total_pages >> resident_pages)) return SystemError(errno, "/proc/self/statm");
  return resident_pages * static_cast<double>(PageBytes()) / 0x1p20;
}

}  // namespace

Holdings Holdings::operator-(const Holdings& before) const {
  return {descriptors - before.descriptors, threads - before.threads,
          mappings - before.mappings,       resident_mib - before.resident_mib,
          heap_kib - before.heap_kib,       device_mib - before.device_mib};
}

absl::StatusOr<Holdings> ReadHoldings(gpu::Driver* driver) {
  Holdings holdings;
  ASSIGN_OR_RETURN(holdings.descriptors, CountEntries("/proc/self/fd"));
  --holdings.descriptors;  // The one that lists them.
  ASSIGN_OR_RETURN(holdings.threads, CountEntries("/proc/self/task"));
  ASSIGN_OR_RETURN(holdings.mappings, CountMappings());
  ASSIGN_OR_RETURN(holdings.resident_mib, ResidentMib());
  // glibc 2.28 has no mallinfo2, so the sum is right only below 4 GiB.
  const struct mallinfo heap = mallinfo();
  holdings.heap_kib =
      (static_cast<uint32_t>(heap.uordblks) + static_cast<uint32_t>(heap.hblkhd)) / 0x1p10;
  if (driver != nullptr) {
    ASSIGN_OR_RETURN(const size_t free_bytes, driver->FreeBytes());
    holdings.device_mib = -static_cast<double>(free_bytes) / 0x1p20;
  }
  return holdings;
}

absl::StatusOr<Holdings> SettledHoldings(perf::Team& team, gpu::Driver* driver,
                                         std::chrono::milliseconds quiet) {
  constexpr double kLimitMs = 5000;
  team.Barrier();
  const Stopwatch waited;
  ASSIGN_OR_RETURN(Holdings last, ReadHoldings(driver));
  while (true) {
    std::this_thread::sleep_for(quiet);
    ASSIGN_OR_RETURN(const Holdings now, ReadHoldings(driver));
    const Holdings change = now - last;
    const bool moved = change.descriptors != 0 || change.threads != 0 || change.mappings != 0 ||
                       change.device_mib != 0;
    if (Worst(team, moved && waited.ElapsedMs() < kLimitMs ? 1 : 0) == 0) return now;
    last = now;
  }
}

}  // namespace rccl::life_cycle
