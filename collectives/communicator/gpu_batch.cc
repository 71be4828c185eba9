#include "collectives/communicator/gpu_batch.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/gpu/scopes.h"
#include "base/status.h"

namespace rccl {
namespace {

GpuExecutor& ExecutorOf(const Share& share) { return *share.engine().gpu(); }
gpu::Stream StreamOf(const Share& share, size_t index = 0) {
  return static_cast<gpu::Stream>(share.streams[index]);
}

absl::Status CheckCaptures(std::span<const Share> shares) {
  if (shares.size() == 1 && shares[0].streams.size() == 1) return absl::OkStatus();
  size_t captured = 0;
  for (const Share& share : shares) {
    gpu::GpuDevice& device = ExecutorOf(share).device();
    const gpu::ContextScope scope(device.driver(), device.context());
    RETURN_IF_ERROR(scope.status());
    ASSIGN_OR_RETURN(const auto first, device.driver().CaptureOf(StreamOf(share)));
    for (size_t i = 1; i < share.streams.size(); ++i) {
      ASSIGN_OR_RETURN(const auto other, device.driver().CaptureOf(StreamOf(share, i)));
      if (first && other ? first->id != other->id : first || other) {
        return absl::FailedPreconditionError(
            "a communicator's streams in one group must be in the same graph capture, or in none");
      }
    }
    captured += first ? 1 : 0;
  }
  if (captured == 0 || captured == shares.size()) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the communicators of one group must all be captured in graphs, or none");
}

// `ranks` are this thread's of one communicator.
absl::Status LaunchCollectives(std::span<const Share> ranks) {
  absl::InlinedVector<std::span<const Call>, 8> rests;
  for (const Share& share : ranks) rests.emplace_back(share.collectives);
  // Whoever is furthest behind: a launch queue that one rank had filled would wait for the others
  // for ever.
  for (;;) {
    const auto rest = std::ranges::max_element(rests, {}, &std::span<const Call>::size);
    if (rest->empty()) return absl::OkStatus();
    const Share& share = ranks[rest - rests.begin()];
    RETURN_IF_ERROR(ExecutorOf(share).LaunchSome(*rest, StreamOf(share)));
  }
}

absl::Status LaunchSignals(std::span<const Share> ranks, Direction direction) {
  for (const Share& share : ranks) {
    if (!share.signals.Has(direction)) continue;
    RETURN_IF_ERROR(ExecutorOf(share).Launch(share.signals, direction, StreamOf(share)));
  }
  return absl::OkStatus();
}

absl::Status LaunchCommunicator(std::span<const Share> ranks) {
  for (const Share& share : ranks) {
    for (size_t i = 1; i < share.streams.size(); ++i) {
      RETURN_IF_ERROR(ExecutorOf(share).Chain(StreamOf(share, i), StreamOf(share)));
    }
  }
  RETURN_IF_ERROR(LaunchCollectives(ranks));
  RETURN_IF_ERROR(LaunchSignals(ranks, kSend));
  for (const Share& share : ranks) {
    for (const Bundle& bundle : share.bundles) {
      RETURN_IF_ERROR(ExecutorOf(share).Launch(bundle, StreamOf(share)));
    }
  }
  RETURN_IF_ERROR(LaunchSignals(ranks, kReceive));
  for (const Share& share : ranks) {
    for (size_t i = 1; i < share.streams.size(); ++i) {
      RETURN_IF_ERROR(ExecutorOf(share).Chain(StreamOf(share), StreamOf(share, i)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status LaunchOnGpus(std::span<const Share> shares) {
  RETURN_IF_ERROR(CheckCaptures(shares));
  for (auto first = shares.begin(); first != shares.end();) {
    const auto last = std::find_if(first, shares.end(), [&](const Share& share) {
      return share.communicator->id() != first->communicator->id();
    });
    RETURN_IF_ERROR(LaunchCommunicator({std::exchange(first, last), last}));
  }
  return absl::OkStatus();
}

}  // namespace rccl
