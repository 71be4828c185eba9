// Stresses the slots, flags and credits of region.h where TSan can judge their orders.
#include <sys/stat.h>

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "base/status.h"
#include "base/status_matchers.h"
#include "base/test_device.h"
#include "collectives/cpu/cpu_executor.h"
#include "collectives/messages/bundle.h"
#include "collectives/wiring/test_wiring.h"

namespace rccl {
namespace {

class View final : public Memory {
 public:
  explicit View(const Memory& block) : block_(block) {}

  std::byte* data() const override { return block_.data(); }
  std::byte* host_data() const override { return block_.host_data(); }
  size_t size_bytes() const override { return block_.size_bytes(); }
  MemoryKind kind() const override { return block_.kind(); }
  absl::StatusOr<MemoryHandle> Export() const override { return block_.Export(); }

 private:
  const Memory& block_;
};

// TSan knows memory by its address, so it sees no race between two mappings of a block. The ranks
// that share this device have one.
class OneMappingDevice final : public TestDevice {
 public:
  MemoryOr Allocate(size_t size_bytes, MemoryKind kind) override {
    ASSIGN_OR_RETURN(std::unique_ptr<Memory> block, TestDevice::Allocate(size_bytes, kind));
    ASSIGN_OR_RETURN(const MemoryHandle handle, block->Export());
    const std::lock_guard lock(mutex_);
    return std::make_unique<View>(*(blocks_[FileOf(handle)] = std::move(block)));
  }
  MemoryOr Import(const MemoryHandle& handle) override {
    const std::lock_guard lock(mutex_);
    return std::make_unique<View>(*blocks_.at(FileOf(handle)));
  }
  MemoryOr Borrow(std::span<const MemoryHandle> pieces) override { return Import(pieces.front()); }

 private:
  static ino_t FileOf(const MemoryHandle& handle) {
    struct stat file = {};
    RCCL_CHECK(fstat(handle.fd.get(), &file) == 0);
    return file.st_ino;
  }

  std::mutex mutex_;
  std::map<ino_t, std::unique_ptr<Memory>> blocks_;
};

std::vector<int32_t> Ramp(size_t count, int32_t first) {
  std::vector<int32_t> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// Sends `call`'s input to the next rank, and receives its output from the one before.
absl::Status PassOn(CpuExecutor& executor, const Call& call, bool at_once) {
  const Wiring& wiring = executor.wiring();
  const int ranks = wiring.placement.rank_count();
  ShortMessages messages = {
      {const_cast<std::byte*>(call.input), call.size_bytes(), (wiring.rank + 1) % ranks, kSend},
      {call.output, call.size_bytes(), (wiring.rank + ranks - 1) % ranks, kReceive}};
  if (at_once && executor.IsShort(messages[0])) executor.CarryAtOnce(messages);
  if (messages.empty()) return absl::OkStatus();
  std::vector<Call> calls;
  for (const ShortMessage& message : messages) calls.push_back(message.ToCall());
  std::vector<Bundle> bundles;
  const auto no_offer = [](int, const Message&) { return std::optional<Message>(); };
  RETURN_IF_ERROR(Bundle::Append(calls, wiring.placement, wiring.rank, no_offer, bundles));
  executor.Start(bundles.front());
  for (;; std::this_thread::yield()) {
    ASSIGN_OR_RETURN(const CpuExecutor::Progress progress, executor.Advance());
    if (progress == CpuExecutor::Progress::kDone) return absl::OkStatus();
  }
}

// Ranks, and bytes for each peer. The larger slots have shuttles.
class ProtocolTest : public testing::TestWithParam<std::tuple<int, size_t>> {};
INSTANTIATE_TEST_SUITE_P(Ranks, ProtocolTest,
                         testing::Combine(testing::Values(2, 3, 5), testing::Values(4096, 49152)));

TEST_P(ProtocolTest, RandomCallsOnSmallSlotsAreRightAndOrdered) {
  constexpr int kCalls = 400;
  constexpr Collective kKinds[] = {Collective::kAllReduce, Collective::kBroadcast,
                                   Collective::kSendTo};
  const auto [ranks, bytes_per_peer] = GetParam();
  WiredRanks wired(
      std::vector<std::string>(ranks, "host"),
      std::vector<std::shared_ptr<Device>>(ranks, std::make_shared<OneMappingDevice>()),
      {.bytes_per_peer = bytes_per_peer, .crowded = ranks == 5});
  ASSERT_EQ(wired.wirings[0]->geometry.shuttle_bytes != 0, bytes_per_peer > 4096);
  std::vector<std::unique_ptr<CpuExecutor>> executors(ranks);
  InParallel(ranks, [&](int rank) {
    executors[rank] =
        std::make_unique<CpuExecutor>(std::move(wired.wirings[rank]), *wired.healths[rank]);
    std::mt19937 random(ranks);
    for (int step = 0; step < kCalls; ++step) {
      const Collective kind = kKinds[random() % std::size(kKinds)];
      const size_t most = size_t{1} << random() % 15;
      const size_t count = 1 + random() % most;
      const auto root = static_cast<int>(random() % ranks);
      const std::vector<int32_t> input = Ramp(count, step + rank);
      std::vector<int32_t> output(count);
      const Call call = {.collective = kind,
                         .type = DataType::kInt32,
                         .root = HasRoot(kind) ? root : 0,
                         .input = reinterpret_cast<const std::byte*>(input.data()),
                         .output = reinterpret_cast<std::byte*>(output.data()),
                         .count = count};
      CpuExecutor& executor = *executors[rank];
      EXPECT_OK(IsMessage(kind) ? PassOn(executor, call, (step + rank) % 4 != 0)
                                : executor.Run(call));

      const int source = IsMessage(kind) ? (rank + ranks - 1) % ranks : root;
      std::vector<int32_t> expected = Ramp(count, step + (Reduces(kind) ? 0 : source));
      if (Reduces(kind)) {
        for (int32_t& value : expected) value = value * ranks + ranks * (ranks - 1) / 2;
      }
      EXPECT_TRUE(output == expected) << "call " << step << ", " << Name(kind) << " of " << count;
    }
  });
}

}  // namespace
}  // namespace rccl
