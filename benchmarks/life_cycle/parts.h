// The benchmark's parts. Each is collective, and wants processes that have made no communicator.
#pragma once

#include <array>
#include <string_view>

#include "absl/status/status.h"
#include "benchmarks/life_cycle/options.h"
#include "benchmarks/life_cycle/rank.h"
#include "benchmarks/life_cycle/report.h"

namespace rccl::life_cycle {

absl::Status MeasureInit(const Options& options, Rank& rank, Report& report);
absl::Status MeasureMemory(const Options& options, Rank& rank, Report& report);
// Lowers the process's descriptor limit for good.
absl::Status MeasureLive(const Options& options, Rank& rank, Report& report);
absl::Status MeasureRounds(const Options& options, Rank& rank, Report& report);
absl::Status MeasureRoundsBeside(const Options& options, Rank& rank, Report& report);
absl::Status MeasureTeardown(const Options& options, Rank& rank, Report& report);

struct Part {
  std::string_view name;
  decltype(&MeasureInit) measure;
};

inline constexpr std::array<Part, 6> kParts = {{{"init", MeasureInit},
                                                {"memory", MeasureMemory},
                                                {"live", MeasureLive},
                                                {"rounds", MeasureRounds},
                                                {"rounds_beside", MeasureRoundsBeside},
                                                {"teardown", MeasureTeardown}}};

}  // namespace rccl::life_cycle
