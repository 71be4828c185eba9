// The report for programs.
#pragma once

#include <span>
#include <string>

#include "tools/perf/options.h"
#include "tools/perf/results.h"

namespace rccl::perf {

// Each cell is on a line of its own, for the sake of line-based tools.
std::string JsonReport(const Options& options, const Setup& setup, std::span<const Cell> cells);

}  // namespace rccl::perf
