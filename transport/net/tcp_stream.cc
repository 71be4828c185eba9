#include "transport/net/tcp_stream.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint64_t);
// Each stripe costs both ends a system call, which a shorter one is not worth.
constexpr size_t kLeastStripeBytes = size_t{16} << 10;

// An acknowledgement costs a quarter of a short message's time, and asking for fewer a system call.
constexpr uint64_t kMessagesPerDelay = 16;
// Long messages are acknowledged at once, or a sender that paces itself, as BBR does, slows down.
constexpr size_t kMostBytesPerDelay = kMessagesPerDelay * (size_t{96} << 10);

// What a connection's two ways share.
struct Line {
  explicit Line(std::vector<Socket> connected) : sockets(std::move(connected)) {}
  // Unread bytes would make the close a reset, after which no lost packet is sent again.
  ~Line() {
    if (!reversed) return;
    for (Socket& socket : sockets) socket.DiscardUnread();
  }

  std::vector<Socket> sockets;
  bool reversed = false;
};

size_t StripeCount(size_t size_bytes, size_t sockets) {
  return std::clamp<size_t>(size_bytes / kLeastStripeBytes, 1, sockets);
}

// The bytes of a message from `begin` to `end`.
struct Range {
  size_t begin;
  size_t end;

  size_t size() const { return end - begin; }
};

Range Stripe(size_t size_bytes, size_t index, size_t count) {
  const size_t each = size_bytes / count;
  return {index * each, index + 1 == count ? size_bytes : (index + 1) * each};
}

// A copy of a list of pieces, whose room is used again.
struct Pieces {
  void Assign(NetPieces pieces) {
    list.assign(pieces.begin(), pieces.end());
    size_bytes = 0;
    for (const std::span<std::byte> piece : list) size_bytes += piece.size();
  }

  std::vector<std::span<std::byte>> list;
  size_t size_bytes = 0;
};

// What one system call moves. Once it is full it takes no more.
class Batch {
 public:
  void Add(void* data, size_t size_bytes) {
    if (size_bytes != 0 && count_ < vectors_.size()) vectors_[count_++] = {data, size_bytes};
  }
  void Add(const Pieces& pieces, Range range) {
    size_t at = 0;
    for (const std::span<std::byte> piece : pieces.list) {
      const size_t from = std::max(at, range.begin);
      const size_t to = std::min(at + piece.size(), range.end);
      if (from < to) Add(piece.data() + (from - at), to - from);
      at += piece.size();
    }
  }
  std::span<const iovec> vectors() const { return {vectors_.data(), count_}; }

 private:
  std::array<iovec, 128> vectors_;
  size_t count_ = 0;
};

// The stripes that one socket has yet to send: at most kMaxNetRequests.
class Outflow {
 public:
  Outflow(Socket& socket, size_t header_bytes) : socket_(socket), header_bytes_(header_bytes) {}

  void Post(const Pieces& message, Range stripe) {
    posted_bytes_ += header_bytes_ + stripe.size();
    At(posted_) = {message.size_bytes, &message, stripe, posted_bytes_};
    // Behind an unfinished stripe the socket is full, and Advance will write both.
    if (written_ == posted_++ && failure_.ok()) failure_ = Write();
  }

  // A stripe is done when it has left the socket, not when the socket took it: the kernel gives up
  // on what a closed socket still holds if the receiver is a few minutes late.
  void Advance() {
    if (failure_.ok() && written_ != posted_) failure_ = Write();
    if (retired_ == written_ || OldestHasLeft()) return;
    CountLeft();
    if (!failure_.ok() || OldestHasLeft()) return;
    failure_ = socket_.CheckPeer();
    // The receiver may have taken the rest, and closed, in between.
    if (!failure_.ok()) CountLeft();
  }

  bool OldestHasLeft() { return retired_ != written_ && At(retired_).end <= left_bytes_; }
  void Retire() { ++retired_; }
  const absl::Status& failure() const { return failure_; }

 private:
  struct Request {
    uint64_t header;
    const Pieces* message;
    Range stripe;
    uint64_t end;  // In the stream.
  };

  Request& At(uint64_t index) { return requests_[index % kMaxNetRequests]; }

