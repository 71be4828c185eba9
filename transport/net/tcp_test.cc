#include "transport/net/tcp.h"

#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/status_matchers.h"
#include "transport/net/conformance.h"
#include "transport/net/test_tools.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/endpoint.h"

namespace rccl {
namespace {

absl::StatusOr<std::unique_ptr<Net>> MakeLoopbackNet() { return MakeTcpNet("lo"); }
absl::StatusOr<std::unique_ptr<Net>> MakeStripedNet() { return MakeTcpNet("lo", 3); }
absl::StatusOr<std::unique_ptr<Net>> MakeWidestNet() { return MakeTcpNet("lo", 1000); }

INSTANTIATE_TEST_SUITE_P(Tcp, NetConformance,
                         testing::Values(&MakeLoopbackNet, &MakeStripedNet, &MakeWidestNet));

class TcpTest : public NetConformance {};
INSTANTIATE_TEST_SUITE_P(Tcp, TcpTest, testing::Values(&MakeLoopbackNet, &MakeStripedNet));

TEST_P(TcpTest, OnlyTheHandlesHolderIsAcceptedAmongStrangers) {
  ASSERT_OK_AND_ASSIGN(const auto listener, net_->Listen());
  Invitation invitation =
      DecodeInvitation(kTcpHandleKind, listener->handle()).value_or(Invitation{});
  ASSERT_EQ(invitation.endpoint.addresses.size(), 1);
  std::vector<Socket> strangers;
  for (size_t i = 0; i < 2 * kMaxStrangers; ++i) {
    ASSERT_OK_AND_ASSIGN(Socket socket, Socket::ConnectTcp(invitation.endpoint.addresses[0],
                                                           invitation.endpoint.port));
    socket.Send(std::string(i % 3 == 0 ? 1000 : 1, '\xff')).IgnoreError();
    strangers.push_back(std::move(socket));
  }

  invitation.endpoint.key[0] ^= std::byte{1};
  ASSERT_OK_AND_ASSIGN(const auto wrong,
                       net_->Connect(EncodeInvitation(kTcpHandleKind, invitation)));
  absl::StatusOr<std::unique_ptr<NetSender>> sender;
  while ((sender = wrong->Finish()).ok() && *sender == nullptr) {
    ASSERT_OK_AND_ASSIGN(const auto receiver, listener->Accept());
    ASSERT_EQ(receiver, nullptr);
    absl::SleepFor(absl::Milliseconds(1));
  }
  EXPECT_THAT(sender, IsError(absl::StatusCode::kUnavailable, "calling port"));

  EXPECT_OK(Connect(*listener));
  EXPECT_THAT(listener->Accept(), IsError(absl::StatusCode::kFailedPrecondition, "accepted"));
}

TEST_P(TcpTest, TheListenerDecidesTheNumberOfSockets) {
  ASSERT_OK_AND_ASSIGN(const auto listener, MakeTcpNet("lo", 2).value()->Listen());
  EXPECT_OK(Connect(*listener));
  Invitation invitation =
      DecodeInvitation(kTcpHandleKind, listener->handle()).value_or(Invitation{});
  EXPECT_EQ(invitation.topic, 2);
  for (const uint64_t sockets : {0, kMaxTcpSockets + 1}) {
    invitation.topic = sockets;
    EXPECT_THAT(net_->Connect(EncodeInvitation(kTcpHandleKind, invitation)),
                IsError(absl::StatusCode::kInvalidArgument, "handle"));
  }
}

TEST_P(TcpTest, BothWaysCarryMoreThanTheSocketsHoldAtOnce) {
  const std::unique_ptr<NetSender> senders[] = {receiver_->Reverse(), std::move(sender_)};
  const std::unique_ptr<NetReceiver> receivers[] = {senders[1]->Reverse(), std::move(receiver_)};
  for (const size_t size_bytes : {size_t{0}, size_t{77}, size_t{24} << 20, size_t{5}}) {
    const Bytes messages[] = {Pattern(size_bytes, 1), Pattern(size_bytes, 2)};
    Bytes buffers[] = {Bytes(size_bytes), Bytes(size_bytes)};
    for (const int way : {0, 1}) ASSERT_TRUE(senders[way]->Post(messages[way]).value_or(false));
    // A sender that is stuck looks for its peer's end, and must not take the other way's bytes.
    int done = 0;
    for (const int way : {0, 1}) done += senders[way]->Test().value() ? 1 : 0;
    for (const int way : {0, 1}) ASSERT_TRUE(receivers[way]->Post(buffers[way]).value_or(false));
    ASSERT_OK(Drive([&]() -> absl::StatusOr<bool> {
      for (const int way : {0, 1}) {
        ASSIGN_OR_RETURN(const bool sent, senders[way]->Test());
        ASSIGN_OR_RETURN(const std::optional<size_t> received, receivers[way]->Test());
        done += (sent ? 1 : 0) + (received == size_bytes ? 1 : 0);
      }
      return done == 4;
    }));
    for (const int way : {0, 1}) EXPECT_TRUE(Same(buffers[way], messages[way])) << size_bytes;
  }
}

TEST_P(TcpTest, AStuckSenderFindsItsPeerGoneBehindAnUnreadMessageWhichStillArrives) {
  std::unique_ptr<NetSender> peers_sender = receiver_->Reverse();
  const std::unique_ptr<NetReceiver> own_receiver = sender_->Reverse();
  const Bytes last = Pattern(100, 1);
  const Bytes unwanted(size_t{24} << 20);
  ASSERT_TRUE(peers_sender->Post(last).value_or(false));
  ASSERT_OK(Drive([&] { return peers_sender->Test(); }));
  ASSERT_TRUE(sender_->Post(unwanted).value_or(false));
  receiver_.reset();
  EXPECT_FALSE(sender_->Test().value_or(true)) << "The other end keeps the connection open.";
  peers_sender.reset();
  EXPECT_THAT(Drive([&] { return sender_->Test(); }), IsError(absl::StatusCode::kUnavailable, ""));

  Bytes buffer(last.size());
  ASSERT_TRUE(own_receiver->Post(buffer).value_or(false));
  EXPECT_EQ(own_receiver->Test().value(), last.size());
  EXPECT_TRUE(Same(buffer, last));
}

// After a reset the kernel would not send a lost packet again.
TEST_P(TcpTest, AMessageThatIsNeverReadDoesNotTurnACloseIntoAReset) {
  std::unique_ptr<NetSender> unheard = receiver_->Reverse();
  std::unique_ptr<NetReceiver> deaf = sender_->Reverse();
  Bytes buffer(100);
  ASSERT_TRUE(unheard->Post(buffer).value_or(false));
  ASSERT_OK(Drive([&] { return unheard->Test(); }));
  // For it to arrive, even where loopback is served later.
  absl::SleepFor(absl::Milliseconds(100));
  deaf.reset();
  sender_.reset();
  ASSERT_TRUE(receiver_->Post(buffer).value_or(false));
  EXPECT_THAT(Drive([&]() -> absl::StatusOr<bool> {
                RETURN_IF_ERROR(receiver_->Test().status());
                return false;
              }),
              IsError(absl::StatusCode::kUnavailable, "closed the connection"));
}

TEST(TcpNetTest, UnknownInterfaceIsRefused) {
  EXPECT_THAT(MakeTcpNet("=nonesuch"), IsError(absl::StatusCode::kInvalidArgument, "=nonesuch"));
}

}  // namespace
}  // namespace rccl
