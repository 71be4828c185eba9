#include "transport/peer/arena.h"

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "transport/control/consensus.h"
#include "transport/control/plain_bytes.h"
#include "transport/tags.h"

namespace rccl {
namespace {

// A block starts with the notice line, then a word for each neighbour's proof.
constexpr size_t kProofOffset = RegionLayout::kLine;
constexpr size_t kRegionsOffset = 1024;

constexpr std::string_view kStep = "the sharing of memory";
constexpr std::string_view kCannotShare = "rccl/cannot-share";  // The name of a status's payload.

struct BlockLetter {
  MemoryHandle::Description description;
  uint64_t address;
  int64_t device;
};

uint64_t Proof(const Team& team, int rank) { return (team.id() + rank) | uint64_t{1} << 63; }

absl::Status CheckProofs(const Team& team, Device& device, std::span<const int> neighbours,
                         const Block& own) {
  std::vector<uint64_t> proofs(neighbours.size());
  RETURN_IF_ERROR(
      device.Read(std::as_writable_bytes(std::span(proofs)), own.data() + kProofOffset));
  for (size_t i = 0; i < neighbours.size(); ++i) {
    if (neighbours[i] != team.rank() && proofs[i] != Proof(team, neighbours[i])) {
      return absl::UnknownError(absl::StrCat("a write by rank ", neighbours[i], " did not arrive"));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Arena> Arena::Connect(Team& team, Ledger& ledger, const ArenaRequest& request,
                                     const WaitLimit& limit) {
  RCCL_CHECK(kProofOffset + request.neighbours.size() * sizeof(uint64_t) <= kRegionsOffset);
  absl::Status outcome;
  for (const MemoryKind kind : request.kinds) {
    if (!outcome.ok()) {
      Log(LogLevel::kWarn,
          absl::StrCat(outcome.message(), "; trying ", Name(kind), " memory instead"));
    }
    Arena arena;
    outcome = absl::OkStatus();
    RETURN_IF_ERROR(arena.Exchange(team, ledger, request, kind, limit, outcome));
    if (outcome.ok()) return arena;
    outcome = WithContext(outcome, absl::StrCat("cannot share ", Name(kind), " memory"));
    if (absl::IsResourceExhausted(outcome)) return outcome;
  }
  outcome.SetPayload(kCannotShare, {});
  return outcome;
}

bool Arena::CannotShare(const absl::Status& status) {
  return status.GetPayload(kCannotShare).has_value();
}

absl::Status Arena::Exchange(Team& team, Ledger& ledger, const ArenaRequest& request,
                             MemoryKind kind, const WaitLimit& limit, absl::Status& outcome) {
  neighbours_.assign(request.neighbours.begin(), request.neighbours.end());
  self_ = std::ranges::find(neighbours_, team.rank()) - neighbours_.begin();
  device_ = ledger.device().ordinal();
  const size_t count = neighbours_.size();
  const size_t tail_offset = request.layout.size_bytes() + request.scratch_bytes;
  const size_t region_bytes = tail_offset + request.tail_bytes;
  const size_t size_bytes = kRegionsOffset + (count - (request.self_region ? 0 : 1)) * region_bytes;

  blocks_.resize(count);
  absl::StatusOr<Block> own = ledger.Allocate(size_bytes, kind, request.lifetime);
  outcome = own.status();
  if (own.ok()) blocks_[self_] = *std::move(own);
  const auto take = [&](size_t from, const MemoryHandle& handle,
                        const Owner& owner) -> absl::Status {
    if (handle.description.size_bytes < size_bytes) return absl::UnknownError("it is too small");
    ASSIGN_OR_RETURN(blocks_[from], ledger.Import(handle, owner, request.lifetime));
    // Neighbours swap blocks, so that one has been sent this rank's too.
    if (releasable()) RETURN_IF_ERROR(blocks_[self_].NoteExport(owner.rank));
    const uint64_t proof = Proof(team, team.rank());
    return ledger.device().Write(blocks_[from].data() + kProofOffset + self_ * sizeof proof,
                                 std::as_bytes(std::span(&proof, 1)));
  };
  RETURN_IF_ERROR(PassAround(team, limit, outcome, take));
  if (!outcome.ok()) return absl::OkStatus();
  outcome = CheckProofs(team, ledger.device(), neighbours_, blocks_[self_]);
  RETURN_IF_ERROR(AgreeOn(team, kStep, limit, outcome));
  if (!outcome.ok()) return absl::OkStatus();

  // A rank's own region comes last, so that it can be left out.
  const auto region = [&](size_t sender, size_t receiver) -> std::byte* {
    if (sender == receiver && !request.self_region) return nullptr;
    return blocks_[receiver].data() + kRegionsOffset +
           (sender + count - receiver - 1) % count * region_bytes;
  };
  for (size_t peer = 0; peer < count; ++peer) {
    ports_.push_back({.in = region(peer, self_), .out = region(self_, peer)});
    notices_.push_back(blocks_[peer].data());
  }
  // Zeros in a slot's header or a packet say that nothing has come, which is so between calls.
  for (size_t offset = kRegionsOffset; offset < size_bytes; offset += region_bytes) {
    kept_.push_back({offset, request.layout.packets_offset()});
    kept_.push_back({offset + tail_offset, request.tail_bytes});
  }
  return absl::OkStatus();
}

absl::Status Arena::PassAround(Team& team, const WaitLimit& limit, absl::Status& outcome,
                               Taker take) {
  const auto describe = [&]() -> Letter {
    if (!outcome.ok()) return {};
    absl::StatusOr<MemoryHandle> handle = blocks_[self_].Export();
    outcome = WithContext(handle.status(), "exporting");
    if (!handle.ok()) return {};
    const auto address = reinterpret_cast<uintptr_t>(blocks_[self_].data());
    return {ToBytes(BlockLetter{handle->description, address, device_}), std::move(handle->fd)};
  };
  // One neighbour at a time, so that few descriptors are in flight.
  const size_t count = neighbours_.size();
  for (size_t step = 1; step < count; ++step) {
    const size_t from = (self_ + count - step) % count;
    RETURN_IF_ERROR(team.Send(neighbours_[(self_ + step) % count], kArenaHandleTag, describe()));
    ASSIGN_OR_RETURN(Letter letter, team.Receive(neighbours_[from], kArenaHandleTag, limit));
    if (!outcome.ok() || letter.bytes.empty()) continue;  // That rank will say why.
    const std::optional<BlockLetter> block = FromBytes<BlockLetter>(letter.bytes);
    if (block) {
      const MemoryHandle handle{block->description, std::move(letter.fd)};
      outcome =
          take(from, handle, {neighbours_[from], static_cast<int>(block->device), block->address});
    } else {
      outcome = absl::UnknownError("its handle is malformed");
    }
    outcome = WithContext(outcome, absl::StrCat("mapping the memory of rank ", neighbours_[from]));
  }
  return AgreeOn(team, kStep, limit, outcome);
}

std::byte* Arena::OnHost(const std::byte* address) const {
  for (const Block& block : blocks_) {
    const uintptr_t offset =
        reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(block.data());
    if (offset < block.size_bytes()) return block.host_data() + offset;
  }
  return nullptr;
}

bool Arena::releasable() const {
  return !blocks_.empty() && blocks_[self_].lifetime() != Lifetime::kPersistent;
}

absl::Status Arena::ReleaseBlocks() {
  absl::Status status;
  for (Block& block : blocks_) status.Update(block.Release(kept_));
  return status;
}

absl::Status Arena::Release(Team& team, const WaitLimit& limit, absl::Status& outcome) {
  outcome = ReleaseBlocks();
  // The driver has a block back only when all have let go of it.
  return AgreeOn(team, kStep, limit, outcome);
}

absl::Status Arena::Restore(Team& team, const WaitLimit& limit, absl::Status& outcome) {
  if (!releasable()) return absl::OkStatus();
  Block& own = blocks_[self_];
  if (own.released()) outcome = own.Restore();
  RETURN_IF_ERROR(PassAround(team, limit, outcome,
                             [&](size_t from, const MemoryHandle& handle, const Owner& /*owner*/) {
                               return blocks_[from].Restore(&handle);
                             }));
  if (outcome.ok()) return absl::OkStatus();
  // Or the ranks that did get memory would keep it from the one that did not.
  absl::Status released;
  return Release(team, limit, released);
}

}  // namespace rccl
