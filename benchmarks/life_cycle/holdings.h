// What a process holds.
#pragma once

#include <chrono>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "tools/perf/team.h"

namespace rccl::life_cycle {

struct Holdings {
  double descriptors = 0;
  double threads = 0;
  double mappings = 0;
  double resident_mib = 0;
  double heap_kib = 0;  // What malloc has handed out.
  // The negative of the GPU's free memory, so only differences mean anything. It moves with every
  // process on the GPU. 0 on the CPU.
  double device_mib = 0;

  Holdings operator-(const Holdings& before) const;
};

// `driver` is null on the CPU.
absl::StatusOr<Holdings> ReadHoldings(gpu::Driver* driver);

// Libraries free in the background. This reads once no rank's descriptors, threads, mappings or
// device memory have moved for `quiet`, or after 5 s. Collective.
absl::StatusOr<Holdings> SettledHoldings(
    perf::Team& team, gpu::Driver* driver,
    std::chrono::milliseconds quiet = std::chrono::milliseconds(300));

}  // namespace rccl::life_cycle
