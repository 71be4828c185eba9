#include "transport/net/tcp.h"

#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "base/status_matchers.h"
#include "transport/net/conformance.h"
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

TEST(TcpNetTest, UnknownInterfaceIsRefused) {
  EXPECT_THAT(MakeTcpNet("=nonesuch"), IsError(absl::StatusCode::kInvalidArgument, "=nonesuch"));
}

}  // namespace
}  // namespace rccl
