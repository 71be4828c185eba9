#include "collectives/call/call.h"

#include <bit>
#include <cfenv>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status_matchers.h"
#include "collectives/call/arithmetic.h"
#include "collectives/call/health.h"
#include "collectives/call/signature.h"

namespace rccl {
namespace {

using enum Collective;
using enum DataType;
using enum absl::StatusCode;

TEST(ReciprocalWeightTest, EqualsIeeeDivision) {
  std::vector<uint32_t> counts;
  for (uint32_t ranks = 1; ranks <= kMaxTeamSize; ++ranks) counts.push_back(ranks);
  std::mt19937 random(1);
  for (int bits = 18; bits <= 31; ++bits) {
    const uint32_t power = 1U << bits;
    counts.insert(counts.end(), {power - 1, power, power + 1});
    for (int i = 0; i < 1000; ++i) counts.push_back(power / 2 + random() % (power / 2));
  }
  for (const uint32_t ranks : counts) {
    ASSERT_EQ(ReciprocalWeight(kFloat64, ranks), std::bit_cast<uint64_t>(1.0 / ranks)) << ranks;
    if (ranks > 1U << 24) continue;  // A float would not hold the divisor.
    for (const DataType type : {kFloat32, kFloat16, kBfloat16, kFloat8E4M3}) {
      ASSERT_EQ(ReciprocalWeight(type, ranks),
                std::bit_cast<uint32_t>(1.0F / static_cast<float>(ranks)))
          << ranks;
    }
  }
}

TEST(ReciprocalWeightTest, IgnoresTheRoundingMode) {
  const volatile uint32_t ranks = 3;
  ASSERT_EQ(std::fesetround(FE_DOWNWARD), 0);
  const volatile uint64_t weight = ReciprocalWeight(kFloat32, ranks);
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(uint64_t{weight}, 0x3eaaaaab);
}

// What ranks must agree on, spelled out apart from the code under test.
bool Agree(const Call& a, const Call& b) {
  const Collective kind = a.collective;
  const bool reduces = kind == kAllReduce || kind == kReduce || kind == kReduceScatter;
  const bool rooted = kind == kReduce || kind == kBroadcast || kind == kGather || kind == kScatter;
  return kind == b.collective && a.size_bytes() == b.size_bytes() &&
         (!reduces || (a.type == b.type && a.op == b.op)) && (!rooted || a.root == b.root);
}

TEST(SignatureTest, DiffersExactlyWhenCallsDisagree) {
  std::vector<Call> calls;
  for (int collective = 0; collective <= static_cast<int>(kScatter); ++collective) {
    for (int type = 0; type < kDataTypeCount; ++type) {
      for (int op = 0; op <= static_cast<int>(ReduceOp::kPreMulSum); ++op) {
        for (const int root : {0, 1, kMaxTeamSize - 1}) {
          for (const uint64_t size_bytes : {uint64_t{8}, kMaxBufferBytes}) {
            calls.push_back({.collective = static_cast<Collective>(collective),
                             .type = static_cast<DataType>(type),
                             .op = static_cast<ReduceOp>(op),
                             .root = root,
                             .count = size_bytes / SizeBytes(static_cast<DataType>(type)),
                             .scalar = {.bits = calls.size()}});  // Each rank has its own.
          }
        }
      }
    }
  }
  for (const Call& a : calls) {
    const Signature signature = Signature::Of(a);
    ASSERT_EQ((signature.size_bytes | signature.kind) >> 56, 0) << "The tag needs these bits.";
    for (const Call& b : calls) {
      if ((signature == Signature::Of(b)) == Agree(a, b)) continue;
      FAIL() << Describe(signature) << " against " << Describe(Signature::Of(b));
    }
  }
}

TEST(SignatureTest, IsDescribedByWhatMatters) {
  const auto describe = [](Collective collective) {
    return Describe(Signature::Of(
        {.collective = collective, .type = kFloat32, .op = ReduceOp::kMax, .root = 2, .count = 6}));
  };
  EXPECT_EQ(describe(kReduce), "ncclReduce of 6 float32 (24 bytes), max, root 2");
  EXPECT_EQ(describe(kAllReduce), "ncclAllReduce of 6 float32 (24 bytes), max");
  EXPECT_EQ(describe(kScatter), "ncclScatter of 24 bytes, root 2");
  EXPECT_EQ(describe(kAllGather), "ncclAllGather of 24 bytes");
  // A peer's words may be anything.
  EXPECT_EQ(Describe({.size_bytes = 3, .kind = 0xfff}), "unknown call of 3 bytes");
  EXPECT_EQ(Describe({.size_bytes = 3, .kind = 0xff0}),
            "ncclAllReduce of 3 unknown type (3 bytes), unknown operator");
}

// Rank 1 of 4, which keeps what it is asked to announce.
class ListeningTeam final : public Team {
 public:
  int rank() const override { return 1; }
  int size() const override { return 4; }
  uint64_t id() const override { return 1; }
  const std::array<std::byte, 16>& secret() const override { return secret_; }
  std::string_view card(int) const override { return ""; }
  std::string Describe(int rank) const override { return absl::StrCat("rank ", rank, " (here)"); }
  absl::Status Send(int, uint32_t, Letter) override { return Absent(); }
  absl::StatusOr<Letter> Receive(int, uint32_t, const WaitLimit&) override { return Absent(); }
  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view, const WaitLimit&) override {
    return Absent();
  }
  absl::StatusOr<std::vector<std::string>> Confer(std::span<const int>, std::string_view,
                                                  const WaitLimit&) override {
    return Absent();
  }
  absl::StatusOr<std::unique_ptr<Team>> Derive(std::span<const int>, std::optional<uint64_t>,
                                               std::string_view, const WaitLimit&) override {
    return Absent();
  }
  void Listen(uint32_t, Listener) override {}
  void AnswerRollCalls(Respondent) override {}
  void CallRoll(std::string) override {}
  std::map<int, std::string> Answers() override { return {}; }
  void Withdraw() override { withdrawn = true; }
  void Observe(TeamObserver*) override {}
  void Announce(const absl::Status& cause) override {
    const absl::MutexLock lock(&mutex_);
    announced.push_back(cause);
  }

