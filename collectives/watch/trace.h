// RCCL_TRACE: a timeline of the application's calls.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "base/unique_fd.h"
#include "collectives/watch/call_history.h"

namespace rccl {

// Each event is one write that appends, so threads and processes need no lock. Thread-safe.
class Trace {
 public:
  // Null if `file` is empty, or cannot be opened, which is logged.
  static std::shared_ptr<Trace> Open(std::string_view file);

  explicit Trace(UniqueFd file) : file_(std::move(file)) {}

  // The last batch of `history`, on this thread, for as long as this lives.
  class Slice {
   public:
    Slice() = default;  // Of no trace.
    Slice(const std::shared_ptr<Trace>& trace, const CallHistory& history, uint64_t communicator,
          int rank)
        : trace_(trace) {
      trace_->Begin(history, communicator, rank);
    }
    Slice(Slice&&) = default;
    ~Slice() {
      if (trace_ != nullptr) trace_->Write('E', "");
    }

   private:
    std::shared_ptr<Trace> trace_;
  };

 private:
  void Begin(const CallHistory& history, uint64_t communicator, int rank);
  void Write(char phase, std::string_view more_fields);

  const UniqueFd file_;
  std::atomic<bool> broken_ = false;
};

}  // namespace rccl
