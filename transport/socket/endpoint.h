// How to reach a listener and be admitted by it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/socket/address.h"
#include "transport/socket/secret.h"
#include "transport/socket/wire.h"

namespace rccl {

struct Endpoint {
  uint64_t id = 0;  // Random, and no secret: it names the listener's Unix socket.
  Secret key{};
  uint16_t port = 0;
  std::vector<IpAddress> addresses;

  // "port 4242 of 10.0.0.7 or fd00::7".
  std::string Describe() const;
  // In the abstract namespace.
  std::string UnixName() const;
};

void PutEndpoint(WireWriter& writer, const Endpoint& endpoint);
Endpoint GetEndpoint(WireReader& reader);

// What applications carry from one process to another: a unique id or a net handle.
struct Invitation {
  Endpoint endpoint;
  uint64_t topic = 0;  // Which of the listener's affairs it is about.
};
using InvitationBytes = std::array<std::byte, 128>;

// `body`, which has at most kMaxSealedBytes, padded with zeros and with a checksum.
inline constexpr size_t kMaxSealedBytes = sizeof(InvitationBytes) - sizeof(uint64_t);
InvitationBytes Seal(std::string_view body);
// The padded body, within `bytes`. Empty if they were damaged.
std::string_view Unseal(const InvitationBytes& bytes);

// `kind` tells one use of invitations from another. The last addresses are left out if they do not
// fit; four always do.
InvitationBytes EncodeInvitation(uint32_t kind, Invitation invitation);
// Empty if the bytes are of another kind or were damaged, so that garbage is never dialled.
std::optional<Invitation> DecodeInvitation(uint32_t kind, const InvitationBytes& bytes);

}  // namespace rccl
