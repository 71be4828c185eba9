#include "memmgr/user_memory.h"

#include <unistd.h>

#include <thread>
#include <vector>

#include "base/cpu_device.h"
#include "base/device_fixture.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/scopes.h"
#include "memmgr/holdings.h"

namespace rccl {
namespace {

using absl::StatusCode;

class UserMemoryTest : public DeviceFixture {
 protected:
  void TearDown() override {
    if (device_ != nullptr) EXPECT_EQ(held(), Holdings());
  }

  Holdings held() const { return HoldingsOn(device_->backend(), 0); }
};

TEST_P(UserMemoryTest, IsAlignedCountedAndFreedOnce) {
  for (const bool virtual_memory : {true, false}) {
    ASSERT_OK_AND_ASSIGN(std::byte * first, AllocateUserMemory(driver_, 1, virtual_memory));
    ASSERT_OK_AND_ASSIGN(std::byte * second, AllocateUserMemory(driver_, kBytes, virtual_memory));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(first) % 4096, 0);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(second) % 4096, 0);
    EXPECT_EQ(held().block_count, 2);
    ASSERT_OK(device_->Write(second, Pattern(1)));
    EXPECT_OK(FreeUserMemory(first));
    for (void* wrong : std::initializer_list<void*>{first, second + 1, nullptr, this}) {
      EXPECT_THAT(FreeUserMemory(wrong), IsError(StatusCode::kInvalidArgument, "not memory that"));
    }
    EXPECT_TRUE(Holds(*device_, second, Pattern(1)));
    std::thread([&] { EXPECT_OK(FreeUserMemory(second)); }).join();
  }
}

TEST_P(UserMemoryTest, RefusesImpossibleSizes) {
  for (const bool virtual_memory : {true, false}) {
    EXPECT_THAT(AllocateUserMemory(driver_, 0, virtual_memory),
                IsError(StatusCode::kInvalidArgument, "empty"));
    for (const size_t size_bytes : {(size_t{1} << 45) + 1, SIZE_MAX}) {
      EXPECT_THAT(AllocateUserMemory(driver_, size_bytes, virtual_memory),
                  IsError(StatusCode::kResourceExhausted, std::to_string(size_bytes) + " bytes"));
    }
  }
}

TEST_P(UserMemoryTest, IsLentToThisProcessAndAnother) {
  if (const std::vector<MemoryHandle> handles = InheritedHandles(); !handles.empty()) {
    ASSERT_OK_AND_ASSIGN(const auto borrowed, device_->Borrow(handles));
    EXPECT_TRUE(Holds(*device_, *borrowed, Pattern(1)));
    ASSERT_OK(device_->Write(borrowed->data(), Pattern(2)));
    return;
  }
  for (const bool virtual_memory : {true, false}) {
    ASSERT_OK_AND_ASSIGN(std::byte * data, AllocateUserMemory(driver_, kBytes, virtual_memory));
    ASSERT_OK_AND_ASSIGN(const auto loan, LendUserMemory(*device_, {data + 5000, 3}, nullptr));
    EXPECT_EQ(loan->range().data(), data);
    EXPECT_EQ(loan->range().size(), held().bytes);
    EXPECT_THAT(loan->Export(1), IsError(StatusCode::kInvalidArgument, "no such piece"));
    ASSERT_OK_AND_ASSIGN(const auto handles, ExportAll(*loan));
    ASSERT_OK_AND_ASSIGN(auto borrowed, device_->Borrow(handles));
    const MemoryKind on_gpu =
        virtual_memory && has_virtual_memory() ? MemoryKind::kVirtual : MemoryKind::kIpc;
    EXPECT_EQ(borrowed->kind(), driver_ == nullptr ? MemoryKind::kHost : on_gpu);
    ASSERT_OK(device_->Write(borrowed->data(), Pattern(1)));
    EXPECT_TRUE(RunAsImporter(handles));
    EXPECT_TRUE(Holds(*device_, data, Pattern(2)));
    borrowed.reset();
    EXPECT_OK(FreeUserMemory(data));
  }
}

TEST_P(UserMemoryTest, FreeingTellsLivingLoansFirstAndEndsThemForGood) {
  for (const bool virtual_memory : {true, false}) {
    ASSERT_OK_AND_ASSIGN(std::byte * data, AllocateUserMemory(driver_, kBytes, virtual_memory));
    ASSERT_OK_AND_ASSIGN(std::byte * other, AllocateUserMemory(driver_, kBytes, virtual_memory));
    const std::span<const std::byte> range(data, kBytes);
    ASSERT_OK(device_->Write(data, Pattern(1)));
    std::string calls;
    ASSERT_OK_AND_ASSIGN(const auto loan, LendUserMemory(*device_, range.last(1), [&] {
                           calls += Holds(*device_, data, Pattern(1)) ? "kept," : "too late,";
                         }));
    ASSERT_OK(LendUserMemory(*device_, range, [&] { calls += "dropped,"; }));
    ASSERT_OK_AND_ASSIGN(const auto others,
                         LendUserMemory(*device_, {other, 1}, [&] { calls += "other,"; }));
    // No lock is held: a call may end its own loan, and free more.
    std::unique_ptr<Loan> ending;
    ASSERT_OK_AND_ASSIGN(ending, LendUserMemory(*device_, range, [&] {
                           ending.reset();
                           calls += "ending,";
                           EXPECT_OK(FreeUserMemory(other));
                         }));
    EXPECT_TRUE(loan->Current(range));
    EXPECT_FALSE(loan->Current({data + 1, loan->range().size()}));

    ASSERT_OK(FreeUserMemory(data));
    EXPECT_EQ(calls, "kept,ending,other,");
    EXPECT_FALSE(loan->Current(range));
    ASSERT_OK_AND_ASSIGN(std::byte * again, AllocateUserMemory(driver_, kBytes, virtual_memory));
    if (fake_ != nullptr) EXPECT_EQ(again, data);
    EXPECT_FALSE(loan->Current(range));
    EXPECT_FALSE(others->Current({other, 1}));
    EXPECT_THAT(loan->Export(0), IsError(StatusCode::kFailedPrecondition, "freed"));
    ASSERT_OK(FreeUserMemory(again));
    EXPECT_EQ(calls, "kept,ending,other,");
  }
}

