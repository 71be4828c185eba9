// The barest exchange of bytes between two ranks over TCP, on loopback.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/statusor.h"
#include "benchmarks/floor/rendezvous.h"
#include "transport/socket/socket.h"

namespace rccl::floor {

class SocketPair {
 public:
  // Collective, for two ranks.
  static absl::StatusOr<SocketPair> Connect(Rendezvous& rendezvous);

  // Spins until it has sent all of `out` and filled `in`, or the peer has gone.
  absl::Status Exchange(std::span<const std::byte> out, std::span<std::byte> in);

 private:
  // One for both ways, so that acknowledgements travel with data.
  Socket socket_;
};

}  // namespace rccl::floor
