#include "collectives/watch/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rccl {
namespace {

// The question of a rank that will log the report.
constexpr std::string_view kForLog = "log";

// Time for the failure itself to spread.
constexpr absl::Duration kReportAfterFailure = absl::Milliseconds(500);
constexpr absl::Duration kAnswerTime = absl::Seconds(1);
// Time in which this process was suspended does not count.
constexpr absl::Duration kLongestLook = absl::Seconds(1);
// A GPU that is shared in time slices may show no sign of a wait at one look.
constexpr int kLooksToEndAWait = 3;

}  // namespace

Watchdog::Watchdog(Team& team, const Health& health, const CallHistory& history, StatusDesk& desk,
                   const Settings& settings)
    : team_(team),
      health_(health),
      history_(history),
      desk_(desk),
      warn_after_(settings.warn_after),
      exit_after_(settings.hold_on_error ? absl::InfiniteDuration() : settings.exit_after),
      stagger_(2 * kLookInterval * std::log2(1 + team.rank())),
      logs_to_file_(!settings.debug_file.empty()),
      due_(warn_after_ + stagger_) {
  team.AnswerRollCalls([this](std::string_view question) {
    if (question == kForLog) heard_call_.store(true, std::memory_order_relaxed);
    return Standing::Of(history_, waiting_.load(std::memory_order_relaxed)).Encode();
  });
}

void Watchdog::Look(absl::Time now, Waits waits, bool held_unread) {
  const absl::Duration elapsed =
      std::clamp(now - std::exchange(last_look_, now), absl::ZeroDuration(), kLongestLook);
  // Work that still completes is not held.
  if (waits.begun) unread_ = absl::ZeroDuration();
  if (held_unread) {
    unread_ += elapsed;
    if (unread_ > exit_after_) EndProcess();
  }
  TimeTrouble(elapsed, waits);
  desk_.Poll(now);
  Inquire(elapsed);
}

void Watchdog::TimeTrouble(absl::Duration elapsed, Waits waits) {
  idle_looks_ = waits.continued ? 0 : std::min(idle_looks_ + 1, kLooksToEndAWait);
  // Only a wait that has lasted from one look to the next counts.
  const bool waiting =
      !waits.begun && (waits.continued || (waiting_.load(std::memory_order_relaxed) &&
                                           idle_looks_ < kLooksToEndAWait));
  waiting_.store(waiting, std::memory_order_relaxed);

  if (!failed_ && health_.failure().cancelled()) {
    failed_ = true;
    trouble_ = absl::ZeroDuration();
    due_ = health_.deliberate() ? absl::InfiniteDuration() : kReportAfterFailure + stagger_;
    if (inquiry_) inquiry_->for_log = false;
  } else if (failed_ || waiting) {
    trouble_ += elapsed;
  } else {
    trouble_ = absl::ZeroDuration();
    due_ = warn_after_ + stagger_;
    if (inquiry_) inquiry_->for_log = false;
  }
  // This rank hears its own calls too.
  if (heard_call_.exchange(false, std::memory_order_relaxed) && trouble_ > absl::ZeroDuration()) {
    due_ = failed_ ? absl::InfiniteDuration() : std::max(6 * warn_after_, 2 * trouble_) + stagger_;
  }
}

void Watchdog::Inquire(absl::Duration elapsed) {
  if (!inquiry_) {
    const Inquiry wanted = {.for_log = trouble_ >= due_, .for_desk = desk_.TakeOrder(desk_round_)};
    if (!wanted.for_log && !wanted.for_desk) return;
    team_.CallRoll(std::string(wanted.for_log ? kForLog : ""));
    inquiry_ = wanted;
    return;
  }
  Inquiry& inquiry = *inquiry_;
  if (desk_.TakeOrder(desk_round_)) inquiry.for_desk = true;
  const std::optional<Report> report = Collect(inquiry, elapsed);
  if (!report) return;
  const std::string text = Write(*report);
  if (inquiry.for_log) Alert(text);
  if (inquiry.for_desk) desk_.Deliver(desk_round_, text);
  inquiry_.reset();
}

std::optional<Report> Watchdog::Collect(Inquiry& inquiry, absl::Duration elapsed) {
  const std::map<int, std::string> answers = team_.Answers();
  const bool more = std::exchange(inquiry.answers, answers.size()) != answers.size();
  inquiry.quiet = more ? absl::ZeroDuration() : inquiry.quiet + elapsed;
  Report report = {.rank = team_.rank(), .own_calls = history_.Last()};
  for (const auto& [rank, bytes] : answers) {
    if (auto standing = Standing::Decode(bytes, team_.size())) {
      report.standings[rank] = *std::move(standing);
    }
  }
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (report.standings.contains(rank)) continue;
    (health_.HasDeparted(rank) ? report.departed : report.silent).push_back(rank);
  }
  if (!report.silent.empty() && inquiry.quiet < kAnswerTime) return std::nullopt;
  return report;
}

std::string Watchdog::Write(const Report& report) const {
  std::string text = absl::StrCat("communicator ", absl::Hex(team_.id()), " of size ", team_.size(),
                                  ": ", team_.Describe(team_.rank()));
  if (failed_) {
    absl::StrAppend(&text, " has stopped: ", health_.failure().cause().message());
    return text + report.Details();
  }
  if (trouble_ > absl::ZeroDuration()) {
    absl::StrAppend(&text, " has waited ",
                    absl::FormatDuration(absl::Trunc(trouble_, absl::Milliseconds(100))));
  } else {
    text += " is not waiting";
  }
  const std::string verdict = report.Verdict([&](int rank) { return team_.Describe(rank); });
  if (!verdict.empty()) absl::StrAppend(&text, "; ", verdict);
  return text + report.Details();
}

void Watchdog::EndProcess() const {
  const std::string text = absl::StrCat(
      "ending the process, since a failure has held a stream for ",
      absl::FormatDuration(exit_after_),
      " and the application has not asked about it (RCCL_ON_ERROR=hold forbids this): ",
      health_.failure().cause().message());
  Alert(text, LogLevel::kError);
  if (logs_to_file_) {
    ConfigureLog(LogLevel::kError, "");
    Alert(text, LogLevel::kError);
  }
  // Handlers at exit would wait for the stream.
  _exit(EXIT_FAILURE);
}

}  // namespace rccl
