// Serves `rccl-info status` with a report from each communicator of the process.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "base/unique_fd.h"

namespace rccl {

// One caller at a time. Never blocks. For the one thread that runs the watchdogs.
class StatusDesk {
 public:
  // If it cannot listen, it tries again as it is polled.
  StatusDesk();

  // `now` is a SteadyNow() time.
  void Poll(absl::Time now);

  // Whether a report is wanted from somebody who last promised one in `round`, which then changes.
  bool TakeOrder(uint64_t& round);
  void Deliver(uint64_t round, std::string_view report);

 private:
  UniqueFd listener_;
  UniqueFd caller_;
  absl::Time next_poll_ = absl::InfinitePast();
  absl::Time called_at_;
  uint64_t round_ = 0;
  bool gathering_ = false;
  int promised_ = 0;
  std::string text_;
};

}  // namespace rccl
