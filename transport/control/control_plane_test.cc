// Ranks as threads: in one plane, or in a plane each with Unix or TCP links.
#include "transport/control/control_plane.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_matchers.h"
#include "transport/control/consensus.h"
#include "transport/control/frame.h"
#include "transport/control/test_ranks.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/host_port.h"

namespace rccl {
namespace {

using enum absl::StatusCode;
using Teams = std::vector<std::unique_ptr<Team>>;

class Recorder : public TeamObserver {
 public:
  void OnDeparture(int rank) override { Add(absl::StrCat(rank, " left")); }
  void OnWithdrawal(int rank) override { Add(absl::StrCat(rank, " withdrew")); }
  void OnFailure(int rank, const absl::Status& cause) override {
    Add(absl::StrCat(rank, " said ", cause.ToString()));
  }
  // Waits for at least `count` items.
  std::vector<std::string> Heard(size_t count) {
    std::vector<std::string> heard;
    Eventually([&] {
      const std::lock_guard lock(mutex_);
      heard = heard_;
      return heard.size() >= count;
    });
    return heard;
  }

 private:
  void Add(std::string item) {
    const std::lock_guard lock(mutex_);
    heard_.push_back(std::move(item));
  }
  std::mutex mutex_;
  std::vector<std::string> heard_;
};

enum class Layout { kOnePlane, kUnix, kTcp };

class ControlPlaneTest : public testing::TestWithParam<Layout> {
 protected:
  void StartPlanes(int count) {
    while (std::ssize(planes_) < (GetParam() == Layout::kOnePlane ? 1 : count)) {
      planes_.push_back(StartOnLoopback(GetParam() != Layout::kTcp));
    }
  }
  ControlPlane& PlaneOf(int rank) { return *planes_[rank % planes_.size()]; }
  UniqueId MakeId() { return PlaneOf(0).MakeId().value(); }

  Teams JoinAll(int size, const std::function<void(Team&)>& then = [](Team&) {}) {
    StartPlanes(size);
    const UniqueId id = MakeId();
    Teams teams(size);
    InParallel(size, [&](int rank) {
      ASSERT_OK_AND_ASSIGN(
          teams[rank],
          PlaneOf(rank).Join(id, rank, size, absl::StrCat("card ", rank), Patiently()));
      then(*teams[rank]);
    });
    return teams;
  }