  absl::Status Write() {
    Batch batch;
    for (uint64_t index = written_; index != posted_; ++index) {
      Request& request = At(index);
      const uint64_t body = request.end - request.stripe.size();
      const auto taken_from = [&](uint64_t start) { return std::max(taken_bytes_, start) - start; };
      const size_t of_header = std::min(taken_from(body - header_bytes_), header_bytes_);
      batch.Add(reinterpret_cast<char*>(&request.header) + of_header, header_bytes_ - of_header);
      batch.Add(*request.message, {request.stripe.begin + taken_from(body), request.stripe.end});
    }
    ASSIGN_OR_RETURN(const size_t sent, socket_.Send(batch.vectors()));
    taken_bytes_ += sent;
    while (written_ != posted_ && At(written_).end <= taken_bytes_) ++written_;
    return absl::OkStatus();
  }

  void CountLeft() {
    left_bytes_ = taken_bytes_ - std::min<uint64_t>(socket_.UnsentBytes(), taken_bytes_);
  }

  Socket& socket_;
  size_t header_bytes_;
  absl::Status failure_;
  std::array<Request, kMaxNetRequests> requests_{};
  // Counts of stripes: retired_ <= written_ <= posted_.
  uint64_t retired_ = 0;
  uint64_t written_ = 0;
  uint64_t posted_ = 0;
  // Places in the stream: left_bytes_ <= taken_bytes_ <= posted_bytes_.
  uint64_t left_bytes_ = 0;
  uint64_t taken_bytes_ = 0;
  uint64_t posted_bytes_ = 0;
};

class TcpSender final : public NetSender {
 public:
  explicit TcpSender(std::shared_ptr<Line> line) : line_(std::move(line)) {
    flows_.reserve(line_->sockets.size());
    for (Socket& socket : line_->sockets) {
      flows_.emplace_back(socket, flows_.empty() ? kHeaderBytes : 0);
    }
  }

  absl::StatusOr<bool> Post(NetPieces pieces) override {
    RETURN_IF_ERROR(Failure());
    if (posted_ - retired_ == kMaxNetRequests) return false;
    Pieces& message = messages_[posted_++ % kMaxNetRequests];
    message.Assign(pieces);
    const size_t count = StripeCount(message.size_bytes, flows_.size());
    for (size_t i = 0; i < count; ++i) {
      flows_[i].Post(message, Stripe(message.size_bytes, i, count));
    }
    return true;
  }

  absl::StatusOr<bool> Test() override {
    for (Outflow& flow : flows_) flow.Advance();
    if (retired_ != posted_) {
      const auto used = std::span(flows_).first(
          StripeCount(messages_[retired_ % kMaxNetRequests].size_bytes, flows_.size()));
      if (std::ranges::all_of(used, &Outflow::OldestHasLeft)) {
        for (Outflow& flow : used) flow.Retire();
        ++retired_;
        return true;
      }
    }
    RETURN_IF_ERROR(Failure());
    return false;
  }

  std::unique_ptr<NetReceiver> Reverse() override;

 private:
  absl::Status Failure() const {
    for (const Outflow& flow : flows_) RETURN_IF_ERROR(flow.failure());
    return absl::OkStatus();
  }

  const std::shared_ptr<Line> line_;
  std::vector<Outflow> flows_;
  std::array<Pieces, kMaxNetRequests> messages_;
  // Counts of messages.
  uint64_t retired_ = 0;
  uint64_t posted_ = 0;
};

// Reads somewhat more than it is asked for, so that a short message comes in the same system call
// as its header.
class ReadAhead {
 public:
  absl::StatusOr<size_t> Receive(Socket& socket, Batch& batch) {
    size_t got = 0;
    if (!rest_.empty()) {
      for (const iovec& vector : batch.vectors()) {
        const size_t size_bytes = std::min(vector.iov_len, rest_.size());
        std::copy_n(rest_.begin(), size_bytes, static_cast<std::byte*>(vector.iov_base));
        rest_ = rest_.subspan(size_bytes);
        got += size_bytes;
      }
      return got;
    }
    size_t wanted = 0;
    for (const iovec& vector : batch.vectors()) wanted += vector.iov_len;
    batch.Add(buffer_.data(), buffer_.size());
    ASSIGN_OR_RETURN(got, socket.Receive(batch.vectors()));
    if (got > wanted) rest_ = {buffer_.data(), got - wanted};
    return std::min(got, wanted);
  }

 private:
  std::array<std::byte, 4352> buffer_;  // A page of data, and its headers.
  std::span<std::byte> rest_;
};

class TcpReceiver final : public NetReceiver {
 public:
  explicit TcpReceiver(std::shared_ptr<Line> line)
      : line_(std::move(line)), filled_bytes_(line_->sockets.size()) {}

