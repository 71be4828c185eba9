// The contract of Device, for the CPU, the fake GPU and a real GPU.
#include "base/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/cpu_device.h"
#include "base/device_fixture.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/gpu_device.h"
#include "base/gpu/owned.h"
#include "base/gpu/scopes.h"
#include "base/mapping.h"
#include "base/status_matchers.h"

namespace rccl {
namespace {

using absl::StatusCode;

using DeviceTest = DeviceFixture;

TEST_P(DeviceTest, BlocksAreZeroedAndHoldWhatIsWritten) {
  for (const MemoryKind kind : kinds_) {
    SCOPED_TRACE(Name(kind));
    for (int reuse = 0; reuse < 2; ++reuse) {
      ASSERT_OK_AND_ASSIGN(const auto memory, device_->Allocate(kBytes, kind));
      EXPECT_EQ(memory->kind(), kind);
      ASSERT_GE(memory->size_bytes(), kBytes);
      EXPECT_TRUE(Holds(*device_, *memory, Bytes(memory->size_bytes())));
      ASSERT_OK(device_->Write(memory->data(), Pattern(1)));
      ASSERT_OK(device_->Write(memory->data(), {}));
      EXPECT_TRUE(Holds(*device_, *memory, Pattern(1)));
      ASSERT_EQ(memory->host_data() != nullptr, kind == MemoryKind::kHost);
      if (kind == MemoryKind::kHost) {
        EXPECT_TRUE(Bytes(memory->host_data(), memory->host_data() + kBytes) == Pattern(1));
      }
    }
  }
}

TEST_P(DeviceTest, RefusesImpossibleSizes) {
  for (const MemoryKind kind : kinds_) {
    EXPECT_THAT(device_->Allocate(0, kind), IsError(StatusCode::kInvalidArgument, "empty"));
    for (const size_t size_bytes : {size_t{1} << 45, SIZE_MAX}) {
      EXPECT_THAT(device_->Allocate(size_bytes, kind),
                  IsError(StatusCode::kResourceExhausted, absl::StrCat(size_bytes, " bytes")));
    }
    EXPECT_OK(device_->Allocate(1, kind));
  }
}

TEST_P(DeviceTest, AnImportInThisProcessSharesTheBlockAndOutlivesItsOwner) {
  for (const MemoryKind kind : shared_kinds_) {
    for (const int ordinal : Importers()) {
      SCOPED_TRACE(absl::StrCat(Name(kind), " on ", ordinal));
      ASSERT_OK_AND_ASSIGN(auto owner, Open(0));
      ASSERT_OK_AND_ASSIGN(auto own, owner->Allocate(kBytes, kind));
      ASSERT_OK(owner->Write(own->data(), Pattern(1)));
      ASSERT_OK_AND_ASSIGN(MemoryHandle handle, own->Export());
      ASSERT_OK_AND_ASSIGN(const auto peer, Open(ordinal));
      ASSERT_OK_AND_ASSIGN(const auto imported, peer->Import(handle));
      EXPECT_OK(peer->Import(handle));  // Dropping a second import leaves the first.
      handle = {};
      EXPECT_EQ(imported->size_bytes(), own->size_bytes());
      EXPECT_EQ(imported->kind(), kind);
      EXPECT_EQ(peer->identity().uuid == owner->identity().uuid, ordinal == 0);
      EXPECT_THAT(imported->Export(), IsError(StatusCode::kFailedPrecondition, "imported"));
      EXPECT_TRUE(Holds(*peer, *imported, Pattern(1)));
      ASSERT_OK(peer->Write(imported->data(), Pattern(2)));
      EXPECT_TRUE(Holds(*owner, *own, Pattern(2)));
      owner.reset();
      std::thread([&] { own.reset(); }).join();
      EXPECT_TRUE(Holds(*peer, *imported, Pattern(2)));
    }
  }
}

TEST_P(DeviceTest, AnImportInAnotherProcessSharesTheBlock) {
  if (std::vector<MemoryHandle> handles = InheritedHandles(); !handles.empty()) {
    MemoryHandle& handle = handles.front();
    ASSERT_OK_AND_ASSIGN(const auto peer, Open(Importers().back()));
    ASSERT_OK_AND_ASSIGN(const auto imported, peer->Import(handle));
    EXPECT_OK(peer->Import(handle));  // As a second rank of this process would.
    EXPECT_TRUE(Holds(*peer, *imported, Pattern(1)));
    ASSERT_OK(peer->Write(imported->data(), Pattern(2)));
    handle.description.size_bytes += 1024 * kMiB;
    EXPECT_FALSE(peer->Import(handle).ok());
    if (imported->kind() == MemoryKind::kIpc) {
      // The owner could not end its lease now.
      EXPECT_EQ(fcntl(handle.fd.get(), F_ADD_SEALS, F_SEAL_WRITE), -1);
    }
    return;
  }
  for (const MemoryKind kind : shared_kinds_) {
    SCOPED_TRACE(Name(kind));
    ASSERT_OK_AND_ASSIGN(const auto own, device_->Allocate(kBytes, kind));
    ASSERT_OK(device_->Write(own->data(), Pattern(1)));
    ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
    EXPECT_TRUE(handle.fd.valid());
    ASSERT_TRUE(RunAsImporter({&handle, 1}));
    EXPECT_TRUE(Holds(*device_, *own, Pattern(2)));
    EXPECT_TRUE(own->Retire());
  }
}

TEST_P(DeviceTest, RefusesDamagedHandles) {
  for (const MemoryKind kind : shared_kinds_) {
    SCOPED_TRACE(Name(kind));
    ASSERT_OK_AND_ASSIGN(const auto own, device_->Allocate(kBytes, kind));
    ASSERT_OK_AND_ASSIGN(MemoryHandle handle, own->Export());
    const size_t size_bytes = own->size_bytes();
    for (const size_t wrong : {size_t{0}, size_bytes - 1, size_bytes * 2, SIZE_MAX}) {
      handle.description.size_bytes = wrong;
      EXPECT_FALSE(device_->Import(handle).ok()) << wrong;
    }
    handle.description.size_bytes = size_bytes;
    EXPECT_OK(device_->Import(handle));
    std::memset(&handle.description.kind, 77, 1);
    EXPECT_THAT(device_->Import(handle), IsError(StatusCode::kInvalidArgument, "no such kind"));
    handle.description.kind = MemoryKind::kPrivate;
    EXPECT_FALSE(device_->Import(handle).ok());

    handle = {{.size_bytes = size_bytes, .kind = kind}, UniqueFd()};
    EXPECT_THAT(device_->Import(handle), IsError(StatusCode::kInvalidArgument, "importing"));
    handle.fd = UniqueFd(open("/dev/null", O_RDWR | O_CLOEXEC));
    EXPECT_FALSE(device_->Import(handle).ok());
  }
}

TEST_P(DeviceTest, ThreadsShareADeviceAndLeaveNoDescriptor) {
  const auto use = [&](int seed) {
    for (const MemoryKind kind : shared_kinds_) {
      ASSERT_OK_AND_ASSIGN(const auto own, device_->Allocate(kBytes, kind));
      ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
      ASSERT_OK_AND_ASSIGN(const auto imported, device_->Import(handle));
      ASSERT_OK(device_->Write(own->data(), Pattern(seed)));
      EXPECT_TRUE(Holds(*device_, *imported, Pattern(seed)));
    }
  };
  use(0);  // A runtime opens descriptors of its own at first use.
  const auto before = OpenDescriptors();
  std::thread threads[] = {std::thread(use, 1), std::thread(use, 2), std::thread(use, 3)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_LE(OpenDescriptors(), before);
}

TEST_P(DeviceTest, AReleasedBlockComesBackZeroedAtItsAddress) {
  for (const MemoryKind kind : kinds_) {
    SCOPED_TRACE(Name(kind));
    ASSERT_OK_AND_ASSIGN(const auto own, device_->Allocate(kBytes, kind));
    EXPECT_THAT(own->Restore(nullptr), IsError(StatusCode::kFailedPrecondition, "released"));
    ASSERT_EQ(own->releasable(), driver_ == nullptr || kind == MemoryKind::kVirtual);
    if (!own->releasable()) continue;
    ASSERT_OK_AND_ASSIGN(MemoryHandle handle, own->Export());
    ASSERT_OK_AND_ASSIGN(const auto imported, device_->Import(handle));
    const std::array addresses = {own->data(), imported->data()};
    for (int round = 1; round < 3; ++round) {
      ASSERT_OK(device_->Write(own->data(), Pattern(round)));
      EXPECT_TRUE(Holds(*device_, *imported, Pattern(round)));
      std::thread([&] { own->Release(); }).join();
      EXPECT_TRUE(Holds(*device_, *imported, Pattern(round)));
      imported->Release();
      EXPECT_THAT(own->Export(), IsError(StatusCode::kFailedPrecondition, "released"));
      EXPECT_THAT(own->Restore(&handle), IsError(StatusCode::kInvalidArgument, "handle"));
      ASSERT_OK(own->Restore(nullptr));
      EXPECT_TRUE(Holds(*device_, *own, Bytes(own->size_bytes())));

      ASSERT_OK_AND_ASSIGN(handle, own->Export());
      EXPECT_THAT(imported->Restore(nullptr), IsError(StatusCode::kInvalidArgument, "handle"));
      MemoryHandle damaged = {handle.description, UniqueFd(open("/dev/null", O_RDWR | O_CLOEXEC))};
      EXPECT_FALSE(imported->Restore(&damaged).ok());
      damaged.description.size_bytes *= 2;
      EXPECT_THAT(imported->Restore(&damaged), IsError(StatusCode::kInvalidArgument, "size"));
      ASSERT_OK(imported->Restore(&handle));
      EXPECT_EQ((std::array{own->data(), imported->data()}), addresses);
    }
  }
}

using GpuDeviceTest = DeviceTest;

TEST_P(GpuDeviceTest, LeavesTheCurrentContextAndACaptureAlone) {
  ASSERT_OK_AND_ASSIGN(const auto callers, gpu::GpuDevice::Open(*driver_, Importers().back()));
  ASSERT_OK_AND_ASSIGN(const auto stream, gpu::OwnedStream::Create(*driver_, callers->context()));
  const gpu::ContextScope scope(*driver_, callers->context());
  ASSERT_OK(scope.status());
  ASSERT_OK(driver_->BeginCapture(stream.get()));
  for (const MemoryKind kind : shared_kinds_) {
    ASSERT_OK_AND_ASSIGN(const auto device, Open(0));
    ASSERT_OK_AND_ASSIGN(const auto own, device->Allocate(kBytes, kind));
    ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
    ASSERT_OK_AND_ASSIGN(const auto imported, device->Import(handle));
    ASSERT_OK(device->Write(own->data(), Pattern(1)));
    EXPECT_TRUE(Holds(*device, *imported, Pattern(1)));
  }
  EXPECT_EQ(driver_->SwapContext(callers->context()).value_or(nullptr), callers->context());
  ASSERT_OK_AND_ASSIGN(gpu::Graph graph, driver_->EndCapture(stream.get()));
  EXPECT_OK(driver_->DestroyGraph(graph));
}

TEST_P(GpuDeviceTest, RefusesWhatIsNotThere) {
  for (const int ordinal : {-1, driver_->DeviceCount().value_or(0)}) {
    EXPECT_THAT(Open(ordinal), IsError(StatusCode::kInvalidArgument, "there is no GPU"));
  }
  ASSERT_OK_AND_ASSIGN(auto memory, device_->Allocate(1, MemoryKind::kPrivate));
  EXPECT_THAT(memory->Export(), IsError(StatusCode::kFailedPrecondition, "private"));
  ASSERT_OK_AND_ASSIGN(memory, device_->Allocate(1, MemoryKind::kIpc));
  ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, memory->Export());
  ASSERT_OK_AND_ASSIGN(memory, device_->Allocate(1, MemoryKind::kIpc));
  EXPECT_THAT(device_->Import(handle), IsError(StatusCode::kUnavailable, "freed"));
}

TEST_P(GpuDeviceTest, AnOwnerHandsItsHandleOn) {
  ASSERT_OK_AND_ASSIGN(const auto device, gpu::GpuDevice::Open(*driver_, 0));
  gpu::OwnedEvent kept;
  EXPECT_EQ(kept.get(), nullptr);
  for (int replaced = 0; replaced < 2; ++replaced) {
    ASSERT_OK_AND_ASSIGN(kept, gpu::OwnedEvent::Create(*driver_, device->context()));
    const gpu::ContextScope scope(*driver_, device->context());
    EXPECT_TRUE(driver_->EventDone(kept.get()).value_or(false));
  }
}

TEST_P(GpuDeviceTest, OrdinaryVirtualMemoryIsSharedAsAnyOther) {
  if (!has_virtual_memory()) GTEST_SKIP() << "this GPU has no virtual memory";
  ASSERT_OK_AND_ASSIGN(const auto own, device_->Allocate(kBytes, MemoryKind::kOrdinaryVirtual));
  EXPECT_EQ(own->kind(), MemoryKind::kVirtual);
  EXPECT_TRUE(Holds(*device_, *own, Bytes(own->size_bytes())));
  ASSERT_OK(device_->Write(own->data(), Pattern(1)));
  ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
  ASSERT_OK_AND_ASSIGN(const auto imported, device_->Import(handle));
  EXPECT_TRUE(Holds(*device_, *imported, Pattern(1)));
}

RCCL_TEST_ON_EVERY_DEVICE(DeviceTest);
RCCL_TEST_ON_EVERY_GPU(GpuDeviceTest);

TEST(LimitedGpuTest, SaysWhatItLacksAndGetsItsMemoryBack) {
  const auto driver = gpu::fake::MakeFakeDriver(
      {.virtual_memory = false, .peer_access = false, .memory_bytes = 4 * kMiB});
  ASSERT_OK_AND_ASSIGN(const auto first, gpu::GpuDevice::Open(*driver, 0));
  ASSERT_OK_AND_ASSIGN(const auto second, gpu::GpuDevice::Open(*driver, 1));
  EXPECT_THAT(first->Allocate(1, MemoryKind::kVirtual),
              IsError(StatusCode::kUnimplemented, "virtual"));
  ASSERT_OK_AND_ASSIGN(auto own, first->Allocate(4 * kMiB, MemoryKind::kIpc));
  ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
  EXPECT_THAT(second->Import(handle), IsError(StatusCode::kUnimplemented, "GPU 1 cannot map"));
  ASSERT_OK_AND_ASSIGN(auto imported, first->Import(handle));
  own.reset();
  EXPECT_THAT(first->Allocate(3, MemoryKind::kIpc),
              IsError(StatusCode::kResourceExhausted, "3 bytes"));
  imported.reset();
  EXPECT_OK(first->Allocate(4 * kMiB, MemoryKind::kIpc));
}

// The bytes of an IPC handle that tell its process from others.
absl::StatusOr<std::string> ProcessToken() {
  const auto driver = gpu::fake::MakeFakeDriver();
  ASSIGN_OR_RETURN(const auto device, gpu::GpuDevice::Open(*driver, 0));
  ASSIGN_OR_RETURN(const auto own, device->Allocate(1, MemoryKind::kIpc));
  ASSIGN_OR_RETURN(const MemoryHandle handle, own->Export());
  return std::string(reinterpret_cast<const char*>(handle.description.detail.data()), 16);
}

TEST(ForkDeathTest, AChildDoesNotTakeItsParentsBlocksForItsOwn) {
  ASSERT_OK_AND_ASSIGN(const std::string parents, ProcessToken());
  EXPECT_EQ(ProcessToken().value_or(""), parents);
  EXPECT_EXIT(_exit(ProcessToken().value_or(parents) == parents ? 1 : 0),
              testing::ExitedWithCode(0), "");
}

TEST(CpuDeviceTest, TouchesNoPageAndHasOnlyHostMemory) {
  const auto device = MakeCpuDevice();
  ASSERT_OK_AND_ASSIGN(const auto own, device->Allocate(64 * kMiB, MemoryKind::kHost));
  ASSERT_OK_AND_ASSIGN(const MemoryHandle handle, own->Export());
  ASSERT_OK_AND_ASSIGN(const auto imported, device->Import(handle));
  struct stat file{};
  ASSERT_EQ(fstat(handle.fd.get(), &file), 0);
  EXPECT_EQ(file.st_blocks, 0);
  EXPECT_THAT(device->Allocate(1, MemoryKind::kIpc), IsError(StatusCode::kUnimplemented, "host"));
}

TEST(CpuDeviceDeathTest, AReleasedBlockFaultsAndItsAddressesGoWithIt) {
  const auto device = MakeCpuDevice();
  ASSERT_OK_AND_ASSIGN(auto own, device->Allocate(kMiB, MemoryKind::kHost));
  std::byte* address = own->data();
  own->Release();
  EXPECT_DEATH(*static_cast<volatile std::byte*>(address) = std::byte{1}, "");
  EXPECT_EQ(msync(address, kMiB, MS_ASYNC), 0);
  own.reset();
  EXPECT_EQ(msync(address, kMiB, MS_ASYNC), -1);
}

TEST(MappingTest, NoFileCanRaiseASignal) {
  ASSERT_OK_AND_ASSIGN(const UniqueFd sealed, CreateSealedMemfd("test", kMiB));
  EXPECT_NE(ftruncate(sealed.get(), 0), 0);
  const UniqueFd unsealed(memfd_create("test", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(unsealed.get(), kMiB), 0);
  EXPECT_THAT(Mapping::OfSealedMemfd(unsealed.get(), kMiB),
              IsError(StatusCode::kInvalidArgument, "not a sealed memfd"));

  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small = {kMiB, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const absl::Status status = CreateSealedMemfd("test", 2 * kMiB).status();
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
  EXPECT_THAT(status, IsError(StatusCode::kResourceExhausted, "ulimit -f"));
}

}  // namespace
}  // namespace rccl
