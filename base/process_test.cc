// Status, the log, descriptors, threads and cancellation.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <csignal>
#include <fstream>
#include <iterator>
#include <memory>
#include <new>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "base/cancellation.h"
#include "base/log.h"
#include "base/status_matchers.h"
#include "base/thread.h"
#include "base/unique_fd.h"

namespace rccl {
namespace {

TEST(Status, SystemErrorsNeverLookLikeTheCallersOrAPeersFault) {
  EXPECT_EQ(SystemError(EINVAL, "mmap"), absl::UnknownError("mmap: Invalid argument"));
  EXPECT_EQ(SystemError(ECONNREFUSED, "connect").code(), absl::StatusCode::kUnknown);
  EXPECT_EQ(SystemError(EMFILE, "open").code(), absl::StatusCode::kResourceExhausted);
}

TEST(Status, ContextKeepsTheCode) {
  EXPECT_EQ(WithContext(absl::AbortedError("b"), "a"), absl::AbortedError("a: b"));
  EXPECT_OK(WithContext(absl::OkStatus(), "a"));
}

TEST(Status, MacrosStopAtTheFirstError) {
  const auto twice = [](const absl::Status& first,
                        absl::StatusOr<std::unique_ptr<int>> second) -> absl::StatusOr<int> {
    RETURN_IF_ERROR(first);
    ASSIGN_OR_RETURN(const std::unique_ptr<int> value, std::move(second));
    return 2 * *value;
  };
  EXPECT_EQ(twice(absl::OkStatus(), std::make_unique<int>(4)).value_or(0), 8);
  EXPECT_EQ(twice(absl::AbortedError("1"), absl::AbortedError("2")).status().message(), "1");
  EXPECT_EQ(twice(absl::OkStatus(), absl::AbortedError("2")).status().message(), "2");
}

class LogTest : public testing::Test {
 protected:
  ~LogTest() override { ConfigureLog(LogLevel::kError, ""); }

  static std::string Host() {
    char name[HOST_NAME_MAX + 1] = {};
    gethostname(name, HOST_NAME_MAX);
    return name;
  }
  static std::string Line(std::string_view text) {
    return absl::StrCat(Host(), ":", getpid(), " RCCL ", text, "\n");
  }
};

TEST_F(LogTest, ByDefaultOnlyErrorsArePrintedButWarningsAreKept) {
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  Log(LogLevel::kError, "100%s");
  Log(LogLevel::kWarn, "quiet");
  Log(LogLevel::kInfo, "dropped");
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), Line("ERROR 100%s"));
  EXPECT_EQ(LastWarning(), "quiet");
}

TEST_F(LogTest, AppendsToTheFileNamedForHostAndProcess) {
  const std::string path = absl::StrCat(testing::TempDir(), Host(), " ", getpid());
  std::ofstream(path) << "before\n";
  ConfigureLog(LogLevel::kInfo, testing::TempDir() + "%h %p");
  Log(LogLevel::kInfo, "one");
  Log(LogLevel::kTrace, "dropped");
  Log(LogLevel::kError, "two");
  std::ifstream file(path);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}),
            "before\n" + Line("INFO one") + Line("ERROR two"));
}

TEST_F(LogTest, AFileThatCannotBeOpenedLosesNoLine) {
  ConfigureLog(LogLevel::kInfo, testing::TempDir() + "no/such/folder");
  EXPECT_TRUE(LastWarning().starts_with("NCCL_DEBUG_FILE: cannot open")) << LastWarning();
  testing::internal::CaptureStdout();
  Log(LogLevel::kInfo, "kept");
  EXPECT_EQ(testing::internal::GetCapturedStdout(), Line("INFO kept"));
}

TEST_F(LogTest, SubsystemsFilterOnlyInformation) {
  ConfigureLog(LogLevel::kInfo, "", static_cast<uint64_t>(Subsystem::kNet));
  testing::internal::CaptureStdout();
  Log(LogLevel::kInfo, "dropped");
  Log(LogLevel::kInfo, "net", Subsystem::kNet);
  Log(LogLevel::kWarn, "warning");
  EXPECT_EQ(testing::internal::GetCapturedStdout(), Line("INFO net") + Line("WARN warning"));
}

TEST_F(LogTest, AnAlertIsPrintedByDefaultAndIsNoLastError) {
  Log(LogLevel::kWarn, "the cause");
  testing::internal::CaptureStderr();
  Alert("late");
  EXPECT_EQ(testing::internal::GetCapturedStderr(), Line("WARN late"));
  EXPECT_EQ(LastWarning(), "the cause");
}

TEST_F(LogTest, AnAlertDoesNotWaitForAFullPipe) {
  int ends[2];
  ASSERT_EQ(pipe2(ends, O_NONBLOCK | O_CLOEXEC), 0);
  const UniqueFd in(ends[0]);
  const UniqueFd out(ends[1]);
  // Opened anew, so the log's own writes would block.
  ConfigureLog(LogLevel::kError, absl::StrCat("/proc/self/fd/", out.get()));
  std::string page(4096, 'x');
  while (write(out.get(), page.data(), page.size()) > 0) continue;
  Alert("dropped");
  while (read(in.get(), page.data(), page.size()) > 0) continue;
  Alert("kept");
  page.resize(std::max<ssize_t>(read(in.get(), page.data(), page.size()), 0));
  EXPECT_EQ(page, Line("WARN kept"));
}

