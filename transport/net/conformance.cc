#include "transport/net/conformance.h"

#include <algorithm>
#include <cstdint>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/status.h"
#include "base/status_matchers.h"
#include "transport/net/test_tools.h"

namespace rccl {
namespace {

using enum absl::StatusCode;

// Drives the sender too, if there is one.
absl::StatusOr<size_t> AwaitMessage(NetReceiver& receiver, NetSender* sender) {
  std::optional<size_t> size_bytes;
  RETURN_IF_ERROR(Drive([&]() -> absl::StatusOr<bool> {
    if (sender != nullptr) sender->Test().IgnoreError();
    ASSIGN_OR_RETURN(size_bytes, receiver.Test());
    return size_bytes.has_value();
  }));
  return size_bytes.value_or(0);
}

}  // namespace

void NetConformance::SetUp() {
  ASSERT_OK_AND_ASSIGN(net_, GetParam()());
  ASSERT_OK_AND_ASSIGN(const auto listener, net_->Listen());
  ASSERT_OK_AND_ASSIGN(Connection connection, Connect(*listener));
  sender_ = std::move(connection.sender);
  receiver_ = std::move(connection.receiver);
}

absl::StatusOr<NetConformance::Connection> NetConformance::Connect(NetListener& listener) {
  ASSIGN_OR_RETURN(const auto connector, net_->Connect(listener.handle()));
  Connection made;
  RETURN_IF_ERROR(Drive([&]() -> absl::StatusOr<bool> {
    if (made.sender == nullptr) {
      ASSIGN_OR_RETURN(made.sender, connector->Finish());
    }
    if (made.receiver == nullptr) {
      ASSIGN_OR_RETURN(made.receiver, listener.Accept());
    }
    return made.sender != nullptr && made.receiver != nullptr;
  }));
  return made;
}

TEST_P(NetConformance, MessagesOfAnySizeArriveWholeAndInOrder) {
  net_.reset();
  constexpr size_t kCount = 300;
  constexpr size_t kSlack = 9;
  std::mt19937 random(1);
  std::vector<Bytes> messages;
  std::vector<Bytes> buffers;
  for (uint32_t i = 0; i < kCount; ++i) {
    const size_t size_bytes = i == 100 ? (9 << 20) + 1 : random() % (size_t{1} << (random() % 19));
    messages.push_back(Pattern(size_bytes, i));
    buffers.emplace_back(size_bytes + i % 2 * kSlack, std::byte{0xee});
  }
  size_t sent = 0;
  size_t completed = 0;
  size_t offered = 0;
  std::vector<size_t> sizes;
  ASSERT_OK(Drive([&]() -> absl::StatusOr<bool> {
    const uint32_t action = random() % 4;
    if (action == 0 && sent < kCount) {
      ASSIGN_OR_RETURN(const bool taken, sender_->Post(messages[sent]));
      sent += taken ? 1 : 0;
    } else if (action == 1 && offered < kCount) {
      ASSIGN_OR_RETURN(const bool taken, receiver_->Post(buffers[offered]));
      offered += taken ? 1 : 0;
    } else if (action == 2) {
      ASSIGN_OR_RETURN(const bool done, sender_->Test());
      // A completed message is the caller's again.
      if (done) std::ranges::fill(messages.at(completed++), std::byte{0});
    } else {
      ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, receiver_->Test());
      if (size_bytes) sizes.push_back(*size_bytes);
    }
    return completed == kCount && sizes.size() == kCount;
  }));
  for (uint32_t i = 0; i < kCount; ++i) {
    Bytes expected = Pattern(messages[i].size(), i);
    EXPECT_EQ(sizes[i], expected.size()) << i;
    expected.resize(buffers[i].size(), std::byte{0xee});
    EXPECT_TRUE(buffers[i] == expected) << i;
  }
}

