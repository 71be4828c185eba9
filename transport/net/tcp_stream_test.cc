#include "transport/net/tcp_stream.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <optional>
#include <vector>

#include "base/status_matchers.h"
#include "transport/net/test_tools.h"

namespace rccl {
namespace {

class TcpStreamTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK_AND_ASSIGN(const std::vector<IpAddress> loopback, LocalAddresses("lo"));
    ASSERT_OK_AND_ASSIGN(Socket listener, Socket::ListenTcp(loopback.front()));
    std::vector<Socket> near(1);
    std::vector<Socket> far(1);
    ASSERT_OK_AND_ASSIGN(near[0], Socket::ConnectTcp(loopback.front(), listener.LocalPort()));
    sender_ = MakeTcpSender(std::move(near));
    // A listener offers a connection only once data has come.
    ASSERT_TRUE(sender_->Post(NetPieces{}).value_or(false));
    ASSERT_OK(Drive([&] { return sender_->Test(); }));
    ASSERT_OK(Drive([&]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(far[0], listener.Accept());
      return far[0].valid();
    }));
    receivers_fd_ = far[0].fd();
    receiver_ = MakeTcpReceiver(std::move(far));
    ASSERT_TRUE(receiver_->Post(NetPieces{}).value_or(false));
    ASSERT_OK(Drive([&]() -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(const std::optional<size_t> received, receiver_->Test());
      return received.has_value();
    }));
  }

  // Sends 64 messages. Before how many of them was the receiver set to delay acknowledgements?
  int CountDelays(size_t size_bytes) {
    const Bytes message(size_bytes);
    Bytes buffer(size_bytes);
    int delays = 0;
    for (int i = 0; i < 64; ++i) {
      EXPECT_TRUE(receiver_->Post(buffer).value_or(false));
      int quick = 0;
      socklen_t size = sizeof quick;
      EXPECT_EQ(getsockopt(receivers_fd_, IPPROTO_TCP, TCP_QUICKACK, &quick, &size), 0);
      delays += quick == 0 ? 1 : 0;
      EXPECT_TRUE(sender_->Post(message).value_or(false));
      int done = 0;
      EXPECT_OK(Drive([&]() -> absl::StatusOr<bool> {
        ASSIGN_OR_RETURN(const bool sent, sender_->Test());
        ASSIGN_OR_RETURN(const std::optional<size_t> received, receiver_->Test());
        done += (sent ? 1 : 0) + (received ? 1 : 0);
        return done == 2;
      }));
    }
    return delays;
  }

  std::unique_ptr<NetSender> sender_;
  std::unique_ptr<NetReceiver> receiver_;
  int receivers_fd_ = -1;
};

TEST_F(TcpStreamTest, OnlyShortMessagesAreAcknowledgedLate) {
  constexpr size_t kLongBytes = size_t{128} << 10;
  // In which the receiver learns that they are long.
  CountDelays(kLongBytes);
  EXPECT_EQ(CountDelays(kLongBytes), 0);
  EXPECT_GT(CountDelays(100), 0);
}

}  // namespace
}  // namespace rccl
