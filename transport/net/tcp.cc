#include "transport/net/tcp.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/status.h"
#include "transport/net/socket_set.h"
#include "transport/net/tcp_stream.h"

namespace rccl {
namespace {

class TcpListener final : public NetListener {
 public:
  explicit TcpListener(SocketSetListener listener) : listener_(std::move(listener)) {}

  const NetHandle& handle() const override { return listener_.handle(); }

  absl::StatusOr<std::unique_ptr<NetReceiver>> Accept() override {
    ASSIGN_OR_RETURN(std::vector<Socket> sockets, listener_.Advance());
    return sockets.empty() ? nullptr : MakeTcpReceiver(std::move(sockets));
  }

 private:
  SocketSetListener listener_;
};

class TcpConnector final : public NetConnector {
 public:
  explicit TcpConnector(SocketSetConnector connector) : connector_(std::move(connector)) {}

  absl::StatusOr<std::unique_ptr<NetSender>> Finish() override {
    ASSIGN_OR_RETURN(std::vector<Socket> sockets, connector_.Advance());
    return sockets.empty() ? nullptr : MakeTcpSender(std::move(sockets));
  }

 private:
  SocketSetConnector connector_;
};

class TcpNet final : public Net {
 public:
  TcpNet(std::vector<IpAddress> addresses, size_t sockets)
      : addresses_(std::move(addresses)), sockets_(sockets) {}

  // Then a reply carries the acknowledgement.
  bool is_two_way() const override { return true; }

  absl::StatusOr<std::unique_ptr<NetListener>> Listen() override {
    ASSIGN_OR_RETURN(SocketSetListener listener,
                     SocketSetListener::Open(kTcpHandleKind, addresses_, sockets_));
    return std::make_unique<TcpListener>(std::move(listener));
  }

  absl::StatusOr<std::unique_ptr<NetConnector>> Connect(const NetHandle& handle) override {
    ASSIGN_OR_RETURN(SocketSetConnector connector,
                     SocketSetConnector::Open(kTcpHandleKind, handle, 1, kMaxTcpSockets));
    return std::make_unique<TcpConnector>(std::move(connector));
  }

 private:
  const std::vector<IpAddress> addresses_;
  const size_t sockets_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Net>> MakeTcpNet(std::string_view interfaces, int64_t sockets,
                                                std::string_view nic) {
  ASSIGN_OR_RETURN(std::vector<IpAddress> addresses, LocalAddresses(interfaces, nic));
  return std::make_unique<TcpNet>(std::move(addresses),
                                  std::clamp<int64_t>(sockets, 1, kMaxTcpSockets));
}

}  // namespace rccl
