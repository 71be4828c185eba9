#include "memmgr/reaper.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "gtest/gtest.h"

namespace rccl {
namespace {

constexpr absl::Duration kLong = absl::Seconds(30);

pid_t ThreadId() { return static_cast<pid_t>(syscall(SYS_gettid)); }

bool ThreadEnds(pid_t thread) {
  const absl::Time deadline = absl::Now() + kLong;
  while (access(absl::StrCat("/proc/self/task/", thread).c_str(), F_OK) == 0) {
    if (absl::Now() > deadline) return false;
    absl::SleepFor(absl::Milliseconds(1));
  }
  return true;
}

TEST(ReaperTest, RunsAndDestroysWorkOnAThreadThatEndsWhenIdle) {
  Reaper reaper;
  for (int round = 0; round < 3; ++round) {
    pid_t ran_on = 0;
    pid_t destroyed_on = 0;
    std::shared_ptr<void> captured(nullptr, [&](void*) { destroyed_on = ThreadId(); });
    reaper.Dispose([&, captured = std::move(captured)] { ran_on = ThreadId(); }, kLong);
    ASSERT_NE(ran_on, 0);
    EXPECT_NE(ran_on, ThreadId());
    EXPECT_EQ(destroyed_on, ran_on);
    EXPECT_TRUE(ThreadEnds(ran_on));
  }
}

TEST(ReaperTest, StuckWorkHoldsNobodyAndIsFinishedInOrder) {
  absl::Notification release;
  absl::Notification finished;
  std::string order;
  {
    Reaper reaper;
    const absl::Time start = absl::Now();
    reaper.Dispose(
        [&] {
          release.WaitForNotification();
          order += "a";
        },
        absl::Milliseconds(20));
    EXPECT_GE(absl::Now() - start, absl::Milliseconds(15));
    reaper.Dispose([&] { order += "b"; }, absl::ZeroDuration());
    reaper.Dispose([&] { finished.Notify(); }, absl::ZeroDuration());
  }
  EXPECT_EQ(order, "");
  release.Notify();
  ASSERT_TRUE(finished.WaitForNotificationWithTimeout(kLong));
  EXPECT_EQ(order, "ab");
}

TEST(ReaperTest, FreesOnlyOnceAllKernelsHaveEndedAndHoldsNothingUpMeanwhile) {
  Reaper reaper;
  std::atomic<bool> idle = false;
  const Traffic::Registration source = reaper.traffic()->Add([&] { return idle.load(); });
  absl::Notification freed;
  std::shared_ptr<void> memory(nullptr, [&](void*) { freed.Notify(); });
  reaper.FreeWhen([memory = std::move(memory)] { return true; }, absl::Milliseconds(30));
  bool ran = false;
  reaper.Dispose([&] { ran = true; }, kLong);
  EXPECT_TRUE(ran);
  {
    const absl::ReaderMutexLock launch(reaper.traffic()->launching());
    idle = true;
    EXPECT_FALSE(freed.WaitForNotificationWithTimeout(absl::Milliseconds(60)));
  }
  EXPECT_TRUE(freed.WaitForNotificationWithTimeout(kLong));
}

// Exits while work that takes `duration` is running.
void ExitWhileBusy(absl::Duration duration) {
  std::atexit([] { std::fputs("runtime gone.", stderr); });
  static absl::Notification* const started = new absl::Notification;
  static absl::Notification* const exiting = new absl::Notification;
  Reaper reaper;
  reaper.Dispose(
      [duration] {
        started->Notify();
        exiting->WaitForNotification();
        absl::SleepFor(duration);
        std::fputs("freed.", stderr);
      },
      absl::ZeroDuration());
  started->WaitForNotification();
  std::atexit([] { exiting->Notify(); });
  std::exit(3);
}

TEST(ReaperTest, ExitWaitsForRunningWorkButNotForStuckWork) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ExitWhileBusy(absl::Milliseconds(10)), testing::ExitedWithCode(3),
              "^freed.runtime gone.$");
  EXPECT_EXIT(ExitWhileBusy(absl::InfiniteDuration()), testing::ExitedWithCode(3),
              "^runtime gone.$");
}

// Gives a reaper work from an exit handler that runs after the reaper's own.
void DisposeWhileExiting() {
  std::atexit([] {
    std::shared_ptr<void> captured(nullptr, [](void*) { std::fputs("destroyed.", stderr); });
    Reaper().Dispose([captured = std::move(captured)] { std::fputs("ran.", stderr); }, kLong);
    std::fputs("returned.", stderr);
  });
  Reaper().Dispose([] {}, kLong);
  std::exit(3);
}

TEST(ReaperTest, StartsNoWorkOnceTheProcessIsExiting) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(DisposeWhileExiting(), testing::ExitedWithCode(3), "^returned.$");
}

}  // namespace
}  // namespace rccl
