// A stream for CPU ranks.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "base/thread.h"
#include "base/turns.h"

namespace rccl {

// A thread, and the order of the work that names the stream. Work that names several runs on one's
// thread, in a turn of each. Thread-safe. Destroying it waits for nothing, and its work still runs.
class HostStream {
 public:
  // What work needs of each of its streams, which it may outlive.
  class Order {
   public:
    Turns& turns() { return turns_; }
    // Keeps the first.
    void Fail(const absl::Status& cause);
    absl::Status TakeFailure();

   private:
    Turns turns_;
    std::mutex mutex_;
    absl::Status failure_;
  };

  static absl::StatusOr<std::shared_ptr<HostStream>> Create();
  ~HostStream();

  const std::shared_ptr<Order>& order() const { return order_; }
  // In the order of the tickets that the jobs have taken.
  void Post(absl::AnyInvocable<void() &&> job);

 private:
  struct Queue;
  HostStream();

  const std::shared_ptr<Order> order_ = std::make_shared<Order>();
  const std::shared_ptr<Queue> queue_;
  Thread thread_;
};

}  // namespace rccl
