#include "transport/socket/acceptor.h"

#include <poll.h>
#include <sys/epoll.h>

#include <algorithm>
#include <optional>

#include "base/status.h"

namespace rccl {
namespace {

// A whole backlog of the usual size. A flood that never ends must not hold the caller for ever.
constexpr int kMaxAcceptsAtOnce = 4097;

}  // namespace

absl::StatusOr<Acceptor> Acceptor::Open(std::vector<IpAddress> addresses, const Options& options) {
  Acceptor acceptor(options);
  Endpoint& endpoint = acceptor.endpoint_;
  ASSIGN_OR_RETURN(endpoint.id, RandomValue<uint64_t>());
  ASSIGN_OR_RETURN(endpoint.key, RandomValue<Secret>());
  // Several addresses share one socket; AcceptFrom turns away what comes by any other.
  ASSIGN_OR_RETURN(Socket tcp, Socket::ListenTcp(addresses.size() == 1 ? std::optional(addresses[0])
                                                                       : std::nullopt));
  endpoint.port = tcp.LocalPort();
  endpoint.addresses = std::move(addresses);
  acceptor.listeners_.push_back(std::move(tcp));
  if (options.unix_socket) {
    ASSIGN_OR_RETURN(Socket local, Socket::ListenUnix(endpoint.UnixName()));
    acceptor.listeners_.push_back(std::move(local));
  }
  for (Socket& listener : acceptor.listeners_) {
    RETURN_IF_ERROR(listener.Watch(options.watcher, EPOLLIN));
  }
  return acceptor;
}

absl::StatusOr<Acceptor> Acceptor::WithTypedKey(Socket listener, const Secret& key,
                                                const Options& options) {
  Acceptor acceptor(options);
  acceptor.typed_key_ = true;
  acceptor.endpoint_.key = key;
  acceptor.endpoint_.port = listener.LocalPort();
  RETURN_IF_ERROR(listener.Watch(options.watcher, EPOLLIN));
  acceptor.listeners_.push_back(std::move(listener));
  return acceptor;
}

std::vector<Acceptor::Admitted> Acceptor::Advance() {
  std::vector<pollfd> polled;
  polled.reserve(callers_.size() + listeners_.size());
  for (const Caller& caller : callers_) polled.push_back({caller.socket.fd(), POLLIN, 0});
  for (const Socket& listener : listeners_) polled.push_back({listener.fd(), POLLIN, 0});
  const bool try_all = poll(polled.data(), polled.size(), 0) < 0;
  auto next = polled.begin();
  const auto next_is_ready = [&] { return (next++)->revents != 0 || try_all; };

  std::vector<Admitted> admitted;
  const absl::Time now = SteadyNow();
  for (Caller& caller : callers_) {
    if (next_is_ready()) Hear(caller, admitted);
  }
  callers_.remove_if(
      [&](const Caller& caller) { return !caller.socket.valid() || caller.deadline <= now; });

  trouble_ = absl::OkStatus();
  for (Socket& listener : listeners_) {
    absl::Status status = next_is_ready() ? AcceptFrom(listener, admitted) : absl::OkStatus();
    if (status.ok()) status = listener.Watch(options_.watcher, EPOLLIN);
    // It stays readable, and would keep the poller spinning.
    if (!status.ok()) listener.Unwatch();
    trouble_.Update(status);
  }
  retry_at_ = trouble_.ok() ? absl::InfiniteFuture() : now + absl::Milliseconds(20);
  return admitted;
}

absl::Status Acceptor::AcceptFrom(Socket& listener, std::vector<Admitted>& admitted) {
  const std::vector<IpAddress>& offered = endpoint_.addresses;
  for (int i = 0; i < kMaxAcceptsAtOnce; ++i) {
    absl::StatusOr<Socket> socket = listener.Accept();
    if (!socket.ok()) {
      // Without a free descriptor accept fails even when nobody waits.
      pollfd waiting = {listener.fd(), POLLIN, 0};
      if (poll(&waiting, 1, 0) == 0) break;
      if (DropStrangerBeyond(0)) continue;
      return socket.status();
    }
    if (!socket->valid()) break;
    if (!socket->is_unix() && !offered.empty() &&
        std::find(offered.begin(), offered.end(), socket->LocalAddress()) == offered.end()) {
      continue;
    }
    Caller caller;
    caller.socket = *std::move(socket);
    caller.deadline = SteadyNow() + kStrangerTimeout;
    Hear(caller, admitted);
    if (!caller.socket.valid()) continue;
    RETURN_IF_ERROR(caller.socket.Watch(options_.watcher, EPOLLIN));
    callers_.push_back(std::move(caller));
    DropStrangerBeyond(kMaxStrangers);
  }
  return absl::OkStatus();
}

void Acceptor::Hear(Caller& caller, std::vector<Admitted>& admitted) {
  const absl::StatusOr<bool> proven = Converse(caller);
  if (!proven.ok()) {
    caller.socket = Socket();
  } else if (*proven) {
    admitted.push_back({std::move(caller.socket), caller.hello.caller});
  }
}

absl::StatusOr<bool> Acceptor::Converse(Caller& caller) {
  const auto proof = [&](HandshakeStep step) {
    return Proof(endpoint_.key, step, caller.hello, caller.challenge_nonce);
  };
  if (caller.challenged) {
    ASSIGN_OR_RETURN(const bool whole,
                     ReceiveRest(caller.socket, caller.response, caller.filled_bytes));
    if (whole && caller.response.proof != proof(HandshakeStep::kResponse)) {
      return absl::PermissionDeniedError("wrong response");
    }
    return whole;
  }
  ASSIGN_OR_RETURN(const bool whole, ReceiveRest(caller.socket, caller.hello, caller.filled_bytes));
  if (!whole) return false;
  if (caller.hello.proof != proof(HandshakeStep::kHello)) {
    if (typed_key_ && caller.hello.caller.purpose == kTypedKey) {
      met_wrong_key_ = true;
      caller.socket.Send(BytesOf(kWrongKey)).IgnoreError();
    }
    return absl::PermissionDeniedError("wrong hello");
  }
  if (caller.hello.is_all != 0) {
    if (!caller.socket.is_unix()) return absl::PermissionDeniedError("TCP needs a challenge");
    return true;
  }
  ASSIGN_OR_RETURN(caller.challenge_nonce, RandomValue<Secret>());
  const Challenge challenge = {caller.challenge_nonce, proof(HandshakeStep::kChallenge)};
  ASSIGN_OR_RETURN(const size_t sent, caller.socket.Send(BytesOf(challenge)));
  if (sent != sizeof(challenge)) return absl::UnavailableError("no room for the challenge");
  caller.challenged = true;
  caller.deadline = SteadyNow() + options_.patience;
  return false;
}

bool Acceptor::DropStrangerBeyond(size_t most) {
  const auto is_stranger = [](const Caller& caller) { return !caller.challenged; };
  if (std::cmp_less_equal(std::count_if(callers_.begin(), callers_.end(), is_stranger), most)) {
    return false;
  }
  callers_.erase(std::find_if(callers_.begin(), callers_.end(), is_stranger));
  return true;
}

absl::Time Acceptor::next_timer() const {
  absl::Time next = retry_at_;
  for (const Caller& caller : callers_) next = std::min(next, caller.deadline);
  return next;
}

bool Acceptor::IsGreeting(uint64_t caller_id) const {
  return std::any_of(callers_.begin(), callers_.end(), [&](const Caller& caller) {
    return caller.challenged && caller.hello.caller.id == caller_id;
  });
}

}  // namespace rccl
