// Ranks as real processes, which exit, are killed and run short of descriptors.
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_matchers.h"
#include "transport/control/control_plane.h"
#include "transport/control/test_ranks.h"

// Forking while the control thread runs is what applications do.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is ThreadSanitizer's.
extern "C" const char* __tsan_default_options() { return "die_after_fork=0"; }

namespace rccl {
namespace {

using enum absl::StatusCode;

// Also gives up the privilege that would lift the kernel's limit on descriptors in flight.
void LimitDescriptors(rlim_t most) {
  rlimit limit = {};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = most;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  __user_cap_data_struct none[2] = {};
  ASSERT_EQ(syscall(SYS_capset, &header, none), 0);
}

// Sends first, all of it, and only then receives: the most descriptors that can wait at once.
void ExchangeDescriptors(Team& team) {
  const UniqueFd own = FileHolding(team.rank());
  for (int to = 0; to < team.size(); ++to) {
    ASSERT_OK_AND_ASSIGN(UniqueFd copy, own.Duplicate());
    ASSERT_OK(team.Send(to, 0, {"", std::move(copy)}));
  }
  ASSERT_OK(team.AllGather("", Patiently()));
  for (int from = 0; from < team.size(); ++from) {
    ASSERT_OK_AND_ASSIGN(const Letter letter, team.Receive(from, 0, Patiently()));
    EXPECT_EQ(ValueIn(letter.fd), from);
  }
}

[[noreturn]] void ExitAtOnce() {
  fflush(stdout);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

// The parameter is whether there are Unix sockets.
class ProcessTest : public testing::TestWithParam<bool> {
 protected:
  struct Shared {
    UniqueId id;
    std::atomic<bool> has_id;
    std::atomic<int> count;
    std::atomic<bool> go;
  };

  void SetUp() override {
    void* const memory =
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ASSERT_NE(memory, MAP_FAILED);
    shared_ = new (memory) Shared{};
  }
  void TearDown() override { munmap(shared_, sizeof(Shared)); }

  // The children never tear their planes down.
  void Fork(int count, const std::function<void(int, ControlPlane&)>& body) {
    for (int i = 0; i < count; ++i) {
      fflush(stdout);
      const pid_t child = fork();
      ASSERT_GE(child, 0);
      if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        const auto plane = timeout_of_ ? ControlPlane::Start("lo", {.unix_sockets = GetParam(),
                                                                    .peer_timeout = timeout_of_(i)})
                                             .value()
                                       : StartOnLoopback(GetParam());
        body(i, *plane);
        ExitAtOnce();
      }
      children_.push_back(child);
    }
  }
  void Stop(int child) {
    kill(children_[child], SIGSTOP);
    waitpid(children_[child], nullptr, WUNTRACED);
  }
  void Kill(int child) {
    kill(children_[child], SIGKILL);
    waitpid(std::exchange(children_[child], 0), nullptr, 0);
  }
  void Reap() {
    for (const pid_t child : std::exchange(children_, {})) {
      int status = 0;
      if (child != 0) waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    }
  }

  void Publish(ControlPlane& maker) {
    shared_->id = maker.MakeId().value();
    shared_->has_id = true;
  }
  // Rank 0 makes the id, unless there is one.
  absl::StatusOr<std::unique_ptr<Team>> Join(ControlPlane& plane, int rank, int size) {
    if (rank == 0 && !shared_->has_id) Publish(plane);
    EXPECT_TRUE(Eventually([&] { return shared_->has_id.load(); }));
    return plane.Join(shared_->id, rank, size, "", Patiently());
  }

  Shared* shared_ = nullptr;
  std::vector<pid_t> children_;
  std::function<absl::Duration(int child)> timeout_of_;  // Optional.
};

INSTANTIATE_TEST_SUITE_P(, ProcessTest, testing::Bool());

TEST_P(ProcessTest, RanksForkedAfterTheIdMayExitRightAfterTheirLastCall) {
  const auto maker = StartOnLoopback(GetParam());
  constexpr int kSize = 7;
  for (int round = 0; round < 5; ++round) {
    Publish(*maker);
    Fork(kSize, [&](int rank, ControlPlane& plane) {
      ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, kSize));
      // A first letter needs an all-gather after it only over TCP.
      if (GetParam()) {
        ASSERT_OK(team->AllGather("", Patiently()));
      }
      for (int to = rank + 1; to < kSize; ++to) ASSERT_OK(team->Send(to, 0, {"last words", {}}));
      if (!GetParam()) {
        ASSERT_OK(team->AllGather(std::string(300000, 'x'), Patiently()));
      }
      for (int from = 0; from < rank; ++from) {
        EXPECT_THAT(team->Receive(from, 1, Patiently()), IsError(kUnavailable, "has left"));
        ASSERT_OK_AND_ASSIGN(const Letter letter, team->Receive(from, 0, Patiently()));
        EXPECT_EQ(letter.bytes, "last words");
      }
      ExitAtOnce();
    });
    Reap();
    EXPECT_FALSE(maker->HasOpenRendezvous());
  }
}

