// What the control plane makes of damaged bytes from a peer.
#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_matchers.h"
#include "transport/control/descriptor_pool.h"
#include "transport/control/frame.h"
#include "transport/control/frame_stream.h"
#include "transport/control/news.h"
#include "transport/control/plain_bytes.h"
#include "transport/control/roster.h"
#include "transport/socket/secret.h"
#include "transport/socket/socket.h"

namespace rccl {
namespace {

using enum absl::StatusCode;

TEST(DecodersTest, DamagedRostersAndNewsAreRefusedOrInRange) {
  Roster roster(1, {});
  News news(3);
  for (int rank = 0; rank < 3; ++rank) {
    roster.Add({{static_cast<uint64_t>(rank / 2), {}, 9, {IpAddress{}}}, "host", 5}, "card");
    news.Add({rank, rank == 1 ? absl::AbortedError("why") : absl::OkStatus()});
  }
  const std::string roster_bytes = roster.Encode();
  size_t first = 0;
  const std::string news_bytes = news.Encode(first);
  ASSERT_OK_AND_ASSIGN(const Roster copy, Roster::Decode(roster_bytes));
  EXPECT_EQ(copy.RanksOn(0), (std::vector{0, 1}));
  for (size_t length = 0; length < roster_bytes.size(); ++length) {
    EXPECT_FALSE(Roster::Decode(roster_bytes.substr(0, length)).ok());
  }
  std::mt19937 random(3);
  const auto damage = [&](std::string bytes) {
    bytes[random() % bytes.size()] = static_cast<char>(random());
    return bytes;
  };
  for (int i = 0; i < 3000; ++i) {
    const absl::StatusOr<Roster> decoded = Roster::Decode(damage(roster_bytes));
    for (int rank = 0; decoded.ok() && rank < decoded->size(); ++rank) {
      EXPECT_TRUE(std::ranges::count(decoded->RanksOn(decoded->plane(rank).endpoint.id), rank));
    }
    for (const NewsItem& item :
         News::Decode(damage(news_bytes), 3).value_or(std::vector<NewsItem>())) {
      EXPECT_TRUE(item.rank >= 0 && item.rank < 3);
      EXPECT_TRUE(item.failure.ok() || item.serial < kMaxAnnouncements);
    }
  }
}

TEST(DecodersTest, MalformedFramesEndTheLinkAfterTheGoodOnes) {
  ASSERT_OK_AND_ASSIGN(const uint64_t id, RandomValue<uint64_t>());
  const std::string name = absl::StrCat("rccl-test-", id);
  ASSERT_OK_AND_ASSIGN(Socket listener, Socket::ListenUnix(name));
  for (const FrameHeader& bad :
       {FrameHeader{.payload_bytes = kMaxFrameBytes + 1}, FrameHeader{.has_descriptor = 1},
        FrameHeader{.type = static_cast<FrameType>(static_cast<int>(kLastFrameType) + 1)}}) {
    ASSERT_OK_AND_ASSIGN(Socket out, Socket::ConnectUnix(name));
    ASSERT_OK_AND_ASSIGN(Socket in, listener.Accept());
    DescriptorPool pool;
    FrameReader reader;
    std::vector<Frame> frames;
    for (const char byte : absl::StrCat(BytesOf(FrameHeader{.payload_bytes = 2}), "ok")) {
      ASSERT_OK(reader.Read(in, pool, frames));
      ASSERT_OK(out.Send(std::string_view(&byte, 1)));
    }
    ASSERT_OK(out.Send(BytesOf(bad)));
    EXPECT_THAT(reader.Read(in, pool, frames), IsError(kInternal, "malformed"));
    ASSERT_EQ(frames.size(), 1);
    EXPECT_EQ(frames[0].bytes(), "ok");
  }
}

}  // namespace
}  // namespace rccl
