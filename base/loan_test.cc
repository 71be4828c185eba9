// The lending of an application's GPU memory, on the fake GPU and a real one.
#include <optional>
#include <thread>
#include <vector>

#include "base/cpu_device.h"
#include "base/device_fixture.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/gpu/fake/test_rig.h"
#include "base/gpu/gpu_device.h"

namespace rccl {
namespace {

using absl::StatusCode;
using gpu::fake::Must;
using gpu::fake::Rig;
using Range = std::span<const std::byte>;

// What an application with growing segments has: addresses on device 0, which is current, with
// physical memory of its own under each granule.
class Segment {
 public:
  Segment(gpu::Driver& driver, size_t granules)
      : driver_(driver),
        granule_bytes_(Must(driver.Granularity(0))),
        mapped_(granules),
        start_(Must(driver.ReserveAddresses(granules * granule_bytes_))) {
    for (size_t granule = 0; granule < granules; ++granule) Map(granule);
  }
  ~Segment() {
    for (size_t granule = 0; granule < mapped_.size(); ++granule) Unmap(granule);
    Must(driver_.FreeAddresses(start_, mapped_.size() * granule_bytes_));
  }

  std::byte* at(size_t granule) const {
    return static_cast<std::byte*>(start_) + granule * granule_bytes_;
  }
  Range granules(size_t first, size_t end) const { return {at(first), at(end)}; }

  void Map(size_t granule) {
    mapped_[granule] = Must(driver_.CreatePhysical(0, granule_bytes_, gpu::Coherence::kPrivate));
    Must(driver_.Map(at(granule), granule_bytes_, mapped_[granule]));
    Must(driver_.AllowAccess(at(granule), granule_bytes_, 0));
  }
  void Unmap(size_t granule) {
    if (mapped_[granule] == nullptr) return;
    Must(driver_.Unmap(at(granule), granule_bytes_));
    Must(driver_.ReleasePhysical(std::exchange(mapped_[granule], nullptr)));
  }

 private:
  gpu::Driver& driver_;
  const size_t granule_bytes_;
  std::vector<gpu::Physical> mapped_;
  void* const start_;
};

auto Unshareable(const char* why) { return IsError(StatusCode::kUnimplemented, why); }

class LoanTest : public DeviceFixture {
 protected:
  void SetUp() override {
    DeviceFixture::SetUp();
    if (device_ != nullptr) rig_ = std::make_unique<Rig>(*driver_, 0);
  }

  std::byte* Plain(size_t size_bytes) {
    return static_cast<std::byte*>(rig_->Allocate(size_bytes));
  }

  // The other process's half of a test: it finds one pattern at the end of a loan, and leaves
  // another.
  bool BorrowIfImporter() {
    const std::vector<MemoryHandle> handles = InheritedHandles();
    if (handles.empty()) return false;
    const auto peer = Must(Open(Importers().back()));
    const auto borrowed = Must(peer->Borrow(handles));
    EXPECT_OK(peer->Borrow(handles));  // Dropping a second mapping leaves the first.
    std::byte* tail = borrowed->data() + borrowed->size_bytes() - kBytes;
    EXPECT_TRUE(Holds(*peer, tail, Pattern(1)));
    EXPECT_OK(peer->Write(tail, Pattern(2)));
    return true;
  }

  void LendToImporter(Range range) {
    const auto loan = Must(device_->Lend(range));
    std::byte* tail = loan->range().last(kBytes).data();
    ASSERT_OK(device_->Write(tail, Pattern(1)));
    ASSERT_TRUE(RunAsImporter(Must(ExportAll(*loan))));
    EXPECT_TRUE(Holds(*device_, tail, Pattern(2)));
  }

