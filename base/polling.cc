#include "base/polling.h"

#include <algorithm>

#include "absl/time/clock.h"

namespace rccl {

bool PollUntil(absl::FunctionRef<bool()> done, absl::Duration limit) {
  const absl::Time deadline = absl::Now() + limit;
  for (absl::Duration pause = absl::Microseconds(20); !done();
       pause = std::min(2 * pause, absl::Milliseconds(2))) {
    if (absl::Now() >= deadline) return false;
    absl::SleepFor(pause);
  }
  return true;
}

}  // namespace rccl
