// Makes a connection of several proven sockets. Nothing here blocks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "transport/net/net.h"
#include "transport/socket/acceptor.h"
#include "transport/socket/dialer.h"
#include "transport/socket/socket.h"

namespace rccl {

// Each end advances only when its owner asks, and a late rank is no error: the owner decides when
// to give up. Both get the sockets in the same order.

// Accepts the first caller that presents its handle, and then no other.
class SocketSetListener {
 public:
  // `kind` tells the handle from other invitations.
  static absl::StatusOr<SocketSetListener> Open(uint32_t kind, std::vector<IpAddress> addresses,
                                                size_t sockets);

  const NetHandle& handle() const { return handle_; }
  // Empty until all have come.
  absl::StatusOr<std::vector<Socket>> Advance();

 private:
  SocketSetListener(const NetHandle& handle, Acceptor acceptor, size_t sockets)
      : handle_(handle), acceptor_(std::move(acceptor)), sockets_(sockets) {}

  NetHandle handle_;
  std::optional<Acceptor> acceptor_;
  std::optional<uint64_t> caller_;
  std::vector<Socket> sockets_;
};

class SocketSetConnector {
 public:
  // A handle of another kind, or for a number of sockets out of this range, is kInvalidArgument.
  static absl::StatusOr<SocketSetConnector> Open(uint32_t kind, const NetHandle& handle,
                                                 size_t least_sockets, size_t most_sockets);

  // Empty until all are connected.
  absl::StatusOr<std::vector<Socket>> Advance();

 private:
  SocketSetConnector() = default;

  std::vector<Dialer> dialers_;
  std::vector<Socket> sockets_;
  absl::Status outcome_ = absl::FailedPreconditionError("the connector has finished");
};

}  // namespace rccl