  std::unique_ptr<Rig> rig_;
};

class VirtualLoanTest : public LoanTest {
 protected:
  void SetUp() override {
    LoanTest::SetUp();
    if (device_ != nullptr && !has_virtual_memory()) {
      GTEST_SKIP() << "this GPU has no virtual memory";
    }
  }
};

TEST_P(LoanTest, PlainMemoryIsLentWholeAndKernelsOfPeersReachIt) {
  std::byte* plain = Plain(2 * kMiB);
  const auto loan = Must(device_->Lend({plain + 100, 5}));
  EXPECT_EQ(loan->range().data(), plain);
  EXPECT_EQ(loan->range().size(), 2 * kMiB);
  ASSERT_EQ(loan->piece_count(), 1);
  EXPECT_THAT(loan->Export(1), IsError(StatusCode::kInvalidArgument, "no such piece"));
  for (const int ordinal : Importers()) {
    const auto peer = Must(Open(ordinal));
    const auto borrowed = Must(peer->Borrow(Must(ExportAll(*loan))));
    EXPECT_EQ(borrowed->kind(), MemoryKind::kIpc);
    EXPECT_EQ(borrowed->data(), plain);
    EXPECT_EQ(borrowed->size_bytes(), 2 * kMiB);
    EXPECT_FALSE(borrowed->Export().ok());
    ASSERT_OK(device_->Write(plain, Bytes(8)));
    Rig peers_rig(*driver_, ordinal);
    peers_rig.Append(peers_rig.stream(), 7, Rig::kNoGate, borrowed->data());
    EXPECT_EQ(peers_rig.Read(plain, 1).front(), 7);
  }
  EXPECT_TRUE(loan->Current(loan->range())) << "A borrower must not free the memory.";
}

TEST_P(LoanTest, PlainMemoryIsBorrowedByAnotherProcess) {
  if (!BorrowIfImporter()) LendToImporter({Plain(2 * kMiB) + 1, 1});
}

TEST_P(LoanTest, PlainMemoryThatIsFreedAndAllocatedAgainIsNotCurrent) {
  void* first = Must(driver_->Allocate(2 * kMiB, gpu::Coherence::kPrivate));
  const Range range(static_cast<std::byte*>(first), 2 * kMiB);
  const auto loan = Must(device_->Lend(range));
  const std::vector<MemoryHandle> handles = Must(ExportAll(*loan));
  EXPECT_TRUE(loan->Current(range.last(1)));
  EXPECT_FALSE(loan->Current({range.data() + 1, range.size()}));
  EXPECT_FALSE(loan->Current({range.data() - 1, 2}));
  ASSERT_OK(driver_->Free(first));
  EXPECT_FALSE(loan->Current(range));

  const std::byte* second = Plain(2 * kMiB);
  if (fake_ != nullptr) ASSERT_EQ(second, range.data());
  EXPECT_FALSE(loan->Current(range.last(1)));
  EXPECT_THAT(loan->Export(0), IsError(StatusCode::kFailedPrecondition, "freed"));
  EXPECT_THAT(device_->Borrow(handles), IsError(StatusCode::kUnavailable, "freed"));
  EXPECT_TRUE(Must(device_->Lend({second, 1}))->Current({second, 2 * kMiB}));
}

TEST_P(LoanTest, SaysWhyMemoryCannotBeLent) {
  const Bytes pageable(100);
  EXPECT_THAT(device_->Lend(pageable), Unshareable("cannot be shared"));
  EXPECT_THAT(MakeCpuDevice()->Lend(pageable), Unshareable("host memory"));
  EXPECT_THAT(device_->Lend(std::as_bytes(std::span(rig_->device_words(), 1))),
              Unshareable("not in device memory"));
  const std::byte* plain = Plain(2 * kMiB);
  Plain(2 * kMiB);  // On a real GPU, most likely its neighbour.
  for (const size_t size_bytes : {2 * kMiB + 1, size_t{1} << 60}) {
    EXPECT_THAT(device_->Lend({plain, size_bytes}), Unshareable("past the end"));
  }
  EXPECT_THAT(device_->Lend({plain, size_t{0}}), IsError(StatusCode::kInvalidArgument, "empty"));
  if (Importers().size() > 1) {
    EXPECT_THAT(Must(Open(1))->Lend({plain, 1}), Unshareable("another GPU"));
  }
}

TEST_P(LoanTest, RefusesDamagedHandles) {
  const auto invalid = [](const char* why) { return IsError(StatusCode::kInvalidArgument, why); };
  const auto loan = Must(device_->Lend({Plain(2 * kMiB), 1}));
  std::vector<MemoryHandle> handles = Must(ExportAll(*loan));
  EXPECT_THAT(device_->Import(handles[0]), invalid("names no block"));
  for (const size_t wrong : {size_t{0}, kMiB, 4 * kMiB, SIZE_MAX}) {
    handles[0].description.size_bytes = wrong;
    EXPECT_THAT(device_->Borrow(handles), invalid("size"));
  }
  const auto block = Must(device_->Allocate(1, MemoryKind::kIpc));
  handles[0] = Must(block->Export());
  EXPECT_THAT(device_->Borrow(handles), invalid("names no loan"));
  handles.push_back(Must(loan->Export(0)));
  EXPECT_THAT(device_->Borrow(handles), invalid("several pieces"));
  EXPECT_THAT(device_->Borrow({}), invalid("0 pieces"));
  handles.resize(Loan::kMaxPieces + 1);
  EXPECT_THAT(device_->Borrow(handles), invalid("65 pieces"));
}

TEST_P(LoanTest, LeavesACaptureAloneAndNeedsNoContext) {
  const Range range(Plain(2 * kMiB), 1);
  ASSERT_OK(driver_->BeginCapture(rig_->stream()));
  const auto loan = Must(device_->Lend(range));
  EXPECT_OK(device_->Borrow(Must(ExportAll(*loan))));
  EXPECT_TRUE(loan->Current(range));
  rig_->Append(rig_->stream(), 1);
  EXPECT_NE(rig_->Instantiate(), nullptr);
  std::thread([&] { EXPECT_TRUE(loan->Current(range)); }).join();
}

TEST_P(VirtualLoanTest, SeveralMappingsAreBorrowedSideBySide) {
  const Segment segment(*driver_, 5);
  const auto loan = Must(device_->Lend({segment.at(2) - 1, segment.at(3) + 1}));
  ASSERT_EQ(loan->piece_count(), 3);
  EXPECT_EQ(loan->range().data(), segment.at(1));
  EXPECT_EQ(loan->range().size(), segment.granules(1, 4).size());
  EXPECT_EQ(Must(device_->Lend(segment.granules(1, 2)))->piece_count(), 1);
  for (const int ordinal : Importers()) {
    const auto peer = Must(Open(ordinal));
    const auto borrowed = Must(peer->Borrow(Must(ExportAll(*loan))));
    EXPECT_EQ(borrowed->kind(), MemoryKind::kVirtual);
    ASSERT_EQ(borrowed->size_bytes(), loan->range().size());
    const Bytes contents = Pattern(ordinal, borrowed->size_bytes());
    ASSERT_OK(peer->Write(borrowed->data(), contents));
    EXPECT_TRUE(Holds(*device_, segment.at(1), contents));
  }
}

TEST_P(VirtualLoanTest, SeveralMappingsAreBorrowedByAnotherProcess) {
  if (!BorrowIfImporter()) LendToImporter(Segment(*driver_, 3).granules(0, 3));
}

TEST_P(VirtualLoanTest, OnlyTheMappingThatWasReplacedIsNotCurrent) {
  Segment segment(*driver_, 3);
  const auto loan = Must(device_->Lend(segment.granules(0, 3)));
  EXPECT_TRUE(loan->Current(segment.granules(0, 3)));
  segment.Unmap(1);
  EXPECT_FALSE(loan->Current(segment.granules(1, 2)));
  EXPECT_THAT(device_->Lend(segment.granules(0, 3)), Unshareable("past the end"));
  segment.Map(1);
  EXPECT_TRUE(loan->Current(segment.granules(0, 1)));
  EXPECT_TRUE(loan->Current(segment.granules(2, 3)));
  EXPECT_FALSE(loan->Current({segment.at(1) - 1, 2}));
  EXPECT_FALSE(loan->Current({segment.at(2) - 1, 2}));
  EXPECT_FALSE(loan->Current(segment.granules(0, 3)));
  EXPECT_OK(loan->Export(0));
  EXPECT_THAT(loan->Export(1), IsError(StatusCode::kFailedPrecondition, "freed"));
}

TEST_P(VirtualLoanTest, HasAtMostSixtyFourPieces) {
  const Segment segment(*driver_, Loan::kMaxPieces + 1);
  const auto loan = Must(device_->Lend(segment.granules(0, Loan::kMaxPieces)));
  EXPECT_EQ(Must(device_->Borrow(Must(ExportAll(*loan))))->size_bytes(), loan->range().size());
  EXPECT_THAT(device_->Lend(segment.granules(0, Loan::kMaxPieces + 1)),
              Unshareable("more than 64"));
}

TEST_P(VirtualLoanTest, NeitherALoanNorAFailedBorrowKeepsAnything) {
  std::unique_ptr<Loan> loan;
  const auto lend = [&] {
    const Segment segment(*driver_, 2);
    loan = Must(device_->Lend(segment.granules(0, 2)));
    std::vector<MemoryHandle> handles = Must(ExportAll(*loan));
    EXPECT_OK(device_->Borrow(handles));
    handles[1].description.size_bytes *= 2;
    EXPECT_FALSE(device_->Borrow(handles).ok());
    handles[1].fd.Reset();
    EXPECT_THAT(device_->Borrow(handles), IsError(StatusCode::kInvalidArgument, "no descriptor"));
  };
  lend();  // A runtime takes things of its own at first use.
  loan.reset();
  const ptrdiff_t descriptors = OpenDescriptors();
  const size_t free_bytes = FreeBytes();
  lend();
  EXPECT_EQ(OpenDescriptors(), descriptors);
  EXPECT_EQ(FreeBytes(), free_bytes);
}

RCCL_TEST_ON_EVERY_GPU(LoanTest);
RCCL_TEST_ON_EVERY_GPU(VirtualLoanTest);

TEST(LimitedLoanTest, MemoryThatRefusesExportIsNotLent) {
  const auto driver = gpu::fake::MakeFakeDriver({.descriptors = false, .ipc = false});
  Rig rig(*driver, 0);
  const auto device = Must(gpu::GpuDevice::Open(*driver, 0));
  EXPECT_THAT(device->Lend({static_cast<std::byte*>(rig.Allocate(8)), 8}),
              Unshareable("cannot be exported"));
  const size_t free_bytes = Must(driver->FreeBytes());
  EXPECT_THAT(device->Lend(Segment(*driver, 1).granules(0, 1)), Unshareable("cannot be exported"));
  EXPECT_EQ(Must(driver->FreeBytes()), free_bytes);
}

TEST(LimitedLoanTest, AGpuWithoutPeerAccessCannotBorrow) {
  const auto driver = gpu::fake::MakeFakeDriver({.peer_access = false});
  Rig rig(*driver, 0);
  const auto loan = Must(
      Must(gpu::GpuDevice::Open(*driver, 0))->Lend({static_cast<std::byte*>(rig.Allocate(8)), 8}));
  EXPECT_THAT(Must(gpu::GpuDevice::Open(*driver, 1))->Borrow(Must(ExportAll(*loan))),
              Unshareable("GPU 1 cannot map"));
}

}  // namespace
}  // namespace rccl
