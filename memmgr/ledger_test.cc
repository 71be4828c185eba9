#include "memmgr/ledger.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/cpu_device.h"
#include "base/device_fixture.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/gpu_device.h"
#include "base/lease.h"
#include "base/mapping.h"
#include "memmgr/holdings.h"

namespace rccl {
namespace {

using absl::StatusCode;
using enum Lifetime;

constexpr Lifetime kLifetimes[] = {kPersistent, kScratch, kOffload};
constexpr Owner kOwner = {.rank = 7, .device = 3, .address = 0xabc000};

size_t& Field(Totals::ByLifetime& side, Lifetime lifetime) {
  if (lifetime == kPersistent) return side.persistent_bytes;
  return lifetime == kScratch ? side.scratch_bytes : side.offload_bytes;
}

size_t AddressSpaceBytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * PageBytes();
}

// Every test ends with nothing in the ledger and nothing held.
class LedgerTest : public DeviceFixture {
 protected:
  void SetUp() override {
    DeviceFixture::SetUp();
    if (device_ == nullptr) return;
    if (driver_ != nullptr && !has_virtual_memory()) {
      GTEST_SKIP() << "this GPU has no virtual memory";
    }
    ledger_ = Ledger::Create(device_);
    kind_ = shared_kinds_.back();
    ASSERT_OK_AND_ASSIGN(const auto smallest, device_->Allocate(1, kind_));
    unit_ = smallest->size_bytes();
  }

  void TearDown() override {
    if (ledger_ == nullptr) return;
    EXPECT_EQ(ledger_->totals(), Totals());
    EXPECT_EQ(held(), Holdings());
  }

  Holdings held() const { return HoldingsOn(device_->backend(), 0); }

  static Block Made(absl::StatusOr<Block> block) {
    EXPECT_OK(block);
    return block.ok() ? *std::move(block) : Block();
  }
  Block New(Lifetime lifetime, size_t size_bytes = kBytes) {
    return Made(ledger_->Allocate(size_bytes, kind_, lifetime));
  }
  Block ImportOf(const Block& block, Lifetime lifetime) {
    const absl::StatusOr<MemoryHandle> handle = block.Export();
    return Made(handle.ok() ? ledger_->Import(*handle, kOwner, lifetime) : handle.status());
  }

