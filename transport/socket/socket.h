// A stream socket, TCP or Unix, that never blocks and raises no signal.
#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "base/unique_fd.h"
#include "transport/socket/address.h"
#include "transport/socket/poller.h"

namespace rccl {

// Not thread-safe. An error is kUnavailable if it is the peer's or the network's doing.
class Socket {
 public:
  // Without an address, on all of both families; for port 0 the kernel picks one. A port in use is
  // kAlreadyExists, and an address that is not this host's is kNotFound.
  static absl::StatusOr<Socket> ListenTcp(const std::optional<IpAddress>& address,
                                          uint16_t port = 0);
  // `name` is in the abstract namespace, so there is no file.
  static absl::StatusOr<Socket> ListenUnix(std::string_view name);
  // Only starts to connect: Send takes nothing until it has, and reports a refusal.
  static absl::StatusOr<Socket> ConnectTcp(const IpAddress& address, uint16_t port);
  // Connected, or empty if the listener's backlog is full.
  static absl::StatusOr<Socket> ConnectUnix(std::string_view name);

  Socket() = default;
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket() { Unwatch(); }

  bool valid() const { return fd_.valid(); }
  int fd() const { return fd_.get(); }
  bool is_unix() const { return is_unix_; }
  // Whether Send failed because the other host said that nothing listens there.
  bool refused() const { return refused_; }
  uint16_t LocalPort() const;
  std::optional<IpAddress> LocalAddress() const;
  // Whether the other end of a Unix socket belongs to this process's user.
  bool PeerIsSameUser() const;

  // Empty if nobody waits.
  absl::StatusOr<Socket> Accept();

  // Returns how many bytes it took; 0 if there is no room. A descriptor travels with the first
  // byte; kResourceExhausted then means that too many are in flight for now.
  absl::StatusOr<size_t> Send(std::span<const iovec> pieces, int descriptor = -1);
  absl::StatusOr<size_t> Send(std::string_view bytes);
  // Returns how many bytes it stored; 0 if none have come. The stream's end is kUnavailable.
  // `descriptor` is set if one was sent: to an empty one if this process could not take it.
  absl::StatusOr<size_t> Receive(std::span<const iovec> pieces,
                                 std::optional<UniqueFd>* descriptor = nullptr);
  absl::StatusOr<size_t> Receive(std::span<std::byte> bytes);

  // What has come on a TCP socket so far.
  void DiscardUnread();
  // Fails as Receive would at the stream's end, even if there is more to read before that.
  absl::Status CheckPeer() const;
  // How much of what Send took has not left yet. The kernel may drop that once the socket closes.
  size_t UnsentBytes() const;
  // For a TCP socket that mostly receives, whose kernel would else acknowledge each short message
  // by itself. A delay holds until the next pause.
  void DelayAcknowledgements(bool delay) const;
  void ShutDownSending();

  // Reports these epoll events to `watcher`, and no others, for as long as the socket lives.
  absl::Status Watch(const Watcher& watcher, uint32_t events);
  void Unwatch();

 private:
  Socket(UniqueFd fd, bool is_unix) : fd_(std::move(fd)), is_unix_(is_unix) {}
  static absl::StatusOr<Socket> Open(int family);

  UniqueFd fd_;
  bool is_unix_ = false;
  bool refused_ = false;
  Watcher watcher_;
  uint32_t events_ = 0;
};

}  // namespace rccl
