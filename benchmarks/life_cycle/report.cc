#include "benchmarks/life_cycle/report.h"

#include <algorithm>
#include <cstdio>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"

namespace rccl::life_cycle {

double Worst(perf::Team& team, double value) {
  return std::ranges::max(team.Gather<double>({&value, 1}));
}

void Report::Figure(std::string_view name, double value, std::string_view unit,
                    std::optional<double> most) {
  const double worst = Worst(team_, value);
  std::string line = absl::StrFormat("%-64s %9.*f %-3s", name, unit.empty() ? 0 : 2, worst, unit);
  if (most) {
    const bool met = worst <= *most;
    missed_ += met ? 0 : 1;
    absl::StrAppendFormat(&line, "  at most %4g %-3s  %s", *most, unit, met ? "ok" : "MISSED");
  }
  Print(absl::StripTrailingAsciiWhitespace(line));
}

void Report::Note(std::string_view text) { Print("# " + absl::Utf8SafeCEscape(text)); }

void Report::Print(std::string_view line) {
  if (team_.rank() != 0) return;
  absl::PrintF("%s\n", line);
  std::fflush(stdout);
}

}  // namespace rccl::life_cycle
