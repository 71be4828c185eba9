// What a run found, and the figures that follow from it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/backend.h"
#include "tools/perf/call.h"
#include "tools/perf/contender.h"

namespace rccl::perf {

// One contender in one cell.
struct Outcome {
  // Microseconds for a call in each turn. Empty if the contender lacks the call.
  std::vector<double> turns_us;
  // Elements, over all ranks and checks. Nothing if there was no check.
  std::optional<uint64_t> wrong;

  bool ran() const { return !turns_us.empty(); }
  bool is_wrong() const { return wrong.value_or(0) > 0; }
  // The median turn. Needs ran().
  double TimeUs() const;
};

struct Cell {
  Call call;
  Mode mode = Mode::kEager;
  size_t size_bytes = 0;
  int iterations = 0;
  std::vector<Outcome> outcomes;  // The library's, then its peers'.

  // In GB/s. They need outcome.ran().
  double AlgorithmBandwidth(const Outcome& outcome) const;
  double BusBandwidth(const Outcome& outcome, int ranks) const;
  // The fastest peer's time over the library's, so that above 1 the library is faster. Wrong
  // results do not compete.
  std::optional<double> Ratio() const;
  // "all_reduce, 1024 B of float, sum, out of place, graph"
  std::string Describe() const;
};

struct RankInfo {
  std::string host;
  int process = 0;
  std::string cpu_model;
  std::string cpus;
  int device = -1;  // These three are for GPU ranks.
  std::string device_name;
  std::string pci_bus_id;
};

// The circumstances of a run.
struct Setup {
  Backend backend = Backend::kCpu;
  std::string launcher;
  bool shares_gpu = false;
  std::vector<RankInfo> ranks;
  std::vector<ContenderInfo> contenders;
  std::vector<std::pair<std::string, std::string>> environment;
  // For each contender, the one whose ncclMemAlloc made its buffers. Empty if they are plain.
  std::vector<size_t> allocators;

  int rank_count() const { return static_cast<int>(ranks.size()); }
};

// The geometric mean of the ratios of one collective and mode; either may be "all".
struct MeanRatio {
  std::string collective;
  std::string mode;
  double ratio = 0;
  int cells = 0;
};

struct Summary {
  bool checked = false;  // Whether any cell was.
  uint64_t wrong = 0;    // Of all contenders.
  double mean_bus_bandwidth = 0;
  std::vector<MeanRatio> means;  // The overall mean is last. Empty if no cell has a ratio.
  const Cell* worst = nullptr;   // The cell with the lowest ratio, if any has one.
  double worst_ratio = 0;
};

Summary Summarize(std::span<const Cell> cells, int ranks);

}  // namespace rccl::perf