  std::vector<absl::Status> announced;
  bool withdrawn = false;

 private:
  static absl::Status Absent() { return absl::UnimplementedError("there are no other ranks"); }

  std::array<std::byte, 16> secret_ = {};
  absl::Mutex mutex_;
};

class HealthTest : public testing::Test {
 protected:
  ListeningTeam team_;
  Health health_{team_};
};

TEST_F(HealthTest, RacingFailuresAllGetTheFirstCauseWhichIsAnnouncedOnce) {
  std::vector<absl::Status> results(4);
  std::vector<std::thread> threads;
  threads.reserve(results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    threads.emplace_back(
        [&, i] { results[i] = health_.Fail(absl::UnknownError(absl::StrCat(i))); });
  }
  for (std::thread& thread : threads) thread.join();
  health_.OnFailure(2, absl::UnavailableError("later"));
  health_.Abort();
  results.push_back(health_.FailDeparted(1, {}, 3));

  ASSERT_EQ(team_.announced.size(), 1);
  for (const absl::Status& result : results) EXPECT_EQ(result, team_.announced[0]);
  EXPECT_EQ(health_.failure().cause(), team_.announced[0]);
  EXPECT_EQ(LastWarning(), team_.announced[0].message());
}

TEST_F(HealthTest, NothingIsLoggedOrAnnouncedAfterAnAbort) {
  const std::string before = LastWarning();
  health_.Abort();
  EXPECT_THAT(health_.Fail(absl::UnknownError("an echo")), IsError(kCancelled, "aborted"));
  health_.OnFailure(0, absl::UnknownError("another"));
  EXPECT_TRUE(team_.announced.empty());
  EXPECT_EQ(LastWarning(), before);
}

TEST_F(HealthTest, ADepartureIsAFailureOnlyOnceTheRankIsNeeded) {
  health_.OnDeparture(3);
  EXPECT_TRUE(health_.HasDeparted(3));
  EXPECT_FALSE(health_.HasDeparted(2));
  EXPECT_OK(health_.failure().cause());
  EXPECT_THAT(health_.FailDeparted(7, Signature::Of({.collective = kAllGather, .count = 5}), 3),
              IsError(kUnavailable,
                      "rank 3 (here) has died or left the communicator, and rank 1 (here) needs it "
                      "in collective number 7, ncclAllGather of 5 bytes"));
}

TEST_F(HealthTest, ARankThatNeedsOneThatWithdrewWithdrawsTooAndHoldsNoStream) {
  health_.OnWithdrawal(3);
  health_.OnDeparture(3);
  EXPECT_OK(health_.failure().cause());
  EXPECT_TRUE(health_.holds_streams());
  EXPECT_THAT(health_.FailDeparted(0, Signature::Of({.collective = kSendTo, .count = 5}), 3),
              IsError(kUnavailable, "revoked, and rank 1 (here) needs it in ncclSend of 5 bytes"));
  EXPECT_TRUE(team_.withdrawn && team_.announced.empty());
  EXPECT_FALSE(health_.holds_streams());
}

TEST_F(HealthTest, AMismatchOfOnePairSaysWhichWayTheBytesGo) {
  const uint64_t kind = Signature::Of({.collective = kAllToAllV}).kind;
  EXPECT_THAT(health_.FailMismatch(9, {4, kind}, 2, {8, kind}),
              IsError(kFailedPrecondition,
                      "number 9: rank 1 (here) called ncclAlltoAllv of 4 bytes from rank 2, but "
                      "rank 2 (here) called ncclAlltoAllv of 8 bytes to rank 1"));
}

TEST_F(HealthTest, AnotherRanksOwnTroubleIsARemoteErrorAndIsNotPassedOn) {
  health_.OnFailure(2, absl::ResourceExhaustedError("no memory"));
  EXPECT_EQ(health_.failure().cause(), absl::UnavailableError("rank 2 failed: no memory"));
  for (const absl::StatusCode shared : {kFailedPrecondition, kUnavailable}) {
    Health health(team_);
    health.OnFailure(2, {shared, "as it was"});
    EXPECT_EQ(health.failure().cause(), absl::Status(shared, "as it was"));
  }
  EXPECT_TRUE(team_.announced.empty());
}

}  // namespace
}  // namespace rccl
