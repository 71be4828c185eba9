// Loans of memory that the application allocated, and may free at any time.
#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/gpu/gpu_memory.h"
#include "base/loan_checks.h"
#include "base/status.h"

namespace rccl::gpu {
namespace {

struct Piece {
  Allocation allocation;
  uint64_t id;
  bool is_virtual;

  std::byte* end() const { return allocation.data + allocation.size_bytes; }
};

absl::StatusOr<Piece> PieceAt(Driver& driver, const std::byte* address) {
  ASSIGN_OR_RETURN(const Allocation allocation, driver.AllocationAt(address));
  const std::optional<uint64_t> id = driver.AllocationId(allocation.data);
  if (!id) return absl::UnimplementedError("the runtime cannot tell it from later allocations");
  const absl::StatusOr<Physical> physical = driver.RetainPhysical(allocation.data);
  if (physical.ok()) RETURN_IF_ERROR(driver.ReleasePhysical(*physical));
  return Piece{allocation, *id, physical.ok()};
}

absl::StatusOr<MemoryHandle> ExportLentVirtual(const Home& home, const Allocation& allocation) {
  ASSIGN_OR_RETURN(const size_t granularity, home.driver.Granularity(home.ordinal));
  if (allocation.size_bytes % granularity != 0) {
    return absl::UnimplementedError(
        absl::StrCat("a mapping is no multiple of ", granularity, " bytes"));
  }
  ASSIGN_OR_RETURN(Physical physical, home.driver.RetainPhysical(allocation.data));
  absl::StatusOr<UniqueFd> fd = home.driver.ExportPhysical(physical);
  home.driver.ReleasePhysical(physical).IgnoreError();
  if (!fd.ok()) return fd.status();
  return MemoryHandle{{.size_bytes = allocation.size_bytes, .kind = MemoryKind::kVirtual},
                      *std::move(fd)};
}

class GpuLoan final : public Loan {
 public:
  GpuLoan(Home home, std::vector<Piece> pieces)
      : home_(std::move(home)), pieces_(std::move(pieces)) {}

  std::span<std::byte> range() const override {
    return {pieces_.front().allocation.data, pieces_.back().end()};
  }
  size_t piece_count() const override { return pieces_.size(); }

  absl::StatusOr<MemoryHandle> Export(size_t index) const override {
    RETURN_IF_ERROR(CheckPiece(*this, index));
    const Piece& piece = pieces_[index];
    const SetupScope scope = home_.Enter();
    RETURN_IF_ERROR(scope.status());
    absl::StatusOr<MemoryHandle> handle = piece.is_virtual
                                              ? ExportLentVirtual(home_, piece.allocation)
                                              : ExportLentPlain(home_, piece.allocation, piece.id);
    // Afterwards: what is current now has been so all along.
    if (!IsCurrent(piece)) return NoLongerCurrent();
    return handle;
  }

  bool Current(std::span<const std::byte> part) const override {
    return Contains(range(), part) && std::ranges::all_of(pieces_, [&](const Piece& piece) {
             return piece.end() <= part.data() ||
                    piece.allocation.data >= part.data() + part.size() || IsCurrent(piece);
           });
  }

 private:
  bool IsCurrent(const Piece& piece) const {
    return home_.driver.AllocationId(piece.allocation.data) == piece.id;
  }

  const Home home_;
  const std::vector<Piece> pieces_;
};

absl::StatusOr<std::unique_ptr<Loan>> TryToLend(const Home& home,
                                                std::span<const std::byte> range) {
  ASSIGN_OR_RETURN(const Piece first, PieceAt(home.driver, range.data()));
  if (!first.is_virtual && first.allocation.device != home.ordinal) {
    return absl::UnimplementedError("it belongs to another GPU");
  }
  std::vector<Piece> pieces = {first};
  while (!Contains({first.allocation.data, pieces.back().end()}, range)) {
    if (pieces.size() == Loan::kMaxPieces) {
      return absl::UnimplementedError(
          absl::StrCat("it spans more than ", Loan::kMaxPieces, " mappings"));
    }
    const absl::StatusOr<Piece> next = PieceAt(home.driver, pieces.back().end());
    if (!next.ok() || !next->is_virtual || !first.is_virtual ||
        next->allocation.data != pieces.back().end()) {
      return absl::UnimplementedError("it runs past the end of its allocation");
    }
    pieces.push_back(*next);
  }
  auto loan = std::make_unique<GpuLoan>(home, std::move(pieces));
  for (size_t piece = 0; piece < loan->piece_count(); ++piece) {
    RETURN_IF_ERROR(WithContext(loan->Export(piece).status(), "it cannot be exported"));
  }
  return loan;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Loan>> LendAllocations(const Home& home,
                                                      std::span<const std::byte> range) {
  RETURN_IF_ERROR(CheckLendable(range));
  absl::StatusOr<std::unique_ptr<Loan>> loan = TryToLend(home, range);
  if (loan.ok()) return loan;
  return absl::UnimplementedError(
      absl::StrCat("the memory cannot be shared: ", loan.status().message()));
}

}  // namespace rccl::gpu
