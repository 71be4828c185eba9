// Short notes between the two ends of a connection, over a socket of their own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "transport/socket/socket.h"

namespace rccl {

inline constexpr size_t kMaxNoteBytes = 2048;

struct Note {
  uint32_t kind = 0;
  std::string body;
};

// Never blocks. Not thread-safe.
class Line {
 public:
  explicit Line(Socket socket);

  // The peer's address.
  const std::string& peer() const { return peer_; }
  absl::Status Watch(const Watcher& watcher);
  void Close() { socket_ = Socket(); }

  // `kind` is not 0. What the socket does not take at once goes with a later Receive.
  void Send(uint32_t kind, std::string_view body);
  bool has_unsent() const { return !unsent_.empty(); }
  // Has the peer's Receive return `cause`, after the notes before it.
  void SendFailure(const absl::Status& cause);
  // Nothing if no whole note has come. An error is final: kUnavailable if the peer has gone.
  absl::StatusOr<std::optional<Note>> Receive();

 private:
  void SendRest();
  absl::StatusOr<std::optional<Note>> Read();

  Socket socket_;
  std::string peer_;
  std::string unsent_;
  std::string unread_;
  absl::Status end_;
};

// For a peer that has said what no version of the library would.
absl::Status Nonsense(std::string_view what);

}  // namespace rccl
