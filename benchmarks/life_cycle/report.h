// Figures over all ranks, beside their targets.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>

#include "tools/perf/team.h"

namespace rccl::life_cycle {

// The greatest of the ranks' values. Collective.
double Worst(perf::Team& team, double value);

class Stopwatch {
 public:
  double ElapsedMs() const {
    return std::chrono::duration<double, std::milli>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

// Rank 0 prints each line at once, so that a later failure loses none.
class Report {
 public:
  explicit Report(perf::Team& team) : team_(team) {}

  // The worst rank's `value`, which misses the target if it is above `most`. Without a unit it is a
  // count. Collective.
  void Figure(std::string_view name, double value, std::string_view unit,
              std::optional<double> most = std::nullopt);
  void Note(std::string_view text);

  // The same on all ranks.
  int missed() const { return missed_; }

 private:
  void Print(std::string_view line);

  perf::Team& team_;
  int missed_ = 0;
};

}  // namespace rccl::life_cycle
