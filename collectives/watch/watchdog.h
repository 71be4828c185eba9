// Sees to it that no wait of a rank goes on without a word.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "base/settings.h"
#include "collectives/call/health.h"
#include "collectives/call/waits.h"
#include "collectives/watch/call_history.h"
#include "collectives/watch/report.h"
#include "collectives/watch/status_desk.h"
#include "transport/control/team.h"

namespace rccl {

// After a long wait or a failure it calls the roll and logs the report. Higher ranks wait a little
// longer, and a rank that hears another's call keeps quiet, so that a communicator logs about one.
// It also ends a process that never asks about a failure that holds its stream.
//
// Borrows its arguments, and must outlive `team`. Look is for the thread that polls `desk`.
class Watchdog {
 public:
  static constexpr absl::Duration kLookInterval = absl::Milliseconds(100);

  Watchdog(Team& team, const Health& health, const CallHistory& history, StatusDesk& desk,
           const Settings& settings);

  // Every kLookInterval; `now` is a SteadyNow() time. `held_unread` says that a failure holds a
  // stream, and that the application has not been told of it.
  void Look(absl::Time now, Waits waits, bool held_unread);

 private:
  struct Inquiry {
    absl::Duration quiet = absl::ZeroDuration();  // Since the last answer.
    size_t answers = 0;
    bool for_log = false;
    bool for_desk = false;
  };

  void TimeTrouble(absl::Duration elapsed, Waits waits);
  void Inquire(absl::Duration elapsed);
  // Nothing while more answers may come.
  std::optional<Report> Collect(Inquiry& inquiry, absl::Duration elapsed);
  std::string Write(const Report& report) const;
  [[noreturn]] void EndProcess() const;

  Team& team_;
  const Health& health_;
  const CallHistory& history_;
  StatusDesk& desk_;
  const absl::Duration warn_after_;
  const absl::Duration exit_after_;
  const absl::Duration stagger_;
  const bool logs_to_file_;

  // Shared with the control thread. Relaxed: they guard nothing.
  std::atomic<bool> waiting_ = false;
  std::atomic<bool> heard_call_ = false;

  absl::Time last_look_ = absl::InfiniteFuture();
  int idle_looks_ = 0;
  bool failed_ = false;
  absl::Duration trouble_;  // How long the wait has lasted, or the failure.
  absl::Duration due_;      // At how much of that the next report is.
  absl::Duration unread_;
  uint64_t desk_round_ = 0;
  std::optional<Inquiry> inquiry_;
};

}  // namespace rccl
