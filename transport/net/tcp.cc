#include "transport/net/tcp.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "transport/net/tcp_stream.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/dialer.h"
#include "transport/socket/endpoint.h"

namespace rccl {
namespace {

// Each end advances only when its owner asks, and a late rank is no error: the owner decides when
// to give up.
constexpr absl::Duration kPatience = absl::InfiniteDuration();

bool AllValid(const std::vector<Socket>& sockets) {
  return std::ranges::all_of(sockets, &Socket::valid);
}

// A handle's topic is the number of sockets, and a caller's purpose is its place among them.
class TcpListener final : public NetListener {
 public:
  TcpListener(Acceptor acceptor, size_t sockets)
      : handle_(EncodeInvitation(kTcpHandleKind, {acceptor.endpoint(), sockets})),
        acceptor_(std::move(acceptor)),
        sockets_(sockets) {}

  const NetHandle& handle() const override { return handle_; }

  absl::StatusOr<std::unique_ptr<NetReceiver>> Accept() override {
    if (!acceptor_) return absl::FailedPreconditionError("the listener has accepted its sender");
    for (auto& [socket, caller] : acceptor_->Advance()) {
      if (sender_.value_or(caller.id) != caller.id || caller.purpose >= sockets_.size()) continue;
      sender_ = caller.id;
      sockets_[caller.purpose] = std::move(socket);
    }
    if (!AllValid(sockets_)) {
      RETURN_IF_ERROR(acceptor_->trouble());
      return nullptr;
    }
    acceptor_.reset();
    return MakeTcpReceiver(std::move(sockets_));
  }

 private:
  NetHandle handle_;
  std::optional<Acceptor> acceptor_;
  std::optional<uint64_t> sender_;
  std::vector<Socket> sockets_;
};

class TcpConnector final : public NetConnector {
 public:
  TcpConnector(const Invitation& invitation, uint64_t self) : sockets_(invitation.topic) {
    dialers_.reserve(sockets_.size());
    for (uint64_t place = 0; place < sockets_.size(); ++place) {
      dialers_.emplace_back(invitation.endpoint, Introduction{self, place},
                            Dialer::Options{.patience = kPatience, .watcher = {}});
    }
  }

  absl::StatusOr<std::unique_ptr<NetSender>> Finish() override {
    if (dialers_.empty()) return outcome_;
    for (size_t place = 0; place < sockets_.size(); ++place) {
      if (sockets_[place].valid()) continue;
      absl::StatusOr<Socket> socket = dialers_[place].Advance();
      if (!socket.ok()) {
        dialers_.clear();
        sockets_.clear();
        outcome_ = socket.status();
        return outcome_;
      }
      sockets_[place] = *std::move(socket);
    }
    if (!AllValid(sockets_)) return nullptr;
    dialers_.clear();
    return MakeTcpSender(std::move(sockets_));
  }

 private:
  std::vector<Dialer> dialers_;
  std::vector<Socket> sockets_;
  absl::Status outcome_ = absl::FailedPreconditionError("the connector has finished");
};

class TcpNet final : public Net {
 public:
  TcpNet(std::vector<IpAddress> addresses, size_t sockets)
      : addresses_(std::move(addresses)), sockets_(sockets) {}

  absl::StatusOr<std::unique_ptr<NetListener>> Listen() override {
    ASSIGN_OR_RETURN(Acceptor acceptor,
                     Acceptor::Open(addresses_, {.patience = kPatience, .watcher = {}}));
    return std::make_unique<TcpListener>(std::move(acceptor), sockets_);
  }

  absl::StatusOr<std::unique_ptr<NetConnector>> Connect(const NetHandle& handle) override {
    const std::optional<Invitation> invitation = DecodeInvitation(kTcpHandleKind, handle);
    if (!invitation || invitation->topic < 1 || invitation->topic > kMaxTcpSockets) {
      return absl::InvalidArgumentError("the handle is not a TCP listener's");
    }
    ASSIGN_OR_RETURN(const uint64_t self, RandomValue<uint64_t>());
    return std::make_unique<TcpConnector>(*invitation, self);
  }

 private:
  const std::vector<IpAddress> addresses_;
  const size_t sockets_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Net>> MakeTcpNet(std::string_view interfaces, int64_t sockets) {
  ASSIGN_OR_RETURN(std::vector<IpAddress> addresses, LocalAddresses(interfaces));
  return std::make_unique<TcpNet>(std::move(addresses),
                                  std::clamp<int64_t>(sockets, 1, kMaxTcpSockets));
}

}  // namespace rccl
