#include "tests/harness/buffer.h"

#include <sys/mman.h>

#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/report.h"

namespace rccl::test {
namespace {

void* MapPages(size_t size_bytes) {
  void* pages =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) GiveUp("out of host memory");
  // Only a hint, which makes gigabytes much quicker to touch.
  if (size_bytes >> 30 != 0) madvise(pages, size_bytes, MADV_HUGEPAGE);
  return pages;
}

}  // namespace

Buffer::Buffer(gpu::Driver* driver, int ordinal, size_t size_bytes, Source source)
    : driver_(driver), ordinal_(ordinal), size_bytes_(size_bytes), source_(source) {
  if (source != Source::kPieces) {
    data_ = Allocate();
    return;
  }
  if (!Require(driver->Properties(ordinal)).virtual_memory) {
    SkipForMissingHardware("the GPU has no virtual memory");
  }
  const size_t granularity = Require(driver->Granularity(ordinal));
  piece_bytes_ = (kFirstPieceBytes + granularity - 1) / granularity * granularity;
  const size_t skipped = piece_bytes_ - kFirstPieceBytes;
  const size_t whole = (skipped + size_bytes + piece_bytes_ - 1) / piece_bytes_ * piece_bytes_;
  reserved_ = {static_cast<std::byte*>(Require(driver->ReserveAddresses(whole))), whole};
  data_ = &reserved_[skipped];
  MapPieces();
}

Buffer::~Buffer() {
  if (source_ != Source::kPieces) {
    Free(data_);
    return;
  }
  UnmapPieces();
  Require(driver_->FreeAddresses(reserved_.data(), reserved_.size()));
}

bool Buffer::Renew() {
  if (source_ == Source::kPieces) {
    UnmapPieces();
    MapPieces();
    return true;
  }
  constexpr size_t kMostDecoys = 32;
  std::byte* const old = data_;
  Free(old);
  // These fill the gaps that the allocator prefers.
  std::vector<std::byte*> decoys;
  for (data_ = Allocate(); data_ != old && decoys.size() < kMostDecoys; data_ = Allocate()) {
    decoys.push_back(data_);
  }
  for (std::byte* decoy : decoys) Free(decoy);
  return data_ == old;
}

std::byte* Buffer::Allocate() const {
  void* data = nullptr;
  if (source_ == Source::kMemAlloc) {
    Require(ncclMemAlloc(&data, size_bytes_));
  } else if (driver_ != nullptr) {
    data = Require(driver_->Allocate(size_bytes_, gpu::Coherence::kPrivate));
  } else {
    data = MapPages(size_bytes_);
  }
  return static_cast<std::byte*>(data);
}

void Buffer::Free(std::byte* data) const {
  if (source_ == Source::kMemAlloc) {
    Require(ncclMemFree(data));
  } else if (driver_ != nullptr) {
    Require(driver_->Free(data));
  } else {
    munmap(data, size_bytes_);
  }
}

void Buffer::MapPieces() const {
  for (size_t offset = 0; offset < reserved_.size(); offset += piece_bytes_) {
    const gpu::Physical piece =
        Require(driver_->CreatePhysical(ordinal_, piece_bytes_, gpu::Coherence::kPrivate));
    Require(driver_->Map(&reserved_[offset], piece_bytes_, piece));
    Require(driver_->AllowAccess(&reserved_[offset], piece_bytes_, ordinal_));
    Require(driver_->ReleasePhysical(piece));
  }
}

void Buffer::UnmapPieces() const {
  for (size_t offset = 0; offset < reserved_.size(); offset += piece_bytes_) {
    Require(driver_->Unmap(&reserved_[offset], piece_bytes_));
  }
}

}  // namespace rccl::test
