// A rank's device and its stream, which all contenders share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "base/backend.h"
#include "tools/perf/action.h"
#include "tools/perf/pattern_job.h"

namespace rccl::perf {

// Belongs to the thread that made it.
class Workspace {
 public:
  virtual ~Workspace() = default;

  virtual Backend backend() const = 0;
  // Null on the CPU.
  virtual void* stream() = 0;

  // Plain memory that lasts as long as the workspace. May wait for every kernel on the device.
  // No other call allocates device memory.
  virtual absl::StatusOr<std::byte*> Allocate(size_t size_bytes) = 0;

  // Whether the two fp8 types mean the FNUZ kinds on this device.
  virtual bool HasFnuzFloats() const = 0;

  // Replaces the patterns that jobs refer to.
  virtual absl::Status LoadPatterns(std::span<const std::byte> patterns) = 0;
  // In stream order.
  virtual absl::Status Run(const PatternJob& job) = 0;
  // Waits, and returns how many elements have differed since the last call.
  virtual absl::StatusOr<uint64_t> TakeWrongCount() = 0;
  // Returns when the stream is idle.
  virtual absl::Status Wait() = 0;

  // Captures `work` in a graph, which the result owns and replays. GPUs only.
  virtual absl::StatusOr<Action> Capture(Action& work) = 0;
};

}  // namespace rccl::perf
