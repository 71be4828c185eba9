#include "transport/net/tcp_stream.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

constexpr size_t kHeaderBytes = sizeof(uint64_t);
// Each stripe costs both ends a system call, which a shorter one is not worth.
constexpr size_t kLeastStripeBytes = size_t{16} << 10;

size_t StripeCount(size_t size_bytes, size_t sockets) {
  return std::clamp<size_t>(size_bytes / kLeastStripeBytes, 1, sockets);
}

template <typename Byte>
std::span<Byte> Stripe(std::span<Byte> message, size_t index, size_t count) {
  const size_t each = message.size() / count;
  return index + 1 == count ? message.subspan(index * each) : message.subspan(index * each, each);
}

// What is left of `size_bytes` at `data` after the first `skip_bytes`.
iovec Rest(const void* data, size_t size_bytes, size_t skip_bytes) {
  const size_t skipped = std::min(skip_bytes, size_bytes);
  return {static_cast<char*>(const_cast<void*>(data)) + skipped, size_bytes - skipped};
}

// The stripes that one socket has yet to send: at most kMaxNetRequests.
class Outflow {
 public:
  Outflow(Socket socket, size_t header_bytes)
      : socket_(std::move(socket)), header_bytes_(header_bytes) {}

  void Post(uint64_t header, std::span<const std::byte> stripe) {
    posted_bytes_ += header_bytes_ + stripe.size();
    At(posted_) = {header, stripe, posted_bytes_};
    // Behind an unfinished stripe the socket is full, and Advance will write both.
    if (written_ == posted_++ && failure_.ok()) failure_ = Write();
  }

  // A stripe is done when it has left the socket, not when the socket took it: the kernel gives up
  // on what a closed socket still holds if the receiver is a few minutes late.
  void Advance() {
    if (failure_.ok() && written_ != posted_) failure_ = Write();
    if (retired_ == written_ || OldestHasLeft()) return;
    left_bytes_ = taken_bytes_ - std::min<uint64_t>(socket_.UnsentBytes(), taken_bytes_);
    if (failure_.ok() && !OldestHasLeft()) failure_ = CheckPeer();
  }

  bool OldestHasLeft() { return retired_ != written_ && At(retired_).end <= left_bytes_; }
  void Retire() { ++retired_; }
  const absl::Status& failure() const { return failure_; }

 private:
  struct Request {
    uint64_t header;
    std::span<const std::byte> stripe;
    uint64_t end;  // In the stream.
  };

  Request& At(uint64_t index) { return requests_[index % kMaxNetRequests]; }

  absl::Status Write() {
    std::array<iovec, size_t{2} * kMaxNetRequests> pieces;
    size_t count = 0;
    for (uint64_t index = written_; index != posted_; ++index) {
      const Request& request = At(index);
      const uint64_t body = request.end - request.stripe.size();
      const auto taken_from = [&](uint64_t start) { return std::max(taken_bytes_, start) - start; };
      pieces[count++] = Rest(&request.header, header_bytes_, taken_from(body - header_bytes_));
      pieces[count++] = Rest(request.stripe.data(), request.stripe.size(), taken_from(body));
    }
    ASSIGN_OR_RETURN(const size_t sent, socket_.Send(std::span(pieces.data(), count)));
    taken_bytes_ += sent;
    while (written_ != posted_ && At(written_).end <= taken_bytes_) ++written_;
    return absl::OkStatus();
  }

  // The receiver never writes, so all that reading can find is its end.
  absl::Status CheckPeer() {
    std::array<std::byte, 1> ignored;
    return socket_.Receive(ignored).status();
  }

  Socket socket_;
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
  explicit TcpSender(std::vector<Socket> sockets) {
    flows_.reserve(sockets.size());
    for (Socket& socket : sockets) {
      flows_.emplace_back(std::move(socket), flows_.empty() ? kHeaderBytes : 0);
    }
  }

  absl::StatusOr<bool> Post(std::span<const std::byte> message) override {
    RETURN_IF_ERROR(Failure());
    if (posted_ - retired_ == kMaxNetRequests) return false;
    const size_t count = StripeCount(message.size(), flows_.size());
    stripe_counts_[posted_++ % kMaxNetRequests] = count;
    for (size_t i = 0; i < count; ++i) flows_[i].Post(message.size(), Stripe(message, i, count));
    return true;
  }

