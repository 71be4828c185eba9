#include "transport/net/socket_set.h"

#include <algorithm>

#include "base/status.h"
#include "transport/socket/endpoint.h"

namespace rccl {
namespace {

constexpr absl::Duration kPatience = absl::InfiniteDuration();

bool AllValid(const std::vector<Socket>& sockets) {
  return std::ranges::all_of(sockets, &Socket::valid);
}

}  // namespace

// A handle's topic is the number of sockets, and a caller's purpose is its place among them.
absl::StatusOr<SocketSetListener> SocketSetListener::Open(uint32_t kind,
                                                          std::vector<IpAddress> addresses,
                                                          size_t sockets) {
  ASSIGN_OR_RETURN(Acceptor acceptor,
                   Acceptor::Open(std::move(addresses), {.patience = kPatience, .watcher = {}}));
  const NetHandle handle = EncodeInvitation(kind, {acceptor.endpoint(), sockets});
  return SocketSetListener(handle, std::move(acceptor), sockets);
}

absl::StatusOr<std::vector<Socket>> SocketSetListener::Advance() {
  if (!acceptor_) return absl::FailedPreconditionError("the listener has accepted its sender");
  for (auto& [socket, caller] : acceptor_->Advance()) {
    if (caller_.value_or(caller.id) != caller.id || caller.purpose >= sockets_.size()) continue;
    caller_ = caller.id;
    sockets_[caller.purpose] = std::move(socket);
  }
  if (!AllValid(sockets_)) {
    RETURN_IF_ERROR(acceptor_->trouble());
    return std::vector<Socket>();
  }
  acceptor_.reset();
  return std::move(sockets_);
}

absl::StatusOr<SocketSetConnector> SocketSetConnector::Open(uint32_t kind, const NetHandle& handle,
                                                            size_t least_sockets,
                                                            size_t most_sockets) {
  const std::optional<Invitation> invitation = DecodeInvitation(kind, handle);
  if (!invitation || invitation->topic < least_sockets || invitation->topic > most_sockets) {
    return absl::InvalidArgumentError("the handle is not that of a listener of this network");
  }
  ASSIGN_OR_RETURN(const uint64_t self, RandomValue<uint64_t>());
  SocketSetConnector connector;
  connector.sockets_.resize(invitation->topic);
  connector.dialers_.reserve(invitation->topic);
  for (uint64_t place = 0; place < invitation->topic; ++place) {
    connector.dialers_.emplace_back(invitation->endpoint, Introduction{self, place},
                                    Dialer::Options{.patience = kPatience, .watcher = {}});
  }
  return connector;
}

absl::StatusOr<std::vector<Socket>> SocketSetConnector::Advance() {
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
  if (!AllValid(sockets_)) return std::vector<Socket>();
  dialers_.clear();
  return std::move(sockets_);
}

}  // namespace rccl
