#include "transport/fabric/line.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/socket/wire.h"

namespace rccl {
namespace {

// Its body is whether the cause is misuse, in a byte, and then its text.
constexpr uint32_t kFailure = 0;
constexpr size_t kHeaderBytes = 2 * sizeof(uint32_t);

}  // namespace

Line::Line(Socket socket) : socket_(std::move(socket)), peer_("an unknown address") {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  if (getpeername(socket_.fd(), reinterpret_cast<sockaddr*>(&address), &size) != 0) return;
  if (const auto ip = IpAddress::From(reinterpret_cast<sockaddr*>(&address))) {
    peer_ = ip->ToString();
  }
}

absl::Status Line::Watch(const Watcher& watcher) { return socket_.Watch(watcher, EPOLLIN); }

void Line::Send(uint32_t kind, std::string_view body) {
  WireWriter writer;
  writer.Put(kind);
  writer.PutText(body.substr(0, kMaxNoteBytes));
  unsent_ += writer.Take();
  SendRest();
}

void Line::SendFailure(const absl::Status& cause) {
  Send(kFailure, absl::StrCat(absl::IsFailedPrecondition(cause) ? "1" : "0", cause.message()));
}

void Line::SendRest() {
  if (unsent_.empty()) return;
  // Reading will tell why the peer takes no more.
  unsent_.erase(0,
                socket_.valid() ? socket_.Send(unsent_).value_or(unsent_.size()) : unsent_.size());
}

absl::StatusOr<std::optional<Note>> Line::Receive() {
  RETURN_IF_ERROR(end_);
  SendRest();
  absl::StatusOr<std::optional<Note>> note = Read();
  end_ = note.status();
  if (!end_.ok()) Close();
  return note;
}

absl::StatusOr<std::optional<Note>> Line::Read() {
  for (;;) {
    WireReader header(unread_);
    const auto kind = header.Get<uint32_t>();
    const size_t size_bytes = header.Get<uint32_t>();
    if (size_bytes > kMaxNoteBytes) return Nonsense("a note that is too long");
    if (header.ok() && unread_.size() >= kHeaderBytes + size_bytes) {
      Note note{kind, unread_.substr(kHeaderBytes, size_bytes)};
      unread_.erase(0, kHeaderBytes + size_bytes);
      if (kind != kFailure) return note;
      if (note.body.empty()) return Nonsense("an empty note");
      return absl::Status(note.body[0] == '1' ? absl::StatusCode::kFailedPrecondition
                                              : absl::StatusCode::kUnavailable,
                          absl::StrCat("the end at ", peer_,
                                       " says: ", absl::Utf8SafeCHexEscape(note.body.substr(1))));
    }
    std::array<char, kMaxNoteBytes> bytes;
    const absl::StatusOr<size_t> got = socket_.Receive(std::as_writable_bytes(std::span(bytes)));
    if (!got.ok()) return WithContext(got.status(), absl::StrCat("the end at ", peer_, " is gone"));
    if (*got == 0) return std::nullopt;
    unread_.append(bytes.data(), *got);
  }
}

absl::Status Nonsense(std::string_view what) {
  return absl::UnavailableError(absl::StrCat("the other end sent ", what));
}

}  // namespace rccl