  absl::StatusOr<bool> Test() override {
    for (Outflow& flow : flows_) flow.Advance();
    if (retired_ != posted_) {
      const auto used = std::span(flows_).first(stripe_counts_[retired_ % kMaxNetRequests]);
      if (std::ranges::all_of(used, &Outflow::OldestHasLeft)) {
        for (Outflow& flow : used) flow.Retire();
        ++retired_;
        return true;
      }
    }
    RETURN_IF_ERROR(Failure());
    return false;
  }

 private:
  absl::Status Failure() const {
    for (const Outflow& flow : flows_) RETURN_IF_ERROR(flow.failure());
    return absl::OkStatus();
  }

  std::vector<Outflow> flows_;
  std::array<size_t, kMaxNetRequests> stripe_counts_{};
  // Counts of messages.
  uint64_t retired_ = 0;
  uint64_t posted_ = 0;
};

class TcpReceiver final : public NetReceiver {
 public:
  explicit TcpReceiver(std::vector<Socket> sockets)
      : sockets_(std::move(sockets)), filled_bytes_(sockets_.size()) {}

  absl::StatusOr<bool> Post(std::span<std::byte> buffer) override {
    RETURN_IF_ERROR(failure_);
    if (posted_ - retired_ == kMaxNetRequests) return false;
    At(posted_++) = buffer;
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
    return At(retired_++).size();
  }

 private:
  std::span<std::byte>& At(uint64_t index) { return buffers_[index % kMaxNetRequests]; }

  // Cuts `buffer` to its message. True once that is whole.
  absl::StatusOr<bool> Fill(std::span<std::byte>& buffer) {
    if (!in_body_) {
      if (header_bytes_ < kHeaderBytes) RETURN_IF_ERROR(Read(0, {}));
      if (header_bytes_ < kHeaderBytes) return false;
      if (header_ > buffer.size()) {
        return absl::FailedPreconditionError(
            absl::StrCat("a message of ", header_, " bytes came for a buffer of ", buffer.size()));
      }
      buffer = buffer.first(header_);
      header_bytes_ = 0;
      in_body_ = true;
    }
    const size_t count = StripeCount(buffer.size(), sockets_.size());
    bool whole = true;
    for (size_t i = 0; i < count; ++i) {
      const std::span<std::byte> stripe = Stripe(buffer, i, count);
      if (filled_bytes_[i] < stripe.size()) {
        RETURN_IF_ERROR(Read(i, stripe.subspan(filled_bytes_[i])));
      }
      whole = whole && filled_bytes_[i] == stripe.size();
    }
    return whole;
  }

  absl::Status Read(size_t socket, std::span<std::byte> wanted) {
    // The next header comes with the end of this stripe, which saves a call for each message.
    const iovec pieces[] = {{wanted.data(), wanted.size()},
                            Rest(&header_, socket == 0 ? kHeaderBytes : 0, header_bytes_)};
    ASSIGN_OR_RETURN(const size_t got, sockets_[socket].Receive(pieces));
    filled_bytes_[socket] += std::min(got, wanted.size());
    header_bytes_ += got - std::min(got, wanted.size());
    return absl::OkStatus();
  }

  std::vector<Socket> sockets_;
  std::vector<size_t> filled_bytes_;  // Of each of the oldest message's stripes.
  absl::Status failure_;
  std::array<std::span<std::byte>, kMaxNetRequests> buffers_;
  // Counts of messages.
  uint64_t retired_ = 0;
  uint64_t posted_ = 0;
  uint64_t header_ = 0;
  size_t header_bytes_ = 0;
  bool in_body_ = false;
};

}  // namespace

std::unique_ptr<NetSender> MakeTcpSender(std::vector<Socket> sockets) {
  return std::make_unique<TcpSender>(std::move(sockets));
}

std::unique_ptr<NetReceiver> MakeTcpReceiver(std::vector<Socket> sockets) {
  return std::make_unique<TcpReceiver>(std::move(sockets));
}

}  // namespace rccl
