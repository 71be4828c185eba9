#include "collectives/watch/report.h"

#include <random>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "transport/control/team.h"

namespace rccl {
namespace {

constexpr Call kSum = {.type = DataType::kFloat32, .count = 4};
Call ReceiveFrom(int peer) {
  return {.collective = Collective::kReceiveFrom, .root = peer, .count = 8};
}

// After `sums` lone collectives, and then `last` if there is one.
Standing After(int sums, bool waiting, std::optional<Call> last = std::nullopt) {
  CallHistory history;
  for (int i = 0; i < sums + (last ? 1 : 0); ++i) {
    history.BeginBatch();
    history.Add(i < sums ? kSum : last.value_or(kSum));
  }
  return Standing::Decode(Standing::Of(history, waiting).Encode(), kMaxTeamSize)
      .value_or(Standing());
}

std::string VerdictOf(const Report& report) {
  return report.Verdict([](int rank) { return absl::StrCat("R", rank); });
}

TEST(CallHistory, KeepsTheLastCallsAndCountsAllCollectives) {
  CallHistory history;
  for (int i = 0; i < 100; ++i) history.Add(kSum);
  history.BeginBatch();
  history.Add(ReceiveFrom(3));
  EXPECT_EQ(history.collectives(), 100);
  ASSERT_EQ(history.Last().size(), CallHistory::kLength);
  EXPECT_EQ(history.Last()[0].Describe(),
            "collective number 70, ncclAllReduce of 4 float32 (16 bytes), sum");
  ASSERT_EQ(history.LastBatch().size(), 1);
  EXPECT_EQ(history.LastBatch()[0].Describe(), "ncclRecv of 8 bytes from rank 3");
}

TEST(Report, NamesTheRankThatIsFurthestBehind) {
  const Report report = {.standings = {{0, After(5, true)},
                                       {1, After(4, false)},
                                       {2, After(2, false)},
                                       {3, After(5, true)}},
                         .departed = {4, 5, 7}};
  EXPECT_EQ(VerdictOf(report), "R2 is late for collective number 3, and so is 1 more");
  EXPECT_EQ(report.Details(), R"(
  ranks 4-5, 7: gone
  rank 2: not waiting; last call: collective number 2, ncclAllReduce of 4 float32 (16 bytes), sum
  rank 1: not waiting; last call: collective number 4, ncclAllReduce of 4 float32 (16 bytes), sum
  ranks 0, 3: waiting; last call: collective number 5, ncclAllReduce of 4 float32 (16 bytes), sum)");
}

TEST(Report, FollowsAChainOfReceivesPastBystanders) {
  EXPECT_EQ(VerdictOf({.standings = {{0, After(1, true, ReceiveFrom(2))},
                                     {1, After(1, false)},
                                     {2, After(1, true, ReceiveFrom(3))},
                                     {3, After(1, false)}}}),
            "R3 is late for rank 2's ncclRecv of 8 bytes from rank 3");
}

TEST(Report, BlamesNobodyWithoutCause) {
  EXPECT_EQ(VerdictOf({.standings = {{0, After(1, false)}, {1, After(0, false)}}}), "");
  EXPECT_THAT(VerdictOf({.standings = {{0, After(0, true, ReceiveFrom(1))},
                                       {1, After(0, true, ReceiveFrom(0))}}}),
              testing::StartsWith("all ranks wait"));
  EXPECT_EQ(VerdictOf({.standings = {{0, After(1, true)}, {1, After(1, false)}}}),
            "R1 is elsewhere");
  EXPECT_EQ(VerdictOf({.standings = {{0, After(1, true)}}, .silent = {1, 2, 3}}),
            "R1 is not answering, and so are 2 more");
}

TEST(Report, StaysShortForManyRanks) {
  Report report;
  for (int rank = 0; rank < 20'000; rank += 2) {
    report.standings[rank] = After(0, true, ReceiveFrom(rank + 1));
    report.silent.push_back(rank + 1);
  }
  EXPECT_LT(report.Details().size(), 4096);
  EXPECT_THAT(report.Details(), testing::EndsWith("and 9984 more groups"));
}

TEST(Standing, DamagedAnswersAreRefusedOrInRange) {
  const std::string whole = After(3, true, ReceiveFrom(5)).Encode();
  EXPECT_TRUE(Standing::Decode(whole, 6));
  EXPECT_FALSE(Standing::Decode(whole, 5));
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_FALSE(Standing::Decode(whole.substr(0, size), 6));
  }
  std::mt19937 random(1);
  for (int i = 0; i < 5000; ++i) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    if (const std::optional<Standing> standing = Standing::Decode(bytes, 6)) {
      const Report report = {.standings = {{0, *standing}, {5, After(0, false)}}};
      EXPECT_LT(VerdictOf(report).size() + report.Details().size(), 1024);
    }
  }
}

}  // namespace
}  // namespace rccl
