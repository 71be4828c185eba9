#include "tools/perf/team.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <string>

namespace rccl::perf {

int ReportFailure(const absl::Status& status) {
  std::string message(status.message());
  std::ranges::replace(message, '\n', ' ');
  std::fprintf(stderr, "%s: %s\n", program_invocation_short_name, message.c_str());
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace rccl::perf
