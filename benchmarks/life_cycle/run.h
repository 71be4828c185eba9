// Runs the parts, each on processes of its own.
#pragma once

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "benchmarks/life_cycle/library.h"
#include "benchmarks/life_cycle/options.h"

namespace rccl::life_cycle {

// What each rank calls first, in this order.
struct Openers {
  absl::FunctionRef<absl::StatusOr<gpu::Driver*>()> driver;
  absl::FunctionRef<absl::StatusOr<Library>()> library;
};

// Returns the exit status. A part that fails does not keep the next from running. Forks, so the
// caller must have no threads and no GPU runtime.
absl::StatusOr<int> RunParts(const Options& options, const Openers& open);

}  // namespace rccl::life_cycle
