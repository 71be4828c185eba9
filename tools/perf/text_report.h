// The report for people, in nccl-tests' layout. Lines that are not rows begin with '#'.
#pragma once

#include <span>
#include <string>

#include "tools/perf/options.h"
#include "tools/perf/results.h"

namespace rccl::perf {

std::string Preamble(const Options& options, const Setup& setup);

// A row is the cells of one call and mode, one for each placement. The heading suits rows like it.
std::string TableHeading(std::span<const Cell> row);
std::string TableRow(std::span<const Cell> row, int ranks);

std::string Footer(const Setup& setup, const Summary& summary);

}  // namespace rccl::perf