TEST_P(ProcessTest, TheMakerMayExitRightAfterItsOwnJoin) {
  Fork(8, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, 8));
    if (rank != 0) {
      EXPECT_THAT(team->Receive(0, 0, Patiently()), IsError(kUnavailable, "rank 0"));
    }
    ExitAtOnce();
  });
  Reap();
}

TEST_P(ProcessTest, SurvivorsHearOfEveryKilledRankAndOfEachOther) {
  // Ranks 3 and 14 are no power of two apart, so they start without a link.
  constexpr int kSize = 24;
  const auto survives = [](int rank) { return rank == 3 || rank == 14; };
  Fork(kSize, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, kSize));
    ++shared_->count;
    if (!survives(rank)) absl::SleepFor(absl::Minutes(2));
    for (int dead = 0; dead < kSize; ++dead) {
      if (survives(dead)) continue;
      EXPECT_THAT(team->Receive(dead, 0, Patiently()),
                  IsError(kUnavailable, absl::StrCat("rank ", dead, " (host")));
    }
    ++shared_->count;
    EXPECT_TRUE(Eventually([&] { return shared_->count == kSize + 2; }));
    if (rank == 3) team->Announce(absl::AbortedError("alone"));
    EXPECT_THAT(team->Receive(17 - rank, 0, Patiently()), IsError(kAborted, "alone"));
  });
  EXPECT_TRUE(Eventually([&] { return shared_->count == kSize; }));
  // Stopped first, so that none passes on the news of another.
  for (int rank = 0; rank < kSize; ++rank) {
    if (!survives(rank)) kill(children_[rank], SIGSTOP);
  }
  for (int rank = 0; rank < kSize; ++rank) {
    if (!survives(rank)) Kill(rank);
  }
  Reap();
}

TEST_P(ProcessTest, StoppedRanksHideNobodyFromARollCall) {
  constexpr int kSize = 12;
  const auto stops = [](int rank) { return rank == 1 || rank == 2 || rank == 4 || rank == 8; };
  Fork(kSize, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, kSize));
    team->AnswerRollCalls(
        [rank](std::string_view question) { return absl::StrCat(question, rank); });
    ASSERT_OK(team->AllGather("", Patiently()));
    ++shared_->count;
    EXPECT_TRUE(Eventually([&] { return shared_->go.load(); }));
    for (const char* question : {"first", "second"}) {
      if (stops(rank)) break;
      team->CallRoll(question);
      EXPECT_TRUE(Eventually([&] { return team->Answers().size() == kSize - 4; }));
      for (const auto& [other, answer] : team->Answers()) {
        EXPECT_EQ(answer, absl::StrCat(question, other));
      }
    }
    ++shared_->count;
    EXPECT_TRUE(Eventually([&] { return shared_->count == 2 * kSize - 4; }));
    ExitAtOnce();
  });
  EXPECT_TRUE(Eventually([&] { return shared_->count == kSize; }));
  for (int rank = 0; rank < kSize; ++rank) {
    if (stops(rank)) Stop(rank);
  }
  shared_->go = true;
  EXPECT_TRUE(Eventually([&] { return shared_->count == 2 * kSize - 4; }));
  for (int rank = 0; rank < kSize; ++rank) {
    if (stops(rank)) Kill(rank);
  }
  Reap();
}

TEST_P(ProcessTest, OnlyARankThatIsStoppedAloneIsTakenForSilent) {
  // Rank 1 beats more slowly than rank 0 would put up with.
  timeout_of_ = [](int rank) { return rank == 0 ? absl::Milliseconds(1500) : absl::Minutes(2); };
  Fork(2, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, 2));
    ++shared_->count;
    EXPECT_TRUE(Eventually([&] { return shared_->go.load(); }));
    EXPECT_THAT(team->Receive(1 - rank, 0, {absl::Now() + absl::Seconds(3)}),
                IsError(kDeadlineExceeded, "waiting for"));
    ++shared_->count;
    EXPECT_THAT(team->Receive(1 - rank, 0, Patiently()), IsError(kUnavailable, "silent for 1.5s"));
    ++shared_->count;
  });
  EXPECT_TRUE(Eventually([&] { return shared_->count == 2; }));
  for (const int rank : {0, 1}) Stop(rank);
  absl::SleepFor(absl::Seconds(2));
  for (const int rank : {1, 0}) kill(children_[rank], SIGCONT);
  shared_->go = true;
  EXPECT_TRUE(Eventually([&] { return shared_->count == 4; }));
  Stop(1);
  EXPECT_TRUE(Eventually([&] { return shared_->count == 5; }));
  kill(children_[1], SIGCONT);
  Reap();
}

