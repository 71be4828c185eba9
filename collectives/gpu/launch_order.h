// Keeps one communicator's kernels in the order of their calls, across streams and graphs.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "base/gpu/owned.h"

namespace rccl {

// One event stands for the latest launch. An eager launch waits for it and records it. A graph
// waits for it in a node before its first kernel, and records it in a node after its last; between
// its own kernels it has only edges, which cost nothing.
//
// Not thread-safe, but for Idle. The context must be current.
class LaunchOrder {
 public:
  LaunchOrder(gpu::Driver& driver, gpu::OwnedEvent event)
      : driver_(driver), latest_(std::move(event)) {}

  // Around the launches of one call. After a failed Before, skip After.
  absl::Status Before(gpu::Stream stream);
  // For a caller that has just asked for the stream's `capture`.
  absl::Status Before(gpu::Stream stream, const std::optional<gpu::Capture>& capture);
  absl::Status After(gpu::Stream stream);
  // Between the two: the id of the stream's capture.
  std::optional<uint64_t> capture() const {
    return capturing_ != nullptr ? std::optional(capturing_->id) : std::nullopt;
  }

  // Whether all that was launched or replayed so far has finished.
  absl::StatusOr<bool> Idle() const { return driver_.EventDone(latest_.get()); }

 private:
  struct CaptureState {
    uint64_t id = 0;
    gpu::GraphNode last_kernel = nullptr;
    gpu::GraphNode record = nullptr;
  };

  absl::Status BeforeCaptured(gpu::Stream stream, const gpu::Capture& capture);

  gpu::Driver& driver_;
  const gpu::OwnedEvent latest_;
  bool in_graphs_ = false;  // A replay may have recorded the event.
  std::optional<uint64_t> last_stream_;
  // Several captures may be open at once; a new one replaces the oldest.
  std::array<CaptureState, 16> captures_;
  size_t capture_count_ = 0;
  CaptureState* capturing_ = nullptr;  // Between Before and After.
};

}  // namespace rccl