TEST_P(UserMemoryTest, OnlyWholeAllocationsOfTheDeviceAreLent) {
  const Bytes heap(100);
  EXPECT_EQ(LendUserMemory(*device_, heap, nullptr).status().code(), StatusCode::kUnimplemented);
  ASSERT_OK_AND_ASSIGN(std::byte * data, AllocateUserMemory(driver_, 2 * kMiB, false));
  EXPECT_THAT(LendUserMemory(*device_, {data + 1, 2 * kMiB}, nullptr),
              IsError(StatusCode::kUnimplemented, "past the end"));
  EXPECT_THAT(LendUserMemory(*device_, {data, size_t{0}}, nullptr),
              IsError(StatusCode::kInvalidArgument, "empty"));
  EXPECT_EQ(LendUserMemory(*MakeCpuDevice(), {data, 1}, nullptr).ok(), driver_ == nullptr);
  ASSERT_OK(FreeUserMemory(data));
  EXPECT_EQ(LendUserMemory(*device_, {data, 1}, nullptr).status().code(),
            StatusCode::kUnimplemented);
}

TEST_P(UserMemoryTest, ThreadsLeaveNothingBehindThoughTheirLoansLive) {
  std::vector<std::unique_ptr<Loan>> loans(4);
  const auto churn = [&](int index) {
    for (int step = 0; step < 20; ++step) {
      ASSERT_OK_AND_ASSIGN(std::byte * data, AllocateUserMemory(driver_, kBytes, step % 2 == 0));
      int calls = 0;
      ASSERT_OK_AND_ASSIGN(loans[index], LendUserMemory(*device_, {data, 1}, [&] { ++calls; }));
      ASSERT_OK(FreeUserMemory(data));
      EXPECT_EQ(calls, 1);
    }
  };
  churn(0);  // A runtime opens descriptors of its own at first use.
  loans[0].reset();
  const ptrdiff_t descriptors = OpenDescriptors();
  std::thread threads[] = {std::thread(churn, 1), std::thread(churn, 2), std::thread(churn, 3)};
  for (std::thread& thread : threads) thread.join();
  EXPECT_LE(OpenDescriptors(), descriptors);
}

RCCL_TEST_ON_EVERY_DEVICE(UserMemoryTest);

TEST(FakeUserMemoryTest, TheCurrentDeviceIsOpenedOnceAndClosedWithItsLastBlock) {
  const auto driver = gpu::fake::MakeFakeDriver({.virtual_memory = false});
  const auto count_retains = [&] {
    int count = 0;
    while (driver->ReleaseContext(3).ok()) ++count;
    for (int i = 0; i < count; ++i) EXPECT_OK(driver->RetainContext(3));
    return count;
  };
  ASSERT_OK_AND_ASSIGN(gpu::Context context, driver->RetainContext(3));
  const gpu::ContextScope scope(*driver, context);
  ASSERT_OK_AND_ASSIGN(std::byte * first, AllocateUserMemory(driver.get(), 1, true));
  ASSERT_OK_AND_ASSIGN(std::byte * second, AllocateUserMemory(driver.get(), 1, true));
  EXPECT_EQ(HoldingsOn(Backend::kCuda, 3), (Holdings{2, 4 * kMiB}));
  EXPECT_EQ(count_retains(), 2);
  ASSERT_OK(FreeUserMemory(first));
  ASSERT_OK(FreeUserMemory(second));
  EXPECT_EQ(count_retains(), 1);
  gpu::fake::FailAllocations(*driver, true);
  EXPECT_THAT(AllocateUserMemory(driver.get(), 17, true),
              IsError(StatusCode::kResourceExhausted, "17 bytes"));
  EXPECT_EQ(count_retains(), 1);
}

TEST(UserMemoryDeathTest, AChildStartsWithNone) {
  const auto device = MakeCpuDevice();
  ASSERT_OK_AND_ASSIGN(std::byte * parents, AllocateUserMemory(nullptr, 1, false));
  ASSERT_OK_AND_ASSIGN(const auto loan, LendUserMemory(*device, {parents, 1}, nullptr));
  const auto in_child = [&] {
    const absl::StatusOr<std::byte*> own = AllocateUserMemory(nullptr, 1, false);
    const bool right = !FreeUserMemory(parents).ok() && !loan->Current({parents, 1}) &&
                       !loan->Export(0).ok() && own.ok() && FreeUserMemory(*own).ok();
    _exit(right ? 0 : 1);
  };
  EXPECT_EXIT(in_child(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(loan->Current({parents, 1}));
  EXPECT_OK(FreeUserMemory(parents));
}

}  // namespace
}  // namespace rccl
