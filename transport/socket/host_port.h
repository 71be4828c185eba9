// A TCP port of a host, as people write it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "transport/socket/address.h"
#include "transport/socket/socket.h"

namespace rccl {

class HostPort {
 public:
  // "10.0.0.7:4242", "[fd00::7]:4242" or "node7:4242". Anything else is kInvalidArgument, which
  // says what is wrong but does not repeat the text. Looks no name up.
  static absl::StatusOr<HostPort> Parse(std::string_view text);

  HostPort(const IpAddress& address, uint16_t port) : host_(address.ToString()), port_(port) {}

  uint16_t port() const { return port_; }
  // What Parse takes.
  std::string ToString() const;

  // From 1 to kMaxAddresses. For a name it waits for the system's resolver, and an unknown one is
  // kInvalidArgument.
  absl::StatusOr<std::vector<IpAddress>> Resolve() const;
  // On the address, or on loopback for `localhost`. For any other name on all addresses, since a
  // host often sees its own name as loopback. Fails as Resolve and Socket::ListenTcp do.
  absl::StatusOr<Socket> Listen() const;

 private:
  HostPort(std::string_view host, uint16_t port) : host_(host), port_(port) {}

  std::string host_;  // Without brackets.
  uint16_t port_;
};

}  // namespace rccl
