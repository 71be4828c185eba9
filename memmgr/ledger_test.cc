#include "memmgr/ledger.h"

#include <random>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/cpu_device.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/gpu_device.h"
#include "base/lease.h"
#include "base/mapping.h"
#include "base/status_matchers.h"

namespace rccl {
namespace {

using absl::StatusCode;

constexpr size_t kMiB = size_t{1} << 20;

TEST(LedgerTest, AnIpcBlockIsFreedOnlyWhenOtherProcessesLetGo) {
  const auto driver = gpu::fake::MakeFakeDriver();
  ASSERT_OK_AND_ASSIGN(auto device, gpu::GpuDevice::Open(*driver, 0));
  Reaper reaper;
  const auto ledger = Ledger::Create(std::move(device), reaper);
  ASSERT_OK_AND_ASSIGN(Block block, ledger->Allocate(1, MemoryKind::kIpc, Lifetime::kPersistent));
  ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, block.Export());
  // What another process's import does.
  ASSERT_OK_AND_ASSIGN(Mapping held, Lease::Hold(handle.fd));

  block = {};
  absl::SleepFor(absl::Milliseconds(60));
  bool other_work_ran = false;
  reaper.Dispose([&] { other_work_ran = true; }, absl::Seconds(30));
  EXPECT_TRUE(other_work_ran);
  EXPECT_EQ(ledger->totals().own.persistent_bytes, 2 * kMiB);

  held = {};
  const absl::Time deadline = absl::Now() + absl::Seconds(30);
  while (ledger->totals() != Totals() && absl::Now() < deadline) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  reaper.Dispose([] {}, absl::Seconds(30));  // The thread is done with the ledger.
  EXPECT_EQ(ledger->totals(), Totals());
  EXPECT_THAT(Lease::Hold(handle.fd), IsError(StatusCode::kUnavailable, "freed"));
}

TEST(LedgerTest, CountsEachBlockOnceWhileItLives) {
  const auto driver = gpu::fake::MakeFakeDriver({.memory_bytes = 64 * kMiB});
  ASSERT_OK_AND_ASSIGN(const auto device, gpu::GpuDevice::Open(*driver, 0));
  const auto ledger = Ledger::Create(device);
  {
    ASSERT_OK_AND_ASSIGN(const Block persistent,
                         ledger->Allocate(1, MemoryKind::kIpc, Lifetime::kPersistent));
    ASSERT_OK_AND_ASSIGN(const Block scratch,
                         ledger->Allocate(4 * kMiB, MemoryKind::kVirtual, Lifetime::kScratch));
    ASSERT_OK_AND_ASSIGN(const Block offload,
                         ledger->Allocate(512, MemoryKind::kPrivate, Lifetime::kOffload));
    ASSERT_OK_AND_ASSIGN(const Block host,
                         ledger->Allocate(1, MemoryKind::kHost, Lifetime::kScratch));
    ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, scratch.Export());
    ASSERT_OK_AND_ASSIGN(const Block imported,
                         ledger->Import(handle, {.rank = 3}, Lifetime::kScratch));
    EXPECT_EQ(imported.owner(), Owner{.rank = 3});
    EXPECT_EQ(scratch.owner(), std::nullopt);
    EXPECT_EQ(imported.kind(), MemoryKind::kVirtual);

    EXPECT_THAT(ledger->Allocate(64 * kMiB, MemoryKind::kVirtual, Lifetime::kScratch),
                IsError(StatusCode::kResourceExhausted, "67108864 bytes"));
    EXPECT_THAT(ledger->Import(MemoryHandle(), {.rank = 5}, Lifetime::kScratch),
                IsError(StatusCode::kInvalidArgument, "rank 5"));
    EXPECT_EQ(ledger->totals(), (Totals{.own = {2 * kMiB + 512, 4 * kMiB},
                                        .imported = {.scratch_bytes = 4 * kMiB},
                                        .host_bytes = PageBytes(),
                                        .block_count = 5}));
    EXPECT_EQ(ledger->totals().own.all_bytes(), 6 * kMiB + 512);
  }
  EXPECT_EQ(ledger->totals(), Totals());
}

TEST(LedgerTest, ABlockKeepsItsLedgerAlive) {
  Block block;
  EXPECT_EQ(block.data(), nullptr);
  EXPECT_EQ(block.size_bytes(), 0);
  EXPECT_THAT(block.Export(), IsError(StatusCode::kFailedPrecondition, "empty"));

  auto ledger = Ledger::Create(MakeCpuDevice());
  const std::weak_ptr<Ledger> watched = ledger;
  ASSERT_OK_AND_ASSIGN(block, ledger->Allocate(1, MemoryKind::kHost, Lifetime::kPersistent));
  ledger.reset();
  EXPECT_FALSE(watched.expired());
  EXPECT_EQ(*block.host_data(), std::byte{0});
  block = Block();
  EXPECT_TRUE(watched.expired());
}

TEST(LedgerTest, TotalsAreExactAfterManyThreads) {
  const auto ledger = Ledger::Create(MakeCpuDevice());
  std::vector<Block> blocks(32);
  const auto churn = [&](unsigned index) {
    std::mt19937 random(index);
    for (int step = 0; step < 200; ++step) {
      Block& block = blocks[size_t{index} * 8 + random() % 8];
      if (const absl::StatusOr<MemoryHandle> handle = block.Export(); handle.ok()) {
        ASSERT_OK_AND_ASSIGN(block, ledger->Import(*handle, {.rank = 1}, Lifetime::kScratch));
      } else {
        ASSERT_OK_AND_ASSIGN(
            block, ledger->Allocate(1 + random() % kMiB, MemoryKind::kHost, Lifetime::kScratch));
      }
    }
  };
  std::thread threads[4];
  for (unsigned index = 0; index < 4; ++index) threads[index] = std::thread(churn, index);
  for (std::thread& thread : threads) thread.join();

  Totals expected;
  for (const Block& block : blocks) {
    (block.owner() ? expected.imported : expected.own).scratch_bytes += block.size_bytes();
    ++expected.block_count;
  }
  EXPECT_GT(expected.imported.scratch_bytes, 0);
  EXPECT_EQ(ledger->totals(), expected);
  blocks.clear();
  EXPECT_EQ(ledger->totals(), Totals());
}

}  // namespace
}  // namespace rccl