  std::shared_ptr<Ledger> ledger_;
  MemoryKind kind_ = MemoryKind::kHost;  // The one that can be released.
  size_t unit_ = 0;                      // What its sizes are rounded up to.
};

TEST_P(LedgerTest, ABlockCountsUnderItsLifetimeAloneWithTheSizeThatWasTaken) {
  EXPECT_EQ(ledger_->totals(), Totals());
  for (const Lifetime lifetime : kLifetimes) {
    const Block own = New(lifetime, unit_ + 1);
    EXPECT_EQ(own.size_bytes(), 2 * unit_);
    EXPECT_EQ(own.lifetime(), lifetime);
    EXPECT_EQ(own.owner(), std::nullopt);
    EXPECT_FALSE(own.released());
    Totals expected = {.own = {}, .imported = {}, .block_count = 1};
    Field(expected.own, lifetime) = 2 * unit_;
    EXPECT_EQ(ledger_->totals(), expected);

    const Block imported = ImportOf(own, lifetime);
    EXPECT_EQ(imported.owner(), kOwner);
    EXPECT_EQ(imported.lifetime(), lifetime);
    expected.imported = expected.own;
    expected.block_count = 2;
    EXPECT_EQ(ledger_->totals(), expected);
    EXPECT_EQ(held(), (Holdings{1, 2 * unit_}));
  }
}

TEST_P(LedgerTest, BlocksLeaveInAnyOrder) {
  std::array order = {0, 1, 2, 3};
  do {
    Block blocks[] = {New(kPersistent, unit_), New(kScratch, 2 * unit_), New(kOffload, 4 * unit_),
                      New(kScratch, unit_)};
    Totals expected = {.own = {unit_, 3 * unit_, 4 * unit_}, .imported = {}, .block_count = 4};
    EXPECT_EQ(ledger_->totals().own.releasable_bytes(), 7 * unit_);
    EXPECT_EQ(ledger_->totals().own.all_bytes(), 8 * unit_);
    for (const int index : order) {
      Field(expected.own, blocks[index].lifetime()) -= blocks[index].size_bytes();
      --expected.block_count;
      blocks[index] = {};
      ASSERT_EQ(ledger_->totals(), expected);
    }
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(LedgerTest, ALedgerGoesWithTheLastOfItsHoldersAndBlocks) {
  std::array order = {0, 1, 2, 3};
  do {
    std::vector<std::shared_ptr<Ledger>> holders(3, Ledger::Create(device_));
    const std::weak_ptr<Ledger> watched = holders[0];
    Block block = Made(holders[1]->Allocate(1, kind_, kScratch));
    for (const int index : order) {
      ASSERT_FALSE(watched.expired());
      EXPECT_EQ(watched.lock()->totals().own.scratch_bytes, block.size_bytes());
      if (index == 3) {
        block = {};
      } else {
        holders[index].reset();
      }
    }
    EXPECT_TRUE(watched.expired());
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(LedgerTest, KeepsTheImportersOfOwnReleasableBlocks) {
  Block block = New(kScratch);
  std::vector<int> ranks(65);
  std::iota(ranks.rbegin(), ranks.rend(), 0);
  for (const int rank : ranks) ASSERT_OK(block.NoteExport(rank));
  EXPECT_THAT(block.NoteExport(2), IsError(StatusCode::kInternal, "rank 2"));
  ASSERT_OK(block.Release());
  ASSERT_OK(block.Restore());
  EXPECT_EQ(block.importers(), ranks);

  EXPECT_THAT(ImportOf(block, kScratch).NoteExport(1), IsError(StatusCode::kInternal, "imported"));
  EXPECT_THAT(New(kPersistent).NoteExport(1), IsError(StatusCode::kInternal, "persistent"));

  block = {};
  block = New(kOffload);  // Most likely at the same address.
  EXPECT_THAT(block.importers(), testing::IsEmpty());
  EXPECT_OK(block.NoteExport(2));
}

TEST_P(LedgerTest, TwoImportsOfOneBlockCountApart) {
  for (const MemoryKind kind : shared_kinds_) {  // Those of kIpc have one address.
    const Block own = Made(ledger_->Allocate(1, kind, kPersistent));
    Block first = ImportOf(own, kPersistent);
    const Block second = ImportOf(own, kPersistent);
    EXPECT_EQ(ledger_->totals().imported.persistent_bytes, 2 * own.size_bytes());
    first = {};
    EXPECT_EQ(ledger_->totals().imported.persistent_bytes, own.size_bytes());
  }
}

TEST_P(LedgerTest, OnlyAnOwnOffloadBlockIsBackedUp) {
  for (const Lifetime lifetime : kLifetimes) {
    Block own = New(lifetime);
    Block imported = ImportOf(own, lifetime);
    const std::byte* address = own.data();
    const Bytes contents = Pattern(1, own.size_bytes());
    ASSERT_OK(device_->Write(own.data(), contents));
    const Totals before = ledger_->totals();
    for (Block* block : {&own, &imported, &own}) ASSERT_OK(block->Release());
    EXPECT_EQ(own.released(), lifetime != kPersistent);
    EXPECT_EQ(held().bytes, lifetime == kPersistent ? own.size_bytes() : 0);
    Totals expected = before;
    expected.backup_bytes = lifetime == kOffload ? own.size_bytes() : 0;
    EXPECT_EQ(ledger_->totals(), expected);

    ASSERT_OK(own.Restore());
    ASSERT_OK(own.Restore());
    ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own.Export());
    ASSERT_OK(imported.Restore(&handle));
    EXPECT_EQ(own.data(), address);
    EXPECT_TRUE(
        Holds(*device_, imported.data(), lifetime == kScratch ? Bytes(contents.size()) : contents));
    EXPECT_EQ(ledger_->totals(), before);
    EXPECT_EQ(held(), (Holdings{1, own.size_bytes()}));
  }
}

TEST_P(LedgerTest, RefusesToKeepWhatIsOutsideTheBlock) {
  Block block = New(kOffload, unit_);
  for (const Extent wrong : {Extent{0, unit_ + 1}, Extent{unit_ + 1, 0}, Extent{2, SIZE_MAX}}) {
    EXPECT_THAT(block.Release(std::span(&wrong, 1)),
                IsError(StatusCode::kInvalidArgument, "outside"));
    EXPECT_FALSE(block.released());
  }
}

TEST_P(LedgerTest, ABlockThatIsDestroyedWhileReleasedLeavesNothing) {
  const auto cycle = [&](bool measure) {
    const ptrdiff_t descriptors = OpenDescriptors();
    Block blocks[] = {New(kOffload, 16 * kMiB), New(kScratch), Block(), Block()};
    blocks[2] = ImportOf(blocks[0], kOffload);
    ASSERT_OK(blocks[1].NoteExport(1));
    // An import keeps none, and nor does an export.
    if (driver_ == nullptr) EXPECT_EQ(OpenDescriptors(), descriptors + 2);
    for (Block& block : blocks) ASSERT_OK(block.Release());
    if (measure) EXPECT_EQ(OpenDescriptors(), descriptors);
    blocks[3] = New(kPersistent);
    EXPECT_EQ(ledger_->totals().backup_bytes, 16 * kMiB);

    std::byte* address = blocks[1].data();
    const size_t size_bytes = blocks[1].size_bytes();
    const size_t with_backup = AddressSpaceBytes();
    blocks[0] = {};
    // The CPU's addresses, too, are the process's.
    EXPECT_LE(AddressSpaceBytes() + (driver_ == nullptr ? 31 : 15) * kMiB, with_backup);
    for (Block& block : blocks) block = {};
    if (fake_ != nullptr) EXPECT_FALSE(fake_->FreeAddresses(address, size_bytes).ok());
    if (measure) EXPECT_EQ(OpenDescriptors(), descriptors);
  };
  cycle(false);  // A runtime opens descriptors of its own at first use.
  cycle(true);
}

TEST_P(LedgerTest, HoldingsAreByDeviceOverAllLedgers) {
  const Block first = New(kScratch, unit_);
  const Block second = Made(Ledger::Create(device_)->Allocate(2 * unit_, kind_, kPersistent));
  EXPECT_EQ(held(), (Holdings{2, 3 * unit_}));
  EXPECT_EQ(ledger_->totals().own.all_bytes(), unit_);
  if (Importers().size() > 1) {
    ASSERT_OK_AND_ASSIGN(const auto other, Open(1));
    const Block third = Made(Ledger::Create(other)->Allocate(1, kind_, kOffload));
    EXPECT_EQ(HoldingsOn(device_->backend(), 1), (Holdings{1, unit_}));
    EXPECT_EQ(held(), (Holdings{2, 3 * unit_}));
  }
  const Totals before = ledger_->totals();
  EXPECT_THAT(
      ledger_->Allocate((size_t{1} << 45) + 1, kind_, kScratch),
      testing::AllOf(IsError(StatusCode::kResourceExhausted, "35184372088833 bytes"),
                     IsError(StatusCode::kResourceExhausted,
                             absl::StrCat("already holds ", 3 * unit_, " bytes in 2 blocks on ",
                                          driver_ == nullptr ? "the host" : "GPU 0"))));
  EXPECT_THAT(ledger_->Import(MemoryHandle(), kOwner, kScratch),
              IsError(StatusCode::kInvalidArgument, "rank 7"));
  EXPECT_THAT(ledger_->Borrow({}, kOwner), IsError(StatusCode::kInvalidArgument, "rank 7"));
  EXPECT_EQ(ledger_->totals(), before);
}

TEST_P(LedgerTest, TotalsAndImportersAreExactAfterManyThreads) {
  constexpr int kThreads = 8;
  constexpr int kSteps = 32;
  Block shared = New(kScratch);
  std::vector<std::array<Block, 4>> blocks(kThreads);
  const auto churn = [&](int index) {
    std::mt19937 random(index);
    for (int step = 0; step < kSteps; ++step) {
      Block& block = blocks[index][random() % 4];
      const Lifetime lifetime = kLifetimes[random() % 3];
      block = random() % 3 == 0 ? ImportOf(shared, lifetime) : New(lifetime, 1 + random() % kMiB);
      const Extent kept = {0, 8};
      if (random() % 2 == 0) EXPECT_OK(block.Release(std::span(&kept, 1)));
      EXPECT_OK(shared.NoteExport(index * kSteps + step));
    }
  };
  std::thread threads[kThreads];
  for (int index = 0; index < kThreads; ++index) threads[index] = std::thread(churn, index);
  for (std::thread& thread : threads) thread.join();

  Totals expected = {
      .own = {.scratch_bytes = shared.size_bytes()}, .imported = {}, .block_count = 1};
  for (const auto& of_thread : blocks) {
    for (const Block& block : of_thread) {
      if (block.data() == nullptr) continue;
      Field(block.owner() ? expected.imported : expected.own, block.lifetime()) +=
          block.size_bytes();
      if (!block.owner() && block.released() && block.lifetime() == kOffload) {
        expected.backup_bytes += 8;
      }
      ++expected.block_count;
    }
  }
  EXPECT_GT(expected.imported.all_bytes(), 0);
  EXPECT_GT(expected.backup_bytes, 0);
  EXPECT_EQ(ledger_->totals(), expected);
  EXPECT_EQ(shared.importers().size(), kThreads * kSteps);
}

// Random calls, after each of which the ledger must agree with a plain model of it.
class LedgerModelTest : public LedgerTest {
 protected:
  static constexpr size_t kWatchedBytes = 64;  // Of each block's start.

  struct Model {
    Block block;
    const std::byte* address = nullptr;
    size_t size_bytes = 0;  // 0 for an empty place.
    Lifetime lifetime = kPersistent;
    bool imported = false;
    // Shared by the blocks that map the same memory. Null while released.
    std::shared_ptr<Bytes> contents = nullptr;
    Bytes after_restore = {};
    size_t backup_bytes = 0;
    std::vector<int> importers = {};

    bool exportable() const { return contents != nullptr && !imported; }
  };

  size_t Below(size_t limit) { return random_() % limit; }

  // Now and then without memory, except on a real GPU. Returns whether there was some.
  bool Attempt(absl::FunctionRef<absl::Status()> take) {
    if (GetParam() == "gpu" || Below(4) != 0) {
      const absl::Status status = take();
      EXPECT_OK(status);
      return status.ok();
    }
    absl::Status status;
    Starve([&] { status = take(); });
    EXPECT_THAT(status, IsError(StatusCode::kResourceExhausted, "already holds"));
    return false;
  }

  void Allocate(Model& model) {
    const size_t units = 1 + Below(2);
    Model made = {.block = {},
                  .size_bytes = units * unit_,
                  .lifetime = kLifetimes[Below(3)],
                  .contents = std::make_shared<Bytes>(kWatchedBytes)};
    const bool taken = Attempt([&]() -> absl::Status {
      ASSIGN_OR_RETURN(made.block,
                       ledger_->Allocate(made.size_bytes - Below(unit_), kind_, made.lifetime));
      return absl::OkStatus();
    });
    made.address = made.block.data();
    if (taken) model = std::move(made);
  }

  void Import(Model& model, const Model& from) {
    ASSERT_EQ(from.block.Export().ok(), from.exportable());
    if (!from.exportable()) return;
    const Lifetime lifetime = kLifetimes[Below(3)];
    model = {.block = ImportOf(from.block, lifetime),
             .size_bytes = from.size_bytes,
             .lifetime = lifetime,
             .imported = true,
             .contents = from.contents};
    model.address = model.block.data();
  }

  void Note(Model& model) {
    const int rank = static_cast<int>(Below(3));
    const bool allowed = model.lifetime != kPersistent && !model.imported &&
                         std::ranges::count(model.importers, rank) == 0;
    EXPECT_EQ(model.block.NoteExport(rank).code(),
              allowed ? StatusCode::kOk : StatusCode::kInternal);
    if (allowed) model.importers.push_back(rank);
  }

  void Write(Model& model) {
    if (model.contents == nullptr) return;
    *model.contents = Pattern(static_cast<int>(Below(250)), kWatchedBytes);
    ASSERT_OK(device_->Write(model.block.data(), *model.contents));
  }

  void Release(Model& model) {
    const bool everything = Below(4) == 0;
    std::vector<Extent> kept(everything ? 1 : Below(4), {0, model.size_bytes});
    if (!everything) {
      for (Extent& extent : kept) extent = {Below(kWatchedBytes), Below(kWatchedBytes / 2)};
    }
    ASSERT_OK(everything ? model.block.Release() : model.block.Release(kept));
    if (model.lifetime == kPersistent || model.contents == nullptr) return;
    if (model.lifetime == kScratch || model.imported) kept.clear();
    model.after_restore = Bytes(kWatchedBytes);
    for (const auto [offset, size_bytes] : kept) {
      model.backup_bytes += size_bytes;
      for (size_t i = offset; i < std::min(offset + size_bytes, kWatchedBytes); ++i) {
        model.after_restore[i] = (*model.contents)[i];
      }
    }
    model.contents = nullptr;
  }

  void Restore(Model& model, const Model& from) {
    if (model.size_bytes == 0 || model.contents != nullptr) {
      ASSERT_OK(model.block.Restore());
    } else if (!model.imported) {
      if (!Attempt([&] { return model.block.Restore(); })) return;
      model.contents = std::make_shared<Bytes>(model.after_restore);
      model.backup_bytes = 0;
    } else if (from.exportable()) {
      ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, from.block.Export());
      const bool fits = from.size_bytes == model.size_bytes;
      ASSERT_EQ(model.block.Restore(&handle).ok(), fits);
      if (fits) model.contents = from.contents;
    }
  }

  void Compare(std::span<const Model> models) {
    Totals totals;
    Holdings holdings;
    for (const Model& model : models) {
      ASSERT_EQ(model.block.data(), model.address);
      ASSERT_EQ(model.block.importers(), model.importers);
      if (model.size_bytes == 0) continue;
      ASSERT_EQ(model.block.released(), model.contents == nullptr);
      if (model.contents != nullptr) ASSERT_TRUE(Holds(*device_, model.address, *model.contents));
      Field(model.imported ? totals.imported : totals.own, model.lifetime) += model.size_bytes;
      totals.backup_bytes += model.backup_bytes;
      ++totals.block_count;
      if (model.exportable()) {
        holdings = {holdings.block_count + 1, holdings.bytes + model.size_bytes};
      }
    }
    ASSERT_EQ(ledger_->totals(), totals);
    ASSERT_EQ(held(), holdings);
  }

  std::mt19937 random_{20'260'104};
};

TEST_P(LedgerModelTest, AgreesAfterEveryCall) {
  const ptrdiff_t descriptors = OpenDescriptors();
  const size_t free_bytes = fake_ != nullptr ? FreeBytes() : 0;
  std::vector<Model> models(6);
  const int steps = driver_ == nullptr ? 10'000 : 1'000;  // A GPU's blocks are far larger.
  for (int step = 0; step < steps && !HasFailure(); ++step) {
    Model& model = models[Below(models.size())];
    const Model& other = models[Below(models.size())];
    const size_t action = Below(16);
    SCOPED_TRACE(absl::StrCat("step ", step, ", action ", action));
    if (action < 1) {
      model = {};
    } else if (action < 3) {
      Allocate(model);
    } else if (action < 4) {
      Import(model, other);
    } else if (action < 6) {
      Note(model);
    } else if (action < 10) {
      Write(model);
    } else if (action < 12) {
      Release(model);
    } else {
      Restore(model, other);
    }
    Compare(models);
  }
  models.clear();
  if (GetParam() != "gpu") EXPECT_EQ(OpenDescriptors(), descriptors);
  if (fake_ != nullptr) EXPECT_EQ(FreeBytes(), free_bytes);
}

using GpuLedgerTest = LedgerTest;

TEST_P(GpuLedgerTest, WhatCannotBeReleasedIsPersistent) {
  Block ipc = Made(ledger_->Allocate(1, MemoryKind::kIpc, kScratch));
  Block unshared = Made(ledger_->Allocate(512, MemoryKind::kPrivate, kOffload));
  Block pinned = Made(ledger_->Allocate(1, MemoryKind::kHost, kScratch));
  Block imported = ImportOf(ipc, kScratch);
  const Block lent = New(kScratch, unit_);
  ASSERT_OK_AND_ASSIGN(const auto loan, device_->Lend({lent.data(), 1}));
  ASSERT_OK_AND_ASSIGN(const auto handles, ExportAll(*loan));
  Block borrowed = Made(ledger_->Borrow(handles, kOwner));
  EXPECT_EQ(borrowed.owner(), kOwner);
  for (Block* block : {&ipc, &unshared, &pinned, &imported, &borrowed}) {
    EXPECT_EQ(block->lifetime(), kPersistent);
    ASSERT_OK(block->Release());
    EXPECT_FALSE(block->released());
    EXPECT_TRUE(Holds(*device_, block->data(), Bytes(512)));
  }
  EXPECT_EQ(ledger_->totals(), (Totals{.own = {2 * kMiB + 512, unit_},
                                       .imported = {2 * kMiB + unit_},
                                       .host_bytes = PageBytes(),
                                       .block_count = 6}));
  EXPECT_EQ(held(), (Holdings{3, 2 * kMiB + 512 + unit_}));
  EXPECT_EQ(HoldingsOn(Backend::kCpu, 0), (Holdings{1, PageBytes()}));
}

TEST_P(GpuLedgerTest, TheDriverGetsTheMemoryBackOnceImportersHaveReleasedIt) {
  constexpr size_t kSize = 64 * kMiB;
  // A real driver also takes and frees memory of its own, such as page tables.
  const size_t slack = fake_ != nullptr ? 0 : 8 * kMiB;
  Block own = New(kScratch, kSize);
  Block imported = ImportOf(own, kScratch);
  const size_t free_bytes = FreeBytes();
  ASSERT_OK(own.Release());
  EXPECT_LE(FreeBytes(), free_bytes + slack);
  ASSERT_OK(imported.Release());
  EXPECT_GE(FreeBytes() + slack, free_bytes + kSize);
  ASSERT_OK(own.Restore());
  EXPECT_LE(FreeBytes(), free_bytes + slack);
}

// The ledger does not tell the vendors apart.
RCCL_TEST_ON(LedgerTest, "cpu", "fake_cuda", "gpu");
RCCL_TEST_ON(LedgerModelTest, "cpu", "fake_cuda", "gpu");
RCCL_TEST_ON(GpuLedgerTest, "fake_cuda", "gpu");

TEST(FakeLedgerTest, AnIpcBlockIsFreedOnlyWhenOtherProcessesLetGo) {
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

TEST(CpuLedgerTest, AnEmptyBlockHasNothing) {
  Block block;
  EXPECT_EQ(block.data(), nullptr);
  EXPECT_EQ(block.size_bytes(), 0);
  EXPECT_THAT(block.Export(), IsError(StatusCode::kFailedPrecondition, "empty"));
  EXPECT_EQ(block.NoteExport(1).code(), StatusCode::kInternal);
}

TEST(CpuLedgerTest, ABackupThatFindsNoMemoryLosesNothing) {
  const auto ledger = Ledger::Create(MakeCpuDevice());
  ASSERT_OK_AND_ASSIGN(Block block, ledger->Allocate(256 * kMiB, MemoryKind::kHost, kOffload));
  *block.data() = std::byte{7};
  const Totals totals = ledger->totals();
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_AS, &before), 0);
  const rlimit tight = {AddressSpaceBytes() + 64 * kMiB, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  const absl::Status status = block.Release();
  ASSERT_EQ(setrlimit(RLIMIT_AS, &before), 0);
  EXPECT_THAT(status, IsError(StatusCode::kResourceExhausted, "268435456 bytes"));
  ASSERT_FALSE(block.released());
  EXPECT_EQ(*block.data(), std::byte{7});
  EXPECT_EQ(ledger->totals(), totals);
}

TEST(HoldingsDeathTest, AChildStartsWithNothingWhateverItDestroys) {
  auto inherited = std::make_unique<Holding>(Backend::kHip, 255, 100);
  EXPECT_EQ(HoldingsOn(Backend::kHip, 255), (Holdings{1, 100}));
  EXPECT_EQ(HoldingsOn(Backend::kCuda, 255), Holdings());
  const Holding uncounted(Backend::kHip, 256, 100);
  EXPECT_EQ(HoldingsOn(Backend::kHip, 256), Holdings());
  const auto in_child = [&] {
    const Holding own(Backend::kHip, 255, 5);
    inherited.reset();
    _exit(HoldingsOn(Backend::kHip, 255) == Holdings{1, 5} ? 0 : 1);
  };
  EXPECT_EXIT(in_child(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace rccl
