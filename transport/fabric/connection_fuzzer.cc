// What comes over a data connection: TCP's messages, a line's notes, and lists of buffers.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "tools/dev/fuzzer.h"
#include "transport/fabric/adverts.h"
#include "transport/fabric/line.h"
#include "transport/net/tcp_stream.h"
#include "transport/socket/wire.h"

namespace rccl {
namespace {

constexpr size_t kPieceBytes = 24;
constexpr size_t kSocketRoomBytes = size_t{16} << 10;

// A socket whose peer has sent `input`, as far as that fits, and closed.
Socket Carrying(std::string_view input) {
  static const absl::NoDestructor<std::string> name(absl::StrCat("rccl-fuzzer-", getpid()));
  static absl::NoDestructor<Socket> listener(Socket::ListenUnix(*name).value());
  Socket out = Socket::ConnectUnix(*name).value();
  RCCL_CHECK(out.Send(input).value() == input.size());
  return listener->Accept().value();
}

// Each message comes as it was sent, until one is too long for its buffer or is cut short.
bool DecodeMessages(std::string_view input) {
  input = input.substr(0, kSocketRoomBytes);
  std::vector<Socket> sockets;
  sockets.push_back(Carrying(input));
  const std::unique_ptr<NetReceiver> receiver = MakeTcpReceiver(std::move(sockets));
  for (;;) {
    std::vector<char> first(kPieceBytes);
    std::vector<char> second(kPieceBytes);
    const std::array pieces = {std::as_writable_bytes(std::span(first)),
                               std::as_writable_bytes(std::span(second))};
    RCCL_CHECK(receiver->Post(pieces).value());
    absl::StatusOr<std::optional<size_t>> got = receiver->Test();
    while (got.ok() && !got->has_value()) got = receiver->Test();

    const auto size_bytes = WireReader(input).Get<uint64_t>();
    if (size_bytes > 2 * kPieceBytes) {
      RCCL_CHECK(absl::IsFailedPrecondition(got.status()));
      return false;
    }
    if (input.size() < sizeof size_bytes + size_bytes) {
      RCCL_CHECK(absl::IsUnavailable(got.status()));
      return input.empty();
    }
    RCCL_CHECK(got.value() == size_bytes);
    first.insert(first.end(), second.begin(), second.end());
    RCCL_CHECK(input.substr(sizeof size_bytes).starts_with({first.data(), size_bytes}));
    input.remove_prefix(sizeof size_bytes + size_bytes);
  }
}

bool DecodeNotes(std::string_view input) {
  Line line(Carrying(input.substr(0, kSocketRoomBytes)));
  for (bool any = false;; any = true) {
    const absl::StatusOr<std::optional<Note>> received = line.Receive();
    if (!received.ok()) {
      // The peer's words go to a log, where they must not start a line or steer a terminal.
      RCCL_CHECK(std::ranges::none_of(received.status().message(),
                                      [](unsigned char letter) { return letter < ' '; }));
      return any;
    }
    const Note note = received->value_or(Note{});
    RCCL_CHECK(note.kind != 0 && note.body.size() <= kMaxNoteBytes);
  }
}

// Receives are filled in order, and only with what fits.
bool DecodeAdverts(std::string_view input) {
  Credits credits;
  if (!credits.Add(input).ok()) return false;
  std::array<std::byte, kPieceBytes> message = {};
  uint64_t number = 0;
  for (size_t taken = 0;; ++taken) {
    const std::optional<Credits::Credit> credit =
        credits.Take({.bytes = message}).value_or(std::nullopt);
    if (!credit) return taken > 0;
    RCCL_CHECK(credit->number == number || credit->number == number + 1);
    RCCL_CHECK(credit->index < kMaxGroupBuffers && taken < kMaxNetRequests * kMaxGroupBuffers);
    RCCL_CHECK(credit->buffer.tag == 0 && credit->buffer.size_bytes >= message.size());
    number = credit->number;
  }
}

std::string MessageOf(std::string_view body) {
  return absl::StrCat(BytesOf(uint64_t{body.size()}), body);
}

std::string NoteOf(uint32_t kind, std::string_view body) {
  WireWriter writer;
  writer.Put(kind);
  writer.PutText(body);
  return writer.Take();
}

std::string AdvertOf(uint64_t number, uint64_t count) {
  Advert advert{.number = number, .count = count};
  for (Advert::Buffer& buffer : advert.buffers) buffer.size_bytes = kPieceBytes;
  return std::string(advert.bytes());
}

}  // namespace

std::vector<FuzzedDecoder> FuzzedDecoders() {
  return {{{MessageOf("short") + MessageOf("") + MessageOf(std::string(2 * kPieceBytes, 'x'))},
           DecodeMessages},
          {{NoteOf(1, "a note") + NoteOf(0, "1a cause")}, DecodeNotes},
          {{AdvertOf(1, kMaxGroupBuffers) + AdvertOf(0, 1) + AdvertOf(0, 1)}, DecodeAdverts}};
}

}  // namespace rccl
