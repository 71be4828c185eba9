#include "transport/socket/status_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/read_file.h"
#include "base/status.h"

namespace rccl {
namespace {

constexpr int kBacklog = 64;
constexpr size_t kMaxStatusBytes = size_t{64} << 20;

// Containers that share a network have equal process ids, so the name has their namespace too.
sockaddr_un AddressOf(const std::string& proc_folder, std::string_view own_pid) {
  struct stat space = {};
  stat((proc_folder + "/ns/pid").c_str(), &space);
  sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = {}};
  absl::StrCat("rccl-status-", space.st_ino, "-", own_pid)
      .copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return address;
}

// What a process is called in its own namespace.
absl::StatusOr<std::string> OwnPidOf(const std::string& proc_folder, int pid) {
  const absl::StatusOr<std::string> status = ReadFileUpTo(proc_folder + "/status", 1 << 20);
  if (!status.ok()) return absl::NotFoundError(absl::StrCat("there is no process ", pid));
  for (const std::string_view line : absl::StrSplit(*status, '\n')) {
    if (line.starts_with("NSpid:")) return std::string(line.substr(line.find_last_of(" \t") + 1));
  }
  return absl::StrCat(pid);
}

ucred PeerOf(const UniqueFd& socket) {
  ucred peer = {.pid = 0, .uid = ~uid_t{0}, .gid = 0};
  socklen_t size = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
  return peer;
}

}  // namespace

absl::StatusOr<UniqueFd> ListenForStatusCallers() {
  const sockaddr_un address = AddressOf("/proc/self", absl::StrCat(getpid()));
  UniqueFd listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!listener.valid() ||
      bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      listen(listener.get(), kBacklog) != 0) {
    return SystemError(errno, "listening for rccl-info status");
  }
  return listener;
}

UniqueFd AcceptStatusCaller(const UniqueFd& listener) {
  for (int i = 0; i < kBacklog; ++i) {
    UniqueFd caller(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!caller.valid()) break;
    if (const uid_t user = PeerOf(caller).uid; user == geteuid() || user == 0) return caller;
  }
  return {};
}

void SendStatus(const UniqueFd& caller, std::string& text) {
  const ssize_t sent = send(caller.get(), text.data(), text.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    text.erase(0, sent);
  } else if (errno != EAGAIN && errno != EINTR) {
    text.clear();
  }
}

absl::StatusOr<std::string> AskForStatus(int pid, absl::Duration patience) {
  const std::string folder = absl::StrCat("/proc/", pid);
  const std::string process = absl::StrCat("process ", pid);
  ASSIGN_OR_RETURN(const std::string own_pid, OwnPidOf(folder, pid));
  const sockaddr_un address = AddressOf(folder, own_pid);
  const UniqueFd line(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!line.valid()) return SystemError(errno, "making a socket");
  const timeval limit = absl::ToTimeval(patience);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(line.get(), SOL_SOCKET, option, &limit, sizeof limit);
  }
  const auto absent = [&] {
    return absl::NotFoundError(absl::StrCat(
        process, " has no communicator, or is another user's or in another network namespace"));
  };
  const auto silent = [&] {
    return absl::DeadlineExceededError(
        absl::StrCat(process, " did not answer in ", absl::FormatDuration(patience),
                     ": it is stopped, or none of its communicators is ready"));
  };
  if (connect(line.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    return errno == EAGAIN ? silent() : absent();
  }
  // Anybody can take a name.
  if (PeerOf(line).pid != pid) return absent();
  std::string text;
  while (text.size() < kMaxStatusBytes) {
    char piece[16384];
    const ssize_t count = TEMP_FAILURE_RETRY(read(line.get(), piece, sizeof piece));
    if (count < 0 && errno == EAGAIN) return silent();
    if (count <= 0) break;
    text.append(piece, count);
  }
  if (text.empty()) return absent();
  return text;
}

}  // namespace rccl
