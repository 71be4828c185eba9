// What both ends of a connection say before it counts. Every release must speak it unchanged.
//
//   caller:    Hello      signed with the listener's key; a stranger's gets no byte in reply
//   listener:  Challenge  proves that the caller reached the very listener that it meant
//   caller:    Response   proves that the Hello was not a recording
//
// On a Unix socket between processes of one user the Hello is all: the socket's name and the
// kernel vouch for the listener, and nobody can record. The caller can then write at once.
//
// A key that people type may be mistyped. A listener with such a key answers a wrong Hello whose
// purpose is kTypedKey with kWrongKey.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/status.h"
#include "transport/socket/secret.h"
#include "transport/socket/socket.h"
#include "transport/socket/wire.h"

namespace rccl {

// What a caller says about itself. The meaning is the listener's business.
struct Introduction {
  uint64_t id = 0;
  uint64_t purpose = 0;
};

struct Hello {
  Introduction caller;
  uint64_t is_all = 0;  // Not 0 if no Challenge is wanted.
  Secret nonce{};
  uint64_t proof = 0;
};

struct Challenge {
  Secret nonce{};
  uint64_t proof = 0;

  bool operator==(const Challenge&) const = default;
};

inline constexpr uint64_t kTypedKey = 0x3f79656b'6c636372;
inline constexpr Challenge kWrongKey = {.proof = kTypedKey};

struct Response {
  uint64_t proof = 0;
};

enum class HandshakeStep : uint8_t { kHello, kChallenge, kResponse };

inline uint64_t Proof(const Secret& key, HandshakeStep step, Hello hello,
                      const Secret& challenge_nonce = {}) {
  hello.proof = 0;
  WireWriter writer;
  writer.Put(step);
  writer.Put(hello);
  writer.Put(challenge_nonce);
  return KeyedHash(key, writer.Take());
}

// Reads on into `message`, of which `filled_bytes` have come, and never past it. True once whole.
template <WireValue T>
absl::StatusOr<bool> ReceiveRest(Socket& socket, T& message, size_t& filled_bytes) {
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(&message, 1));
  ASSIGN_OR_RETURN(const size_t got, socket.Receive(bytes.subspan(filled_bytes)));
  filled_bytes = (filled_bytes + got) % sizeof(T);
  return got > 0 && filled_bytes == 0;
}

}  // namespace rccl