TEST_P(ProcessTest, RankKilledWhileJoiningIsNamed) {
  const auto maker = StartOnLoopback(GetParam());
  Publish(*maker);
  ASSERT_OK_AND_ASSIGN(const UniqueId later, maker->MakeId());
  Fork(3, [&](int rank, ControlPlane& plane) {
    if (rank != 1) {
      EXPECT_THAT(Join(plane, rank, 4), IsError(kUnavailable, "rank 1 (host"));
      return;
    }
    const int before = CountDescriptors();
    std::thread([&] { Join(plane, rank, 4).IgnoreError(); }).detach();
    // Requests to one maker share a link, so once a later one is answered the first is in.
    EXPECT_TRUE(Eventually([&] { return CountDescriptors() > before; }));
    EXPECT_OK(plane.Join(later, 0, 1, "", Patiently()));
    raise(SIGKILL);
  });
  waitpid(std::exchange(children_[1], 0), nullptr, 0);
  Reap();
}

TEST_P(ProcessTest, SignalsInterruptNothing) {
  Fork(3, [&](int rank, ControlPlane& plane) {
    struct sigaction action = {};
    action.sa_handler = [](int) {};
    sigaction(SIGALRM, &action, nullptr);
    const itimerval often = {{0, 300}, {0, 300}};
    setitimer(ITIMER_REAL, &often, nullptr);
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, 3));
    const std::string bytes(100000, 'x');
    for (int i = 0; i < 20; ++i) {
      ASSERT_OK_AND_ASSIGN(const auto all, team->AllGather(bytes, Patiently()));
      EXPECT_TRUE(all == std::vector(3, bytes));
    }
  });
  Reap();
}

class DescriptorTest : public ProcessTest {};
INSTANTIATE_TEST_SUITE_P(, DescriptorTest, testing::Values(true));

TEST_P(DescriptorTest, SixtyFourRanksFitTheDefaultLimit) {
  for (const int processes : {1, 2, 64}) {
    shared_->has_id = false;
    Fork(processes, [&](int process, ControlPlane& plane) {
      LimitDescriptors(1024);
      InParallel(64 / processes, [&](int thread) {
        ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, thread * processes + process, 64));
        ExchangeDescriptors(*team);
      });
    });
    Reap();
  }
}

TEST_P(DescriptorTest, LettersWaitWhileTooManyDescriptorsAreInFlight) {
  constexpr int kLetters = 150;
  Fork(2, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, 2));
    if (rank == 0) {
      LimitDescriptors(64);
      EXPECT_TRUE(Eventually([&] { return shared_->go.load(); }));
      const UniqueFd file = FileHolding(5);
      for (int i = 0; i < kLetters; ++i) {
        ASSERT_OK(team->Send(1, 0, {"", file.Duplicate().value()}));
      }
      // Other processes of this user may have descriptors in flight too.
      LimitDescriptors(1024);
      ++shared_->count;
    } else {
      raise(SIGSTOP);
      for (int i = 0; i < kLetters; ++i) {
        ASSERT_OK_AND_ASSIGN(const Letter letter, team->Receive(0, 0, Patiently()));
        EXPECT_EQ(ValueIn(letter.fd), 5);
      }
    }
    EXPECT_OK(team->AllGather("", Patiently()));
  });
  waitpid(children_[1], nullptr, WUNTRACED);
  shared_->go = true;
  EXPECT_TRUE(Eventually([&] { return shared_->count == 1; }));
  kill(children_[1], SIGCONT);
  Reap();
}

TEST_P(DescriptorTest, DescriptorThatDoesNotFitIsAnErrorOfItsLetterAlone) {
  Fork(2, [&](int rank, ControlPlane& plane) {
    ASSERT_OK_AND_ASSIGN(const auto team, Join(plane, rank, 2));
    ASSERT_OK(team->AllGather("", Patiently()));
    if (rank == 0) {
      EXPECT_TRUE(Eventually([&] { return shared_->go.load(); }));
      ASSERT_OK(team->Send(1, 0, {"", FileHolding(1)}));
      ASSERT_OK(team->Send(1, 0, {"next", {}}));
    } else {
      LimitDescriptors(3);
      shared_->go = true;
      const absl::Status lost = team->Receive(0, 0, Patiently()).status();
      LimitDescriptors(1024);
      EXPECT_THAT(lost, IsError(kResourceExhausted, "from rank 0"));
      EXPECT_EQ(team->Receive(0, 0, Patiently()).value().bytes, "next");
    }
    EXPECT_OK(team->AllGather("", Patiently()));
  });
  Reap();
}

}  // namespace
}  // namespace rccl