TEST_P(NetConformance, EachEndMayHaveItsOwnPieces) {
  std::mt19937 random(2);
  // Backwards, so that a list that is taken for one piece shows.
  const auto cut = [&](Bytes& bytes, size_t most) {
    std::vector<std::span<std::byte>> pieces;
    for (std::span rest(bytes); !rest.empty();
         rest = rest.first(rest.size() - pieces.back().size())) {
      pieces.push_back(rest.last(std::min(rest.size(), random() % most)));
    }
    return pieces;
  };
  const auto join = [](NetPieces pieces) {
    Bytes bytes;
    for (const std::span<std::byte> piece : pieces) {
      bytes.insert(bytes.end(), piece.begin(), piece.end());
    }
    return bytes;
  };
  for (const size_t most : {300, 70'000}) {
    Bytes message = Pattern(200'000, 1);
    Bytes buffer(message.size());
    const auto from = cut(message, most);
    const auto to = cut(buffer, most);
    ASSERT_OK(sender_->Post(from));
    ASSERT_OK(receiver_->Post(to));
    EXPECT_EQ(AwaitMessage(*receiver_, sender_.get()), absl::StatusOr<size_t>(message.size()));
    EXPECT_TRUE(join(to) == join(from));
  }
}

TEST_P(NetConformance, EmptyMessagesFillTheQueuesAndKeepTheirPlaces) {
  EXPECT_EQ(sender_->Test(), absl::StatusOr<bool>(false));
  for (int i = 0; i <= kMaxNetRequests; ++i) {
    EXPECT_EQ(receiver_->Post(NetPieces()), absl::StatusOr<bool>(i < kMaxNetRequests));
  }
  ASSERT_OK_AND_ASSIGN(const std::optional<size_t> early, receiver_->Test());
  EXPECT_FALSE(early.has_value());
  for (int i = 0; i <= kMaxNetRequests; ++i) {
    EXPECT_EQ(sender_->Post(NetPieces()), absl::StatusOr<bool>(i < kMaxNetRequests));
  }
  for (int i = 0; i < kMaxNetRequests; ++i) {
    EXPECT_EQ(AwaitMessage(*receiver_, sender_.get()), absl::StatusOr<size_t>(0));
  }
}

TEST_P(NetConformance, LongMessageFailsAndStaysInsideTheBuffer) {
  const Bytes message = Pattern(101, 1);
  Bytes buffer(200);
  ASSERT_OK(receiver_->Post(std::span(buffer).first(100)));
  ASSERT_OK(sender_->Post(message));
  EXPECT_THAT(AwaitMessage(*receiver_, sender_.get()), IsError(kFailedPrecondition, "101"));
  EXPECT_EQ(std::count(buffer.begin() + 100, buffer.end(), std::byte{0}), 100);
}

TEST_P(NetConformance, CompletedMessageOutlivesItsSenderAndTheNextIsUnavailable) {
  const Bytes message = Pattern(3 << 20, 2);
  Bytes buffer(message.size());
  ASSERT_OK(receiver_->Post(buffer));
  ASSERT_OK(sender_->Post(message));
  bool arrived = false;
  ASSERT_OK(Drive([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool done, sender_->Test());
    if (done || arrived) return done;
    ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, receiver_->Test());
    arrived = size_bytes.has_value();
    return false;
  }));
  sender_.reset();
  if (!arrived) {
    EXPECT_EQ(AwaitMessage(*receiver_, nullptr), absl::StatusOr<size_t>(message.size()));
  }
  EXPECT_TRUE(buffer == message);
  absl::Status next = receiver_->Post(buffer).status();
  if (next.ok()) next = AwaitMessage(*receiver_, nullptr).status();
  EXPECT_THAT(next, IsError(kUnavailable, ""));
}

TEST_P(NetConformance, SendingFailsOnceTheReceiverIsGone) {
  const Bytes message(size_t{1} << 20);
  ASSERT_OK(sender_->Post(message));
  receiver_.reset();
  const absl::Status status = Drive([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const bool done, sender_->Test());
    if (done) RETURN_IF_ERROR(sender_->Post(message).status());
    return false;
  });
  EXPECT_THAT(status, IsError(kUnavailable, ""));
}

TEST_P(NetConformance, ConnectingFailsOnceTheListenerIsGone) {
  ASSERT_OK_AND_ASSIGN(auto listener, net_->Listen());
  ASSERT_OK_AND_ASSIGN(const auto nobody, listener->Accept());
  EXPECT_EQ(nobody, nullptr);
  ASSERT_OK_AND_ASSIGN(const auto connector, net_->Connect(listener->handle()));
  listener.reset();
  const absl::Status status = Drive([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(const auto sender, connector->Finish());
    return sender != nullptr;
  });
  EXPECT_THAT(status, IsError(kUnavailable, ""));
}

TEST_P(NetConformance, EmptyHandleIsRefused) {
  EXPECT_THAT(net_->Connect(NetHandle{}), IsError(kInvalidArgument, "handle"));
}

TEST_P(NetConformance, ConnectionsAreIndependent) {
  ASSERT_OK_AND_ASSIGN(const auto listener, net_->Listen());
  ASSERT_OK_AND_ASSIGN(const Connection other, Connect(*listener));
  const Bytes unmatched(size_t{16} << 20);
  ASSERT_OK(sender_->Post(unmatched));
  const Bytes message = Pattern(1000, 3);
  Bytes buffer(message.size());
  ASSERT_OK(other.receiver->Post(buffer));
  ASSERT_OK(other.sender->Post(message));
  ASSERT_OK(AwaitMessage(*other.receiver, other.sender.get()));
  EXPECT_TRUE(buffer == message);
  sender_.reset();
}

}  // namespace rccl
