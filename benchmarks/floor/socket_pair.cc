#include "benchmarks/floor/socket_pair.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "base/sizes.h"
#include "base/status.h"

namespace rccl::floor {

absl::StatusOr<SocketPair> SocketPair::Connect(Rendezvous& rendezvous) {
  if (rendezvous.ranks() != 2) {
    return absl::InvalidArgumentError("over TCP the floor needs 2 ranks");
  }
  ASSIGN_OR_RETURN(const std::vector<IpAddress> loopback, LocalAddresses("lo"));
  ASSIGN_OR_RETURN(Socket listener, Socket::ListenTcp(loopback.front()));
  ASSIGN_OR_RETURN(const auto ports, rendezvous.Exchange(listener.LocalPort()));
  SocketPair pair;
  // A listener offers a connection only once data has come.
  std::byte hello[1] = {};
  if (rendezvous.rank() == 1) {
    ASSIGN_OR_RETURN(pair.socket_, Socket::ConnectTcp(loopback.front(), ports.front().value));
    RETURN_IF_ERROR(pair.Exchange(hello, {}));
    return pair;
  }
  const absl::Time deadline = absl::Now() + absl::Minutes(1);
  while (!pair.socket_.valid()) {
    if (absl::Now() > deadline) return absl::DeadlineExceededError("rank 1 did not connect");
    ASSIGN_OR_RETURN(pair.socket_, listener.Accept());
  }
  RETURN_IF_ERROR(pair.Exchange({}, hello));
  return pair;
}

absl::Status SocketPair::Exchange(std::span<const std::byte> out, std::span<std::byte> in) {
  // So that the kernel's copy is still in the cache when the peer takes it.
  constexpr size_t kPieceBytes = kMiB;
  while (!out.empty() || !in.empty()) {
    if (!out.empty()) {
      const iovec piece = {const_cast<std::byte*>(out.data()), std::min(out.size(), kPieceBytes)};
      ASSIGN_OR_RETURN(const size_t sent, socket_.Send({&piece, 1}));
      out = out.subspan(sent);
    }
    if (!in.empty()) {
      ASSIGN_OR_RETURN(const size_t received, socket_.Receive(in));
      in = in.subspan(received);
    }
  }
  return absl::OkStatus();
}

}  // namespace rccl::floor
