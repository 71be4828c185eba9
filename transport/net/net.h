// Ordered messages between hosts. Nothing here blocks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/statusor.h"

namespace rccl {

// Tells a sender how to reach one listener, and proves that it was invited.
using NetHandle = std::array<std::byte, 128>;

// Connections keep the order of messages, and are one-way unless reversed. Each object is for one
// thread at a time. Once the peer is gone every call that needs it is kUnavailable.
inline constexpr int kMaxNetRequests = 32;

// A message, or a buffer for one, may lie in several places. The list need not outlive Post.
using NetPieces = std::span<const std::span<std::byte>>;

class NetEnd {
 public:
  virtual ~NetEnd() = default;
  // `memory` must outlive this end.
  virtual absl::Status Register(std::span<std::byte> /*memory*/) { return absl::OkStatus(); }
};

class NetReceiver;

class NetSender : public NetEnd {
 public:
  // Queues a message, which must stay untouched until it completes. False if kMaxNetRequests are
  // in flight, or the network waits for the receiver's buffer: try again.
  virtual absl::StatusOr<bool> Post(NetPieces message) = 0;
  absl::StatusOr<bool> Post(std::span<const std::byte> message) {
    const std::span whole(const_cast<std::byte*>(message.data()), message.size());
    return Post(NetPieces(&whole, 1));
  }
  // Makes progress. True if the oldest message completed, which retires it. A completed message
  // is delivered even if this end closes next.
  virtual absl::StatusOr<bool> Test() = 0;
  // Null unless the Net is_two_way. Then, once, an end for the connection's other way. It shares
  // this end's thread, and the connection lasts until both are gone. A message that comes
  // after that may fail the delivery of this end's last ones.
  virtual std::unique_ptr<NetReceiver> Reverse();
};

class NetReceiver : public NetEnd {
 public:
  // Offers a buffer for the next message, which may be shorter; a longer one is
  // kFailedPrecondition and writes nothing past the buffer. False if too many are in flight.
  virtual absl::StatusOr<bool> Post(NetPieces buffer) = 0;
  absl::StatusOr<bool> Post(std::span<std::byte> buffer) { return Post(NetPieces(&buffer, 1)); }
  // Makes progress. The size of the oldest buffer's message if it has arrived, which retires it.
  virtual absl::StatusOr<std::optional<size_t>> Test() = 0;
  // As a sender's.
  virtual std::unique_ptr<NetSender> Reverse() { return nullptr; }
};

inline std::unique_ptr<NetReceiver> NetSender::Reverse() { return nullptr; }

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
  // If so, a message or buffer is one piece, within the memory that its end last registered, and
  // the loss of a peer may never show.
  virtual bool needs_registration() const { return false; }
  // If so, ends can be reversed, which is cheaper than a second connection.
  virtual bool is_two_way() const { return false; }
  virtual absl::StatusOr<std::unique_ptr<NetListener>> Listen() = 0;
  virtual absl::StatusOr<std::unique_ptr<NetConnector>> Connect(const NetHandle& handle) = 0;
};

// Which Net takes a lane's traffic with a rank. Thread-safe, and owns the Nets, which are of one
// kind.
using NetChoice = std::function<Net&(int peer, uint32_t lane)>;

inline NetChoice Always(std::shared_ptr<Net> net) {
  return [net = std::move(net)](int /*peer*/, uint32_t /*lane*/) -> Net& { return *net; };
}

}  // namespace rccl
