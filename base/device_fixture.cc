#include "base/device_fixture.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/cpu_device.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/gpu_device.h"
#include "base/gpu/scopes.h"
#include "base/gpu/select_driver.h"

namespace rccl {
namespace {

constexpr char kHandlesVariable[] = "DEVICE_TEST_HANDLES";
constexpr int kFirstInheritedFd = 500;
constexpr size_t kDescriptionBytes = sizeof(MemoryHandle::Description);

}  // namespace

Bytes Pattern(int seed, size_t size_bytes) {
  Bytes bytes(size_bytes);
  for (size_t i = 0; i < size_bytes; ++i) bytes[i] = static_cast<std::byte>(i % 251 + seed);
  return bytes;
}

bool Holds(Device& device, const std::byte* address, const Bytes& expected) {
  Bytes found(expected.size(), std::byte{0xee});
  EXPECT_OK(device.Read(found, address));
  return found == expected;
}

ptrdiff_t OpenDescriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

absl::StatusOr<std::vector<MemoryHandle>> ExportAll(const Loan& loan) {
  std::vector<MemoryHandle> handles(loan.piece_count());
  for (size_t piece = 0; piece < handles.size(); ++piece) {
    ASSIGN_OR_RETURN(handles[piece], loan.Export(piece));
  }
  return handles;
}

bool RunAsImporter(std::span<const MemoryHandle> handles) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  std::string descriptions;
  int next_fd = kFirstInheritedFd;
  for (const MemoryHandle& handle : handles) {
    descriptions.append(reinterpret_cast<const char*>(&handle.description), kDescriptionBytes);
    if (handle.fd.valid()) posix_spawn_file_actions_adddup2(&actions, handle.fd.get(), next_fd);
    ++next_fd;
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  std::string program = "/proc/self/exe";
  std::string filter = absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name());
  std::string variable = absl::StrCat(kHandlesVariable, "=", absl::Base64Escape(descriptions));
  std::vector<char*> environment = {variable.data()};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const auto is_for_the_runner = [&](const char* prefix) {
      return absl::StartsWith(*entry, prefix);
    };
    if (std::ranges::none_of(std::array{"GTEST_", "TEST_", "XML_"}, is_for_the_runner)) {
      environment.push_back(*entry);
    }
  }
  environment.push_back(nullptr);
  char* arguments[] = {program.data(), filter.data(), nullptr};
  pid_t child = 0;
  const int error =
      posix_spawn(&child, program.c_str(), &actions, nullptr, arguments, environment.data());
  posix_spawn_file_actions_destroy(&actions);
  int status = -1;
  return error == 0 && waitpid(child, &status, 0) == child && status == 0;
}

std::vector<MemoryHandle> InheritedHandles() {
  const char* text = std::getenv(kHandlesVariable);
  if (text == nullptr) return {};
  std::string bytes;
  // Going on with no handles would start one more program, and so on.
  if (!absl::Base64Unescape(text, &bytes) || bytes.size() < kDescriptionBytes) std::abort();
  std::vector<MemoryHandle> handles(bytes.size() / kDescriptionBytes);
  for (size_t i = 0; i < handles.size(); ++i) {
    std::memcpy(static_cast<void*>(&handles[i].description), &bytes[i * kDescriptionBytes],
                kDescriptionBytes);
    handles[i].fd = UniqueFd(fcntl(kFirstInheritedFd + static_cast<int>(i), F_DUPFD_CLOEXEC, 0));
  }
  return handles;
}

void DeviceFixture::SetUp() {
  if (GetParam() == "gpu") {
    ASSERT_OK_AND_ASSIGN(driver_, gpu::SelectDriver(std::nullopt));
    if (driver_ == nullptr) GTEST_SKIP() << "this machine has no GPU";
    // Making a context anew for each test would take seconds.
    ASSERT_OK(driver_->RetainContext(0));
  } else if (GetParam() != "cpu") {
    fake_ = gpu::fake::MakeFakeDriver(
        {.backend = GetParam() == "fake_hip" ? Backend::kHip : Backend::kCuda});
    driver_ = fake_.get();
  }
  ASSERT_OK_AND_ASSIGN(device_, Open(0));
  shared_kinds_ = {MemoryKind::kHost};
  if (driver_ != nullptr) shared_kinds_.push_back(MemoryKind::kIpc);
  // Only a real GPU may lack virtual memory.
  if (driver_ != nullptr &&
      (fake_ || !absl::IsUnimplemented(device_->Allocate(1, MemoryKind::kVirtual).status()))) {
    shared_kinds_.push_back(MemoryKind::kVirtual);
  }
  kinds_ = shared_kinds_;
  if (driver_ != nullptr) kinds_.push_back(MemoryKind::kPrivate);
}

absl::StatusOr<std::shared_ptr<Device>> DeviceFixture::Open(int ordinal) {
  if (driver_ == nullptr) return MakeCpuDevice();
  return gpu::GpuDevice::Open(*driver_, ordinal);
}

std::vector<int> DeviceFixture::Importers() {
  if (driver_ == nullptr || driver_->DeviceCount().value_or(0) < 2) return {0};
  if (!driver_->CanAccessPeer(1, 0).value_or(false)) return {0};
  return {0, 1};
}

void DeviceFixture::Starve(absl::FunctionRef<void()> action) {
  if (fake_ != nullptr) {
    gpu::fake::FailAllocations(*fake_, true);
    action();
    gpu::fake::FailAllocations(*fake_, false);
    return;
  }
  // No file may grow meanwhile, the test's log included: so `action` must print nothing.
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit nothing = {0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &nothing), 0);
  action();
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &before), 0);
}

size_t DeviceFixture::FreeBytes() {
  const gpu::ContextScope scope(*driver_, static_cast<gpu::GpuDevice&>(*device_).context());
  const absl::StatusOr<size_t> free_bytes = driver_->FreeBytes();
  EXPECT_OK(free_bytes);
  return free_bytes.value_or(0);
}

}  // namespace rccl
