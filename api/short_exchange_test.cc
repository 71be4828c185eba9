// A group of CPU ranks' short messages takes a way of its own, and leaves it at any other call.
#include <array>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "rccl/host_stream.h"
#include "rccl/rccl.h"

namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ShortExchangeTest : public testing::Test {
 protected:
  void SetUp() override {
    setenv("RCCL_DEVICE", "cpu", 1);
    ASSERT_EQ(ncclCommInitAll(comms_.data(), 2, nullptr), ncclSuccess);
  }
  void TearDown() override {
    for (ncclComm_t comm : comms_) ncclCommAbort(comm);
  }

  // From rank 0 to rank 1.
  ncclResult_t Send(const int& value, size_t count = 1, rcclStream_t stream = nullptr) const {
    return ncclSend(&value, count, ncclInt32, 1, comms_[0], stream);
  }
  ncclResult_t Receive(int& value, size_t count = 1) const {
    return ncclRecv(&value, count, ncclInt32, 0, comms_[1], nullptr);
  }

  void ExpectNothingSent() const {
    int value = 0;
    EXPECT_EQ(Send(77), ncclSuccess);
    EXPECT_EQ(Receive(value), ncclSuccess);
    EXPECT_EQ(value, 77);
  }

  const int one_ = 1;
  std::array<ncclComm_t, 2> comms_ = {};
};

TEST_F(ShortExchangeTest, MessagesKeepTheirOrderWhereverALongOneOrTooManyCome) {
  constexpr size_t kMessages = 20;
  constexpr size_t kLong = 100'000;
  for (const size_t long_one : {size_t{0}, size_t{1}, size_t{16}, kMessages}) {
    std::vector<int> sent(kMessages + kLong);
    std::iota(sent.begin(), sent.end(), static_cast<int>(long_one) + 1);
    std::vector<int> received(sent.size());
    const auto group = [&](const auto& issue) {
      ncclGroupStart();
      for (size_t i = 0, at = 0; i <= kMessages; ++i) {
        const size_t count = i == long_one ? kLong : 1;
        EXPECT_EQ(issue(at, count), ncclSuccess);
        at += count;
      }
      EXPECT_EQ(ncclGroupEnd(), ncclSuccess);
    };
    std::thread sender([&] { group([&](size_t at, size_t n) { return Send(sent[at], n); }); });
    group([&](size_t at, size_t n) { return Receive(received[at], n); });
    sender.join();
    EXPECT_TRUE(received == sent) << long_one;
  }
}

TEST_F(ShortExchangeTest, AnotherRankAHostStreamAndACollectiveMayFollow) {
  rcclStream_t stream = nullptr;
  ASSERT_EQ(rcclHostStreamCreate(&stream), ncclSuccess);
  for (const bool stream_first : {false, true}) {
    const int two = 2;
    int received[2] = {};
    int sums[] = {3, 4};
    ncclGroupStart();
    Send(one_);
    if (stream_first) Send(two, 1, stream);
    Receive(received[0]);
    if (!stream_first) Send(two, 1, stream);
    Receive(received[1]);
    for (const int rank : {0, 1}) {
      ncclAllReduce(&sums[rank], &sums[rank], 1, ncclInt32, ncclSum, comms_[rank], nullptr);
    }
    ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
    EXPECT_THAT(received, ElementsAre(1, 2));
    EXPECT_THAT(sums, ElementsAre(7, 7));
  }
  EXPECT_EQ(rcclHostStreamDestroy(stream), ncclSuccess);
}

TEST_F(ShortExchangeTest, TheDataIsReadAtTheEnd) {
  int value = 1;
  ncclGroupStart();
  Send(value);
  value = 2;
  ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
  ASSERT_EQ(Receive(value = 0), ncclSuccess);
  EXPECT_EQ(value, 2);
}

TEST_F(ShortExchangeTest, ABadArgumentIsNamedAndDropsTheGroup) {
  struct Case {
    const char* named;
    const int* buffer;
    size_t count;
    int peer;
    ncclComm_t comm;
  };
  int not_a_comm = 0;
  for (const Case& bad :
       {Case{"sendbuff", nullptr, 1, 1, comms_[0]},
        Case{"count", &one_, size_t{1} << 62, 1, comms_[0]}, Case{"peer", &one_, 1, -1, comms_[0]},
        Case{"peer", &one_, 1, 2, comms_[0]}, Case{"comm", &one_, 1, 1, nullptr},
        Case{"comm", &one_, 1, 1, reinterpret_cast<ncclComm_t>(&not_a_comm)}}) {
    for (const bool is_first : {true, false}) {
      ncclGroupStart();
      if (!is_first) EXPECT_EQ(Send(one_), ncclSuccess);
      EXPECT_EQ(ncclSend(bad.buffer, bad.count, ncclInt32, bad.peer, bad.comm, nullptr),
                ncclInvalidArgument);
      EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr(bad.named));
      EXPECT_EQ(Send(one_), ncclSuccess);
      EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
      ExpectNothingSent();
    }
  }
}

TEST_F(ShortExchangeTest, AHandleThatAnotherThreadHasEndedIsRefused) {
  ncclGroupStart();
  ASSERT_EQ(Send(one_), ncclSuccess);
  std::thread([&] { EXPECT_EQ(ncclCommAbort(comms_[0]), ncclSuccess); }).join();
  EXPECT_EQ(Send(one_), ncclInvalidArgument);
  EXPECT_THAT(ncclGetLastError(nullptr), HasSubstr("destroyed or aborted"));
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidArgument);
}

TEST_F(ShortExchangeTest, ASimulationCountsItAndDropsIt) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  ncclGroupStart();
  Send(one_);
  ASSERT_EQ(ncclGroupSimulateEnd(&info), ncclSuccess);
  EXPECT_GT(info.estimatedTime, 0);
  ExpectNothingSent();
}

TEST_F(ShortExchangeTest, ItMayNotShareItsGroupWithAnInit) {
  ncclUniqueId id;
  ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
  ncclComm_t made = nullptr;
  ncclGroupStart();
  Send(one_);
  ncclCommInitRank(&made, 1, id, 0);
  EXPECT_EQ(ncclGroupEnd(), ncclInvalidUsage);
  ExpectNothingSent();
}

}  // namespace
