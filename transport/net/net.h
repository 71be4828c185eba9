// Data between hosts, in the shape of the net plugin ABI. Nothing here blocks.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"

namespace rccl {

// Tells a sender how to reach one listener, and proves that it was invited.
using NetHandle = std::array<std::byte, 128>;

// Connections are one-way and keep the order of messages. Each object is for one thread at a time.
// Once the peer is gone every call that needs it is kUnavailable.
inline constexpr int kMaxNetRequests = 32;

// A message, or a buffer for one, may lie in several places. The list need not outlive Post.
using NetPieces = std::span<const std::span<std::byte>>;

class NetSender {
 public:
  virtual ~NetSender() = default;
  // Queues a message, which must stay untouched until it completes. False if kMaxNetRequests are
  // in flight: try again.
  virtual absl::StatusOr<bool> Post(NetPieces message) = 0;
  absl::StatusOr<bool> Post(std::span<const std::byte> message) {
    const std::span whole(const_cast<std::byte*>(message.data()), message.size());
    return Post(NetPieces(&whole, 1));
  }
  // Makes progress. True if the oldest message completed, which retires it. A completed message
  // is delivered even if this end closes next.
  virtual absl::StatusOr<bool> Test() = 0;
};

class NetReceiver {
 public:
  virtual ~NetReceiver() = default;
  // Offers a buffer for the next message, which may be shorter; a longer one is
  // kFailedPrecondition and writes nothing past the buffer. False if too many are in flight.
  virtual absl::StatusOr<bool> Post(NetPieces buffer) = 0;
  absl::StatusOr<bool> Post(std::span<std::byte> buffer) { return Post(NetPieces(&buffer, 1)); }
  // Makes progress. The size of the oldest buffer's message if it has arrived, which retires it.
  virtual absl::StatusOr<std::optional<size_t>> Test() = 0;
};

// Accepts one sender: the first that presents the handle.
class NetListener {
 public:
  virtual ~NetListener() = default;
  virtual const NetHandle& handle() const = 0;
  // Null until the sender has come.
  virtual absl::StatusOr<std::unique_ptr<NetReceiver>> Accept() = 0;
};

class NetConnector {
 public:
  virtual ~NetConnector() = default;
  // Null until connected.
  virtual absl::StatusOr<std::unique_ptr<NetSender>> Finish() = 0;
};

// Thread-safe. What it returns does not depend on its lifetime.
class Net {
 public:
  virtual ~Net() = default;
  virtual absl::StatusOr<std::unique_ptr<NetListener>> Listen() = 0;
  virtual absl::StatusOr<std::unique_ptr<NetConnector>> Connect(const NetHandle& handle) = 0;
};

}  // namespace rccl