  absl::StatusOr<bool> Post(NetPieces buffer) override {
    RETURN_IF_ERROR(failure_);
    if (posted_ - retired_ == kMaxNetRequests) return false;
    if (posted_ % kMessagesPerDelay == 0) {
      line_->sockets[0].DelayAcknowledgements(std::exchange(recent_bytes_, 0) < kMostBytesPerDelay);
    }
    At(posted_++).Assign(buffer);
    return true;
  }

  // Stops at one message, which the caller can then work on while it is in the cache.
  absl::StatusOr<std::optional<size_t>> Test() override {
    RETURN_IF_ERROR(failure_);
    if (retired_ == posted_) return std::nullopt;
    const absl::StatusOr<bool> whole = Fill(At(retired_));
    failure_ = whole.status();
    RETURN_IF_ERROR(failure_);
    if (!*whole) return std::nullopt;
    in_body_ = false;
    std::ranges::fill(filled_bytes_, 0);
    recent_bytes_ += At(retired_).size_bytes;
    return At(retired_++).size_bytes;
  }

  std::unique_ptr<NetSender> Reverse() override {
    line_->reversed = true;
    return std::make_unique<TcpSender>(line_);
  }

 private:
  Pieces& At(uint64_t index) { return buffers_[index % kMaxNetRequests]; }

  // Cuts `buffer` to its message. True once that is whole.
  absl::StatusOr<bool> Fill(Pieces& buffer) {
    if (!in_body_) {
      if (header_bytes_ < kHeaderBytes) RETURN_IF_ERROR(Read(0, buffer, {}));
      if (header_bytes_ < kHeaderBytes) return false;
      if (header_ > buffer.size_bytes) {
        return absl::FailedPreconditionError(absl::StrCat(
            "a message of ", header_, " bytes came for a buffer of ", buffer.size_bytes));
      }
      buffer.size_bytes = header_;
      header_bytes_ = 0;
      in_body_ = true;
    }
    const size_t count = StripeCount(buffer.size_bytes, line_->sockets.size());
    bool whole = true;
    for (size_t i = 0; i < count; ++i) {
      const Range stripe = Stripe(buffer.size_bytes, i, count);
      if (filled_bytes_[i] < stripe.size()) {
        RETURN_IF_ERROR(Read(i, buffer, {stripe.begin + filled_bytes_[i], stripe.end}));
      }
      whole = whole && filled_bytes_[i] == stripe.size();
    }
    return whole;
  }

  absl::Status Read(size_t socket, const Pieces& buffer, Range wanted) {
    Batch batch;
    batch.Add(buffer, wanted);
    // The next header comes with the end of this stripe, which saves a call for each message.
    if (socket == 0) {
      batch.Add(reinterpret_cast<char*>(&header_) + header_bytes_, kHeaderBytes - header_bytes_);
    }
    Socket& from = line_->sockets[socket];
    ASSIGN_OR_RETURN(const size_t got,
                     socket == 0 ? ahead_.Receive(from, batch) : from.Receive(batch.vectors()));
    filled_bytes_[socket] += std::min(got, wanted.size());
    header_bytes_ += got - std::min(got, wanted.size());
    return absl::OkStatus();
  }

  const std::shared_ptr<Line> line_;
  ReadAhead ahead_;                   // Of the first.
  std::vector<size_t> filled_bytes_;  // Of each of the oldest message's stripes.
  absl::Status failure_;
  std::array<Pieces, kMaxNetRequests> buffers_;
  // Counts of messages.
  uint64_t retired_ = 0;
  uint64_t posted_ = 0;
  size_t recent_bytes_ = 0;  // Since the last choice of how to acknowledge.
  uint64_t header_ = 0;
  size_t header_bytes_ = 0;
  bool in_body_ = false;
};

std::unique_ptr<NetReceiver> TcpSender::Reverse() {
  line_->reversed = true;
  return std::make_unique<TcpReceiver>(line_);
}

}  // namespace

std::unique_ptr<NetSender> MakeTcpSender(std::vector<Socket> sockets) {
  return std::make_unique<TcpSender>(std::make_shared<Line>(std::move(sockets)));
}

std::unique_ptr<NetReceiver> MakeTcpReceiver(std::vector<Socket> sockets) {
  return std::make_unique<TcpReceiver>(std::make_shared<Line>(std::move(sockets)));
}

}  // namespace rccl
