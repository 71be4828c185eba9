#include "transport/socket/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <limits>

#include "base/status.h"

namespace rccl {
namespace {

// The kernel lowers it to net.core.somaxconn.
constexpr int kBacklog = std::numeric_limits<int>::max();

struct SocketAddress {
  union {
    sockaddr_storage storage{};
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
    sockaddr_un local;
  };
  socklen_t size = sizeof(sockaddr_storage);
};

SocketAddress TcpAddress(const IpAddress& ip, uint16_t port) {
  SocketAddress address;
  if (ip.v6) {
    address.v6.sin6_family = AF_INET6;
    address.v6.sin6_port = htons(port);
    std::memcpy(&address.v6.sin6_addr, ip.bytes.data(), 16);
    address.size = sizeof(sockaddr_in6);
  } else {
    address.v4.sin_family = AF_INET;
    address.v4.sin_port = htons(port);
    std::memcpy(&address.v4.sin_addr, ip.bytes.data(), 4);
    address.size = sizeof(sockaddr_in);
  }
  return address;
}

SocketAddress UnixAddress(std::string_view name) {
  SocketAddress address;
  address.local.sun_family = AF_UNIX;
  const size_t length = name.copy(address.local.sun_path + 1, sizeof(address.local.sun_path) - 1);
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

SocketAddress NameOf(int fd) {
  SocketAddress address;
  getsockname(fd, &address.any, &address.size);
  return address;
}

// The options set here only tune, so a kernel that lacks one is no error.
void SetOption(int fd, int level, int name, int value) {
  setsockopt(fd, level, name, &value, sizeof(value));
}

absl::Status ConnectionError(int error, std::string_view what) {
  absl::Status status = SystemError(error, what);
  if (error == ETOOMANYREFS || error == ENOBUFS) {
    return absl::ResourceExhaustedError(status.message());
  }
  if (absl::IsResourceExhausted(status) || error == EFAULT || error == EBADF) return status;
  return absl::UnavailableError(status.message());
}

absl::Status Closed() { return absl::UnavailableError("the peer closed the connection"); }

absl::Status BindAndListen(int fd, const SocketAddress& address) {
  if (bind(fd, &address.any, address.size) == 0 && listen(fd, kBacklog) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  absl::Status status = SystemError(error, "binding a listener");
  if (error == EADDRINUSE) return absl::AlreadyExistsError(status.message());
  if (error == EADDRNOTAVAIL) return absl::NotFoundError(status.message());
  return status;
}

msghdr MessageOf(std::span<const iovec> pieces) {
  msghdr message{};
  message.msg_iov = const_cast<iovec*>(pieces.data());
  message.msg_iovlen = pieces.size();
  return message;
}

}  // namespace

absl::StatusOr<Socket> Socket::Open(int family) {
  UniqueFd fd(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd.valid()) return ConnectionError(errno, "making a socket");
  // Accepted sockets inherit it from their listener.
  if (family != AF_UNIX) SetOption(fd.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  return Socket(std::move(fd), family == AF_UNIX);
}

absl::StatusOr<Socket> Socket::ListenTcp(const std::optional<IpAddress>& address, uint16_t port) {
  IpAddress ip = address.value_or(IpAddress{.v6 = true});
  absl::StatusOr<Socket> socket = Open(ip.v6 ? AF_INET6 : AF_INET);
  if (!socket.ok() && !address) {  // A kernel without IPv6.
    ip.v6 = false;
    socket = Open(AF_INET);
  }
  RETURN_IF_ERROR(socket.status());
  if (ip.v6) SetOption(socket->fd(), IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Our callers speak first. For this many seconds the kernel keeps silent ones to itself.
  SetOption(socket->fd(), IPPROTO_TCP, TCP_DEFER_ACCEPT, 3);
  // The closed connections of the port's last listener linger for a minute.
  if (port != 0) SetOption(socket->fd(), SOL_SOCKET, SO_REUSEADDR, 1);
  RETURN_IF_ERROR(BindAndListen(socket->fd(), TcpAddress(ip, port)));
  return socket;
}

absl::StatusOr<Socket> Socket::ListenUnix(std::string_view name) {
  ASSIGN_OR_RETURN(Socket socket, Open(AF_UNIX));
  RETURN_IF_ERROR(BindAndListen(socket.fd(), UnixAddress(name)));
  return socket;
}

absl::StatusOr<Socket> Socket::ConnectTcp(const IpAddress& address, uint16_t port) {
  ASSIGN_OR_RETURN(Socket socket, Open(address.v6 ? AF_INET6 : AF_INET));
  const SocketAddress to = TcpAddress(address, port);
  // An interrupted connect goes on by itself.
  if (connect(socket.fd(), &to.any, to.size) != 0 && errno != EINPROGRESS && errno != EINTR) {
    return ConnectionError(errno, "connecting");
  }
  return socket;
}

absl::StatusOr<Socket> Socket::ConnectUnix(std::string_view name) {
  ASSIGN_OR_RETURN(Socket socket, Open(AF_UNIX));
  const SocketAddress to = UnixAddress(name);
  if (connect(socket.fd(), &to.any, to.size) == 0) return socket;
  if (errno == EAGAIN || errno == EINTR) return Socket();
  return ConnectionError(errno, "connecting");
}

Socket& Socket::operator=(Socket&& other) noexcept {
  Unwatch();
  fd_ = std::move(other.fd_);
  is_unix_ = other.is_unix_;
  refused_ = other.refused_;
  watcher_ = std::exchange(other.watcher_, {});
  events_ = other.events_;
  return *this;
}

uint16_t Socket::LocalPort() const {
  const SocketAddress name = NameOf(fd());
  return ntohs(name.any.sa_family == AF_INET6 ? name.v6.sin6_port : name.v4.sin_port);
}

std::optional<IpAddress> Socket::LocalAddress() const {
  const SocketAddress name = NameOf(fd());
  return IpAddress::From(&name.any);
}

bool Socket::PeerIsSameUser() const {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return is_unix_ && getsockopt(fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

absl::StatusOr<Socket> Socket::Accept() {
  while (true) {
    UniqueFd accepted(accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (accepted.valid()) return Socket(std::move(accepted), is_unix_);
    if (errno == EAGAIN) return Socket();
    if (errno != EINTR && errno != ECONNABORTED) return SystemError(errno, "accepting a peer");
  }
}

absl::StatusOr<size_t> Socket::Send(std::span<const iovec> pieces, int descriptor) {
  msghdr message = MessageOf(pieces);
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (descriptor >= 0) {
    message.msg_control = control;
    message.msg_controllen = sizeof(control);
    auto* header = reinterpret_cast<cmsghdr*>(control);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(sizeof(int));
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof(int));
  }
  while (true) {
    const ssize_t sent = sendmsg(fd(), &message, MSG_NOSIGNAL);
    if (sent >= 0) return static_cast<size_t>(sent);
    if (errno == EAGAIN) return size_t{0};
    refused_ = errno == ECONNREFUSED;
    if (errno != EINTR) return ConnectionError(errno, refused_ ? "connecting" : "sending");
  }
}

absl::StatusOr<size_t> Socket::Send(std::string_view bytes) {
  const iovec piece = {const_cast<char*>(bytes.data()), bytes.size()};
  return Send(std::span(&piece, 1));
}

absl::StatusOr<size_t> Socket::Receive(std::span<const iovec> pieces,
                                       std::optional<UniqueFd>* descriptor) {
  msghdr message = MessageOf(pieces);
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  if (descriptor != nullptr) {
    message.msg_control = control;
    // Room for exactly one: the kernel closes any others.
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  ssize_t got = 0;
  while ((got = recvmsg(fd(), &message, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno == EAGAIN) return size_t{0};
    if (errno != EINTR) return ConnectionError(errno, "receiving");
  }
  if (got == 0) return Closed();
  if (descriptor != nullptr) {
    const cmsghdr* header = CMSG_FIRSTHDR(&message);
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof(int))) {
      int received = -1;
      std::memcpy(&received, CMSG_DATA(header), sizeof(int));
      descriptor->emplace(received);
    } else if ((message.msg_flags & MSG_CTRUNC) != 0) {
      descriptor->emplace();
    }
  }
  return static_cast<size_t>(got);
}

absl::StatusOr<size_t> Socket::Receive(std::span<std::byte> bytes) {
  const iovec piece = {bytes.data(), bytes.size()};
  return Receive(std::span(&piece, 1));
}

void Socket::DiscardUnread() { recv(fd(), nullptr, std::numeric_limits<int>::max(), MSG_TRUNC); }

absl::Status Socket::CheckPeer() const {
  pollfd asked = {.fd = fd(), .events = POLLRDHUP, .revents = 0};
  if (poll(&asked, 1, 0) <= 0) return absl::OkStatus();
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(fd(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error == 0 ? Closed() : ConnectionError(error, "sending");
}

size_t Socket::UnsentBytes() const {
  // A Unix socket writes straight into its peer's queue.
  int unsent_bytes = 0;
  return is_unix_ || ioctl(fd(), SIOCOUTQNSD, &unsent_bytes) != 0 ? 0 : unsent_bytes;
}

void Socket::DelayAcknowledgements(bool delay) const {
  SetOption(fd(), IPPROTO_TCP, TCP_QUICKACK, delay ? 0 : 1);
}

void Socket::ShutDownSending() { shutdown(fd(), SHUT_WR); }

absl::Status Socket::Watch(const Watcher& watcher, uint32_t events) {
  if (watcher.poller != watcher_.poller) {
    Unwatch();
    if (watcher.poller != nullptr) {
      RETURN_IF_ERROR(watcher.poller->Add(fd(), watcher.token, events));
    }
  } else if (watcher.poller != nullptr && (watcher.token != watcher_.token || events != events_)) {
    RETURN_IF_ERROR(watcher.poller->Change(fd(), watcher.token, events));
  }
  watcher_ = watcher;
  events_ = events;
  return absl::OkStatus();
}

// Closing is not enough: epoll reports a socket for as long as a child being forked holds a copy.
void Socket::Unwatch() {
  if (watcher_.poller != nullptr) watcher_.poller->Remove(fd());
  watcher_ = {};
}

}  // namespace rccl