  std::vector<std::unique_ptr<ControlPlane>> planes_;
};

INSTANTIATE_TEST_SUITE_P(, ControlPlaneTest,
                         testing::Values(Layout::kOnePlane, Layout::kUnix, Layout::kTcp));

TEST_P(ControlPlaneTest, TeamsOfManySizesAgreeAndGather) {
  std::set<uint64_t> ids;
  for (const int size : {1, 2, 3, 7, 8, GetParam() == Layout::kOnePlane ? 64 : 21}) {
    const Teams teams = JoinAll(size, [&](Team& team) {
      for (int round = 0; round < 3; ++round) {
        const auto piece = [&](int rank) {
          return std::string(static_cast<size_t>(rank) * round * 50, static_cast<char>(rank));
        };
        ASSERT_OK_AND_ASSIGN(const auto all, team.AllGather(piece(team.rank()), Patiently()));
        ASSERT_EQ(all.size(), size);
        for (int rank = 0; rank < size; ++rank) {
          EXPECT_TRUE(all[rank] == piece(rank));
          EXPECT_EQ(team.card(rank), absl::StrCat("card ", rank));
        }
      }
    });
    EXPECT_TRUE(ids.insert(teams[0]->id()).second);
    EXPECT_NE(teams[0]->secret(), Secret{});
    EXPECT_EQ(teams[0]->secret(), teams.back()->secret());
    EXPECT_EQ(teams[0]->id(), teams.back()->id());
    EXPECT_TRUE(teams.back()->Describe(0).starts_with("rank 0 (host "));
    EXPECT_TRUE(teams.back()->Describe(0).ends_with(absl::StrCat(", process ", getpid(), ")")));
    EXPECT_FALSE(PlaneOf(0).HasOpenRendezvous());
  }
}

TEST_P(ControlPlaneTest, LettersKeepTheirOrderTagsAndDescriptors) {
  constexpr int kSize = 4;
  const auto text = [](int from, int i) {
    return std::string(i == 6 ? 1 << 20 : i, static_cast<char>(from + i));
  };
  JoinAll(kSize, [&](Team& team) {
    for (int i = 0; i < 30; ++i) {
      for (int to = 0; to < kSize; ++to) {
        UniqueFd fd = i % 3 == 0 ? FileHolding(100 * team.rank() + i) : UniqueFd();
        ASSERT_OK(team.Send(to, i % 2, {text(team.rank(), i), std::move(fd)}));
      }
    }
    for (int from = 0; from < kSize; ++from) {
      for (const int tag : {1, 0}) {
        for (int i = tag; i < 30; i += 2) {
          ASSERT_OK_AND_ASSIGN(const Letter letter, team.Receive(from, tag, Patiently()));
          EXPECT_TRUE(letter.bytes == text(from, i));
          const bool travels = GetParam() != Layout::kTcp || from == team.rank();
          EXPECT_EQ(ValueIn(letter.fd), i % 3 == 0 && travels ? 100 * from + i : -1);
        }
      }
    }
  });
}

TEST_P(ControlPlaneTest, DepartureFollowsTheLettersAndReachesAll) {
  // Ranks 3, 5 and 6 have no standing link to rank 0.
  constexpr int kSize = 13;
  std::vector<Recorder> recorders(kSize);
  Teams teams = JoinAll(kSize, [&](Team& team) { team.Observe(&recorders[team.rank()]); });
  const std::string large(2 << 20, 'x');
  for (int to = 1; to < kSize; to += 2) ASSERT_OK(teams[0]->Send(to, 7, {large, {}}));
  teams[0].reset();
  for (int rank = 1; rank < kSize; ++rank) {
    EXPECT_EQ(recorders[rank].Heard(1), std::vector<std::string>{"0 left"});
    const WaitLimit no_wait = {absl::InfinitePast()};
    if (rank % 2 == 1) {
      ASSERT_OK_AND_ASSIGN(const Letter letter, teams[rank]->Receive(0, 7, no_wait));
      EXPECT_TRUE(letter.bytes == large);
    }
    EXPECT_THAT(teams[rank]->Receive(0, 7, no_wait), IsError(kUnavailable, "rank 0 (host"));
    EXPECT_OK(teams[rank]->Send(0, 7, {}));
  }
  teams.clear();
  EXPECT_TRUE(recorders[0].Heard(0).empty());
}

TEST_P(ControlPlaneTest, NewsSpreadsAmongAnySurvivorsAndIsReplayed) {
  constexpr int kSize = 16;
  std::mt19937 random(7);
  for (int round = 0; round < 6; ++round) {
    std::vector<Recorder> recorders(2);
    Teams teams = JoinAll(kSize);
    std::shuffle(teams.begin(), teams.end(), random);
    teams[0]->Observe(recorders.data());
    std::multiset<std::string> expected;
    for (int i = 3; i < kSize; ++i) expected.insert(absl::StrCat(teams[i]->rank(), " left"));
    InParallel(kSize - 3, [&](int i) { teams[i + 3].reset(); });
    const int announcer = teams[2]->rank();
    teams[2]->Announce(absl::AbortedError("on fire"));
    EXPECT_THAT(teams[2]->Receive(teams[0]->rank(), 0, Patiently()), IsError(kAborted, "on fire"));
    teams[2].reset();
    expected.insert(absl::StrCat(announcer, " said ABORTED: on fire"));
    expected.insert(absl::StrCat(announcer, " left"));

    EXPECT_THAT(teams[1]->Receive(announcer, 0, Patiently()), IsError(kAborted, "on fire"));
    teams[1]->Observe(&recorders[1]);
    for (Recorder& recorder : recorders) {
      const std::vector<std::string> heard = recorder.Heard(expected.size());
      EXPECT_EQ(std::multiset(heard.begin(), heard.end()), expected);
    }
  }
}

TEST_P(ControlPlaneTest, AllGatherNamesTheMissingRankOnAll) {
  Teams teams = JoinAll(11);
  teams[10].reset();
  InParallel(10, [&](int rank) {
    EXPECT_THAT(teams[rank]->AllGather("x", Patiently()), IsError(kUnavailable, "rank 10 (host"));
  });
}

TEST(AllGatherTest, EndsOnceItLacksARankThoughItsSenderIsOnlyLate) {
  LoopbackTeams teams(3);
  teams.ranks[0].reset();
  EXPECT_THAT(teams.ranks[2]->AllGather("", Patiently()), IsError(kUnavailable, "rank 0"));
}

TEST_P(ControlPlaneTest, AWithdrawalIsHeardBeforeTheDepartureAndEndsOnlyAllGathers) {
  Recorder recorder;
  Teams teams = JoinAll(3);
  teams[0]->Observe(&recorder);
  teams[1]->Withdraw();
  EXPECT_THAT(teams[0]->AllGather("", Patiently()), IsError(kUnavailable, "rank 1"));
  EXPECT_OK(teams[1]->Send(0, 7, {"still here", {}}));
  EXPECT_OK(teams[0]->Receive(1, 7, Patiently()));
  teams[1].reset();
  EXPECT_THAT(recorder.Heard(2), testing::ElementsAre("1 withdrew", "1 left"));
}

TEST_P(ControlPlaneTest, ARankThatWithdrawsAfterAnAllGatherSpoilsItForNobody) {
  for (int round = 0; round < 20; ++round) {
    Teams teams = JoinAll(5);
    InParallel(5, [&](int rank) {
      EXPECT_OK(teams[rank]->AllGather("", Patiently()));
      teams[rank]->Withdraw();
    });
  }
}

TEST_P(ControlPlaneTest, AListenerGetsTheLettersOfItsTagOnly) {
  std::atomic<int> sender = -1;
  Teams teams = JoinAll(2);
  teams[0]->Listen(7, [&](int rank, const Letter& letter) {
    EXPECT_EQ(letter.bytes, "heard");
    sender = rank;
  });
  EXPECT_OK(teams[1]->Send(0, 7, {"heard", {}}));
  EXPECT_OK(teams[1]->Send(0, 8, {"taken", {}}));
  EXPECT_EQ(teams[0]->Receive(1, 8, Patiently()).value().bytes, "taken");
  EXPECT_EQ(sender, 1);
}

TEST_P(ControlPlaneTest, AllRanksAgreeOnTheGravestOutcomeOfOneStep) {
  Teams teams = JoinAll(3);
  InParallel(3, [&](int rank) {
    absl::Status outcomes[] = {absl::UnknownError("odd"), {}, absl::ResourceExhaustedError("full")};
    EXPECT_OK(AgreeOn(*teams[rank], "mapping", Patiently(), outcomes[rank]));
    EXPECT_THAT(outcomes[rank], IsError(kResourceExhausted, "rank 2 ("));
    EXPECT_THAT(GatherAt(*teams[rank], rank == 1 ? "Suspend" : "Resume", "", Patiently()),
                IsError(kFailedPrecondition, "is in Suspend"));
  });
}

TEST_P(ControlPlaneTest, SurvivorsOfAFailedTeamDeriveTeamsThatOutliveIt) {
  Teams teams = JoinAll(5);
  teams[0]->Announce(absl::UnknownError("broken"));
  teams[0].reset();
  const std::vector ranks = {4, 1, 3};
  Teams children[2] = {Teams(3), Teams(3)};
  InParallel(3, [&](int place) {
    std::unique_ptr<Team>& parent = teams[ranks[place]];
    for (Teams& child : children) {
      ASSERT_OK_AND_ASSIGN(child[place], parent->Derive(ranks, std::nullopt,
                                                        absl::StrCat("new ", place), Patiently()));
    }
    parent.reset();
    for (Teams& child : children) {
      EXPECT_EQ(child[place]->rank(), place);
      EXPECT_EQ(child[place]->card(2), "new 2");
      EXPECT_THAT(child[place]->AllGather(absl::StrCat(place), Patiently()).value(),
                  testing::ElementsAre("0", "1", "2"));
    }
  });
  EXPECT_EQ(children[0][0]->secret(), children[0][2]->secret());
  EXPECT_NE(children[0][0]->secret(), children[1][0]->secret());
  EXPECT_NE(children[0][0]->id(), children[1][0]->id());
  EXPECT_THAT(teams[2]->Confer(std::vector{0, 2}, "", Patiently()),
              IsError(kUnavailable, "rank 0 ("));
}

TEST(ConferenceTest, EndsOnceItLacksARankAndAnotherHasGivenUp) {
  LoopbackTeams teams(4);
  teams.ranks[0].reset();
  teams.ranks[1]->Withdraw();
  // Neither waits for rank 0 itself before it has heard from rank 1.
  InParallel(2, [&](int i) {
    EXPECT_THAT(teams.ranks[2 + i]->Confer(std::vector{0, 1, 2, 3}, "", Patiently()),
                IsError(kUnavailable, "rank 0"));
  });
}

TEST(ConferenceTest, EndsOnceItLacksARankThoughNobodyHasFailed) {
  LoopbackTeams teams(3);
  teams.ranks[0].reset();
  EXPECT_THAT(teams.ranks[2]->Confer(std::vector{0, 1, 2}, "", Patiently()),
              IsError(kUnavailable, "rank 0"));
}

TEST_P(ControlPlaneTest, ARankThatLeavesAfterAConferenceSpoilsItForNobody) {
  Teams teams = JoinAll(5);
  const std::vector everybody = {0, 1, 2, 3, 4};
  const std::vector rest = {1, 2, 3, 4};
  InParallel(5, [&](int rank) {
    EXPECT_OK(teams[rank]->Confer(everybody, "", Patiently()));
    if (rank == 0) return teams[0].reset();
    // Long enough for the others to ask after it.
    if (rank == 2) absl::SleepFor(absl::Milliseconds(300));
    EXPECT_OK(teams[rank]->Derive(rest, /*name=*/1, "", Patiently()));
  });
}

TEST_P(ControlPlaneTest, ADeriveEndsIfOneOfItsRanksHasFailedTheConferenceBefore) {
  Teams teams = JoinAll(2);
  const std::vector both = {0, 1};
  // Rank 0 gives its share before it fails.
  EXPECT_THAT(teams[0]->Confer(both, "", {absl::InfinitePast()}), IsError(kDeadlineExceeded, ""));
  EXPECT_OK(teams[1]->Confer(both, "", Patiently()));
  EXPECT_THAT(teams[1]->Derive(both, /*name=*/1, "", Patiently()),
              IsError(kDeadlineExceeded, "waiting for rank 1"));
}

TEST(ConferenceTest, NamesTheFirstRankThatLeft) {
  Recorder recorder;
  LoopbackTeams teams(3);
  teams.ranks[2]->Observe(&recorder);
  teams.ranks[0].reset();
  recorder.Heard(1);
  teams.ranks[1].reset();
  recorder.Heard(2);
  EXPECT_THAT(teams.ranks[2]->Confer(std::vector{0, 1, 2}, "", Patiently()),
              IsError(kUnavailable, "after rank 0"));
}

TEST_P(ControlPlaneTest, WaitsEndAndBadArgumentsAreRefused) {
  const Teams teams = JoinAll(2);
  EXPECT_THAT(teams[0]->Receive(1, 0, {absl::Now() + absl::Milliseconds(5)}),
              IsError(kDeadlineExceeded, "rank 1"));
  Cancellation cancellation;
  InParallel(2, [&](int i) {
    if (i == 0) {
      EXPECT_THAT(teams[0]->AllGather("", {.cancellation = &cancellation}),
                  IsError(kCancelled, "enough"));
    } else {
      absl::SleepFor(absl::Milliseconds(5));
      cancellation.Cancel(absl::CancelledError("enough"));
    }
  });
  EXPECT_THAT(teams[0]->Send(2, 0, {}), IsError(kInvalidArgument, "rank 2"));
  EXPECT_THAT(teams[0]->Receive(-1, 0, {}), IsError(kInvalidArgument, "rank -1"));

  UniqueId id = MakeId();
  ControlPlane& plane = PlaneOf(1);
  EXPECT_THAT(plane.Join(id, 2, 2, "", {}), IsError(kInvalidArgument, "rank 2"));
  EXPECT_THAT(plane.Join(id, 0, kMaxTeamSize + 1, "", {}), IsError(kInvalidArgument, "131073"));
  EXPECT_THAT(plane.Join(id, 0, 1, std::string(kMaxCardBytes + 1, 'x'), {}),
              IsError(kInvalidArgument, "card"));
  EXPECT_THAT(plane.Join(UniqueId{}, 0, 1, "", {}), IsError(kInvalidArgument, "unique id"));
  for (std::byte& byte : id) {
    byte ^= std::byte{4};
    EXPECT_THAT(plane.Join(id, 0, 1, "", {}), IsError(kInvalidArgument, "unique id"));
    byte ^= std::byte{4};
  }
  EXPECT_TRUE(PlaneOf(0).HasOpenRendezvous());
  EXPECT_OK(plane.Join(id, 0, 1, "", Patiently()));
  EXPECT_THAT(plane.Join(id, 0, 1, "", Patiently()), IsError(kFailedPrecondition, "already"));
}

TEST_P(ControlPlaneTest, RanksThatDisagreeAllFailEvenIfLate) {
  StartPlanes(4);
  const auto expect_all = [&](std::vector<int> ranks, std::vector<int> sizes, const char* text) {
    const UniqueId id = MakeId();
    const auto join = [&](int i) {
      EXPECT_THAT(PlaneOf(i).Join(id, ranks[i], sizes[i], "", Patiently()),
                  IsError(kFailedPrecondition, text));
    };
    InParallel(3, join);
    EXPECT_TRUE(PlaneOf(0).HasOpenRendezvous());
    join(3);
    EXPECT_FALSE(PlaneOf(0).HasOpenRendezvous());
  };
  expect_all({0, 1, 1, 3}, {4, 4, 4, 4}, "claim one number: rank 1");
  expect_all({0, 1, 2, 3}, {4, 3, 4, 4}, "disagree on the communicator's size");
}

TEST_P(ControlPlaneTest, AnotherWireVersionFailsAll) {
  StartPlanes(1);
  const auto other = StartOnLoopback(GetParam() != Layout::kTcp, kWireVersion + 1);
  const UniqueId id = MakeId();
  InParallel(2, [&](int rank) {
    EXPECT_THAT((rank == 0 ? PlaneOf(0) : *other).Join(id, rank, 2, "", Patiently()),
                IsError(kFailedPrecondition, "rank 1 speaks wire version"));
  });
}

TEST_P(ControlPlaneTest, DeadlineListsTheMissingOnAll) {
  StartPlanes(3);
  const UniqueId id = MakeId();
  const char* const missing = "rank 2 (host";
  const char* const list = "ranks 0-1, 3-7 (7 of 8 did not join)";
  const auto first = PlaneOf(0).Join(id, 2, 8, "", {absl::Now() + absl::Milliseconds(20)});
  EXPECT_THAT(first, IsError(kDeadlineExceeded, missing));
  EXPECT_THAT(first, IsError(kDeadlineExceeded, list));
  EXPECT_THAT(PlaneOf(1).Join(id, 0, 8, "", Patiently()), IsError(kDeadlineExceeded, list));
}

TEST_P(ControlPlaneTest, CancelledJoinFailsTheOthersByName) {
  StartPlanes(3);
  const UniqueId id = MakeId();
  Cancellation cancellation;
  InParallel(4, [&](int rank) {
    if (rank == 3) {
      absl::SleepFor(absl::Milliseconds(10));
      cancellation.Cancel(absl::CancelledError("enough"));
    } else if (rank == 1) {
      EXPECT_THAT(PlaneOf(1).Join(id, 1, 4, "", {.cancellation = &cancellation}),
                  IsError(kCancelled, "enough"));
    } else {
      EXPECT_THAT(PlaneOf(rank).Join(id, rank, 4, "", Patiently()),
                  IsError(kUnavailable, "rank 1 (host"));
    }
  });
}

TEST_P(ControlPlaneTest, TheIdsMakerIsNeededOnlyUntilAllAreAnswered) {
  StartPlanes(3);
  auto maker = StartOnLoopback(GetParam() != Layout::kTcp);
  ASSERT_OK_AND_ASSIGN(const UniqueId id, maker->MakeId());
  InParallel(4, [&](int rank) {
    if (rank == 3) {
      EXPECT_TRUE(Eventually([&] { return !maker->HasOpenRendezvous(); }));
      maker.reset();
      return;
    }
    ASSERT_OK_AND_ASSIGN(const auto team, PlaneOf(rank).Join(id, rank, 3, "", Patiently()));
    EXPECT_OK(team->AllGather("x", Patiently()));
  });
  EXPECT_THAT(PlaneOf(0).Join(id, 0, 1, "", Patiently()),
              IsError(kUnavailable, "made the unique id is gone"));
}

TEST_P(ControlPlaneTest, TeamsShareLinksAndLeaveNoDescriptors) {
  StartPlanes(3);
  // Three pairs of planes, each with at most two links of two ends.
  const int most = CountDescriptors() + (GetParam() == Layout::kOnePlane ? 0 : 12);
  std::vector<Teams> live;
  // The last 200 stay alive together.
  const int destroyed = GetParam() == Layout::kUnix ? 1000 : 50;
  for (int i = 0; i < destroyed + 200; ++i) {
    Teams teams = JoinAll(3, [](Team& team) {
      EXPECT_OK(team.Send((team.rank() + 1) % 3, 0, {"never taken", FileHolding(0)}));
    });
    if (i < destroyed) continue;
    live.push_back(std::move(teams));
    for (int rank = 0; rank < 3; ++rank) {
      ASSERT_OK(live.back()[rank]->Receive((rank + 2) % 3, 0, Patiently()));
    }
  }
  EXPECT_TRUE(Eventually([&] { return CountDescriptors() <= most; }));
}

TEST_P(ControlPlaneTest, StrangersLearnNothingAndDelayNobody) {
  StartPlanes(3);
  const Endpoint endpoint =
      DecodeInvitation(kUniqueIdKind, MakeId()).value_or(Invitation{}).endpoint;
  ASSERT_EQ(endpoint.addresses.size(), 1);
  const int before = CountDescriptors();
  constexpr int kCount = 300;
  std::vector<Socket> strangers;
  for (int i = 0; i < kCount; ++i) {
    ASSERT_OK_AND_ASSIGN(Socket socket,
                         GetParam() == Layout::kUnix
                             ? Socket::ConnectUnix(endpoint.UnixName())
                             : Socket::ConnectTcp(endpoint.addresses[0], endpoint.port));
    // Silence, the start of a hello, or junk.
    const std::string bytes(i % 3 == 2 ? 4000 : i % 3, '\xff');
    ASSERT_TRUE(Eventually([&] { return bytes.empty() || socket.Send(bytes).value_or(1) > 0; }));
    strangers.push_back(std::move(socket));
  }
  JoinAll(3, [](Team& team) { EXPECT_OK(team.AllGather("x", Patiently())); });
  EXPECT_LE(CountDescriptors(), before + kCount + kMaxStrangers + 20);
  for (int i = 0; i < kCount; ++i) {
    std::array<std::byte, 1> reply;
    EXPECT_TRUE(Eventually([&] {
      const absl::StatusOr<size_t> got = strangers[i].Receive(reply);
      EXPECT_EQ(got.value_or(0), 0);
      return i % 3 != 2 || !got.ok();
    }));
  }
}

// A port of loopback that the kernel gives to nobody else, and where a venue can still listen.
class VenueTest : public ControlPlaneTest {
 protected:
  void SetUp() override {
    sockaddr_in address = {};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t size = sizeof address;
    ASSERT_EQ(bind(holder_.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
    ASSERT_EQ(getsockname(holder_.get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
    const int on = 1;
    ASSERT_EQ(setsockopt(holder_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    place_ = absl::StrCat("127.0.0.1:", ntohs(address.sin_port));
    StartPlanes(4);
  }

  absl::StatusOr<std::unique_ptr<Team>> Join(int rank, int size, const WaitLimit& limit,
                                             std::string_view token = "ours") {
    return PlaneOf(rank).Join(ControlPlane::MakeIdAt(place_, token).value(), rank, size, "", limit);
  }

  const UniqueFd holder_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  std::string place_;
};

INSTANTIATE_TEST_SUITE_P(, VenueTest, testing::Values(Layout::kOnePlane, Layout::kTcp));

TEST_P(VenueTest, ServesOneTeamRightAfterAnother) {
  std::vector<std::set<uint64_t>> ids(4);
  InParallel(4, [&](int rank) {
    Teams teams;
    for (int round = 0; round < 30; ++round) {
      ASSERT_OK_AND_ASSIGN(teams.emplace_back(), Join(rank, 4, Patiently()));
      ids[rank].insert(teams.back()->id());
    }
  });
  EXPECT_EQ(ids[0].size(), 30);
  EXPECT_THAT(ids, testing::Each(ids[0]));
  EXPECT_FALSE(PlaneOf(0).HasOpenRendezvous());
}

TEST_P(VenueTest, StrangersLearnNothingAndDelayNobody) {
  const HostPort place = HostPort::Parse(place_).value();
  const IpAddress address = place.Resolve().value().front();
  std::vector<Socket> strangers;
  InParallel(2, [&](int rank) {
    while (rank == 1 && strangers.size() < 3 * kMaxStrangers) {
      // Silence, the start of a hello, or junk. Rank 0 may not be listening yet.
      const std::string bytes(strangers.size() % 3 == 2 ? 4000 : strangers.size() % 3, '\xff');
      absl::StatusOr<Socket> socket = Socket::ConnectTcp(address, place.port());
      absl::StatusOr<size_t> sent = socket.ok() ? absl::StatusOr<size_t>(0) : socket.status();
      while (!bytes.empty() && sent.value_or(1) == 0) sent = socket->Send(bytes);
      if (sent.ok()) strangers.push_back(*std::move(socket));
    }
    EXPECT_OK(Join(rank, 2, Patiently()));
  });
  for (Socket& stranger : strangers) {
    std::array<std::byte, 1> reply;
    EXPECT_EQ(stranger.Receive(reply).value_or(0), 0);
  }
}

TEST_P(VenueTest, AWrongTokenIsNamedAtBothEnds) {
  // The other rank is sure to be in time only if rank 0 waits long enough.
  bool told = false;
  for (absl::Duration wait = absl::Milliseconds(200); !told && wait < absl::Minutes(1); wait *= 2) {
    const WaitLimit limit = {absl::Now() + wait};
    absl::Status results[2];
    InParallel(
        2, [&](int rank) { results[rank] = Join(rank, 2, limit, rank == 0 ? "a" : "b").status(); });
    told = !absl::IsDeadlineExceeded(results[1]);
    if (!told) continue;
    EXPECT_THAT(results[0], IsError(kDeadlineExceeded, "another RCCL_JOB_TOKEN was turned away"));
    EXPECT_THAT(results[1], IsError(kFailedPrecondition, place_ + "\": RCCL_JOB_TOKEN is not"));
  }
  EXPECT_TRUE(told);
}

TEST_P(VenueTest, WaitsCanBeCancelledAndDamagedIdsAreRefused) {
  for (const int waiter : {0, 1}) {
    Cancellation cancellation;
    InParallel(2, [&](int thread) {
      if (thread == 0) {
        EXPECT_THAT(Join(waiter, 2, {.cancellation = &cancellation}),
                    IsError(kCancelled, "enough"));
        return;
      }
      absl::SleepFor(absl::Milliseconds(30));
      cancellation.Cancel(absl::CancelledError("enough"));
    });
  }
  ASSERT_OK_AND_ASSIGN(UniqueId id, ControlPlane::MakeIdAt(place_, ""));
  EXPECT_OK(PlaneOf(0).DiscardId(id));
  id[4] ^= std::byte{1};
  EXPECT_THAT(PlaneOf(1).Join(id, 1, 2, "", Patiently()), IsError(kInvalidArgument, "commId"));
}

}  // namespace
}  // namespace rccl