TEST(CheckDeathTest, NamesTheCondition) {
  EXPECT_DEATH(RCCL_CHECK(getpid() < 0), "process_test.cc:[0-9]+: expected getpid");
}

int OpenNull() { return open("/dev/null", O_RDONLY | O_CLOEXEC); }
bool IsOpen(int fd) { return fcntl(fd, F_GETFD) >= 0; }

TEST(UniqueFd, HasOneOwner) {
  EXPECT_FALSE(UniqueFd(-5).valid());
  const int first = OpenNull();
  const int second = OpenNull();
  {
    UniqueFd owner(first);
    owner = UniqueFd(second);
    EXPECT_FALSE(IsOpen(first));
    const UniqueFd heir = std::move(owner);
    EXPECT_EQ(heir.get(), second);
    EXPECT_TRUE(IsOpen(second));
  }
  EXPECT_FALSE(IsOpen(second));
}

TEST(UniqueFd, ADuplicateOutlivesTheOriginalButNotExec) {
  ASSERT_OK_AND_ASSIGN(const UniqueFd copy, UniqueFd(OpenNull()).Duplicate());
  EXPECT_EQ(fcntl(copy.get(), F_GETFD), FD_CLOEXEC);
  EXPECT_FALSE(UniqueFd().Duplicate().ok());
}

TEST(UniqueFd, AForkedChildLosesOwnedDescriptorsAndNoOthers) {
  UniqueFd owned(OpenNull());
  const int number = owned.get();
  const int applications = UniqueFd(OpenNull()).get();
  ASSERT_EQ(dup2(number, applications), applications);  // A number that was owned once.
  const int generation = ForkGeneration();
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    if (IsOpen(number)) _exit(1);
    if (!IsOpen(applications)) _exit(2);
    if (ForkGeneration() != generation + 1) _exit(3);
    dup2(applications, number);
    owned.Reset();  // The number now means another file.
    _exit(IsOpen(number) ? 0 : 4);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0) << "exit code " << WEXITSTATUS(status);
  EXPECT_TRUE(IsOpen(number));
  EXPECT_EQ(ForkGeneration(), generation);
  close(applications);
}

bool IsBlocked(int signal) {
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  return sigismember(&mask, signal) == 1;
}

TEST(Thread, IsNamedTakesNoSignalsAndIsJoined) {
  char name[16] = {};
  bool blocked = false;
  EXPECT_OK(Thread::Start("rccl-test", [&] {
    absl::SleepFor(absl::Milliseconds(10));
    pthread_getname_np(pthread_self(), name, sizeof name);
    blocked = IsBlocked(SIGINT) && IsBlocked(SIGUSR1);
  }));
  EXPECT_STREQ(name, "rccl-test");
  EXPECT_TRUE(blocked);
  EXPECT_FALSE(IsBlocked(SIGUSR1));
}

TEST(Thread, OutlivesItsObjectWhenDetached) {
  const auto go = std::make_shared<absl::Notification>();
  const auto done = std::make_shared<absl::Notification>();
  {
    ASSERT_OK_AND_ASSIGN(Thread thread, Thread::Start("rccl-test", [go, done] {
                           if (go->WaitForNotificationWithTimeout(absl::Seconds(20))) {
                             done->Notify();
                           }
                         }));
    thread.Detach();
  }
  go->Notify();
  EXPECT_TRUE(done->WaitForNotificationWithTimeout(absl::Seconds(20)));
}

TEST(Cancellation, ExactlyOneOfManyCausesStays) {
  Cancellation cancellation;
  EXPECT_OK(cancellation.cause());
  std::atomic<int> winners = 0;
  std::atomic<int> winner = -1;
  {
    std::vector<Thread> threads(8);
    for (int i = 0; i < 8; ++i) {
      ASSERT_OK_AND_ASSIGN(threads[i], Thread::Start("rccl-test", [&, i] {
                             if (!cancellation.Cancel(absl::AbortedError(absl::StrCat(i)))) return;
                             ++winners;
                             winner = i;
                           }));
    }
  }
  EXPECT_EQ(winners, 1);
  EXPECT_TRUE(cancellation.cancelled());
  EXPECT_EQ(cancellation.cause(), absl::AbortedError(absl::StrCat(winner.load())));
}

TEST(WaitLimit, ACauseComesBeforeTheDeadline) {
  Cancellation cancellation;
  EXPECT_OK(WaitLimit().Check());
  EXPECT_OK((WaitLimit{absl::Now() + absl::Hours(1), &cancellation}.Check()));
  const WaitLimit late{absl::Now() - absl::Seconds(1), &cancellation};
  EXPECT_EQ(late.Check().code(), absl::StatusCode::kDeadlineExceeded);
  cancellation.Cancel(absl::UnavailableError("rank 3 left"));
  EXPECT_EQ(late.Check(), absl::UnavailableError("rank 3 left"));
}

TEST(ThreadDeathTest, OneThatFindsNoMemorySaysSo) {
  EXPECT_DEATH(Thread::Start("rccl-test", [] { throw std::bad_alloc(); }).IgnoreError(),
               "thread rccl-test found no memory");
}

}  // namespace
}  // namespace rccl
