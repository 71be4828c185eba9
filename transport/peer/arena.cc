#include "transport/peer/arena.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"
#include "transport/tags.h"

namespace rccl {
namespace {

// A block starts with the notice line, then a word for each neighbour's proof.
constexpr size_t kProofOffset = RegionLayout::kLine;
constexpr size_t kRegionsOffset = 1024;

uint64_t Proof(const Team& team, int rank) { return (team.id() + rank) | uint64_t{1} << 63; }

absl::StatusOr<Letter> Describe(const Block& block) {
  ASSIGN_OR_RETURN(MemoryHandle handle, block.Export());
  return Letter{{reinterpret_cast<const char*>(&handle.description), sizeof handle.description},
                std::move(handle.fd)};
}

absl::StatusOr<Block> Open(Ledger& ledger, Letter letter, int owner, size_t size_bytes) {
  MemoryHandle handle;
  if (letter.bytes.size() != sizeof handle.description) {
    return absl::UnknownError("its handle is malformed");
  }
  std::memcpy(&handle.description, letter.bytes.data(), sizeof handle.description);
  handle.fd = std::move(letter.fd);
  if (handle.description.size_bytes < size_bytes) return absl::UnknownError("it is too small");
  return ledger.Import(handle, {.rank = owner}, Lifetime::kPersistent);
}

// Every rank learns the gravest of all ranks' outcomes.
absl::Status Agree(Team& team, const WaitLimit& limit, absl::Status& outcome) {
  // The code, then the message.
  const std::string own = static_cast<char>(outcome.code()) + std::string(outcome.message());
  ASSIGN_OR_RETURN(const std::vector<std::string> outcomes, team.AllGather(own, limit));
  const auto code = [](const std::string& text) { return static_cast<absl::StatusCode>(text[0]); };
  const auto worst = std::ranges::max_element(outcomes, {}, [&](const std::string& text) {
    return code(text) == absl::StatusCode::kResourceExhausted ? 2
                                                              : code(text) != absl::StatusCode::kOk;
  });
  if (code(*worst) == absl::StatusCode::kOk) return absl::OkStatus();
  outcome = {code(*worst), absl::StrCat(team.Describe(static_cast<int>(worst - outcomes.begin())),
                                        ": ", worst->substr(1))};
  return absl::OkStatus();
}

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
    if (outcome.ok()) {
      Log(LogLevel::kInfo,
          absl::StrCat("rank ", team.rank(), " reaches the ranks of its host through ", Name(kind),
                       " memory"));
      return arena;
    }
    outcome = WithContext(outcome, absl::StrCat("cannot share ", Name(kind), " memory"));
    if (absl::IsResourceExhausted(outcome)) break;
  }
  return outcome;
}

absl::Status Arena::Exchange(Team& team, Ledger& ledger, const ArenaRequest& request,
                             MemoryKind kind, const WaitLimit& limit, absl::Status& outcome) {
  const std::span<const int> neighbours = request.neighbours;
  const size_t count = neighbours.size();
  const size_t self = std::ranges::find(neighbours, team.rank()) - neighbours.begin();
  const size_t region_bytes = request.layout.size_bytes() + request.tail_bytes;
  const size_t size_bytes = kRegionsOffset + (count - (request.self_region ? 0 : 1)) * region_bytes;
  const auto keep = [&outcome]<typename T>(absl::StatusOr<T> result, std::string_view doing) {
    outcome.Update(WithContext(result.status(), doing));
    return result.ok() ? *std::move(result) : T();
  };

  blocks_.resize(count);
  blocks_[self] = keep(ledger.Allocate(size_bytes, kind, Lifetime::kPersistent), "allocating");
  // One neighbour at a time, so that few descriptors are in flight.
  for (size_t step = 1; step < count; ++step) {
    const size_t from = (self + count - step) % count;
    RETURN_IF_ERROR(
        team.Send(neighbours[(self + step) % count], kArenaHandleTag,
                  outcome.ok() ? keep(Describe(blocks_[self]), "exporting") : Letter()));
    ASSIGN_OR_RETURN(Letter letter, team.Receive(neighbours[from], kArenaHandleTag, limit));
    if (!outcome.ok() || letter.bytes.empty()) continue;  // That rank will say why.
    blocks_[from] = keep(Open(ledger, std::move(letter), neighbours[from], size_bytes),
                         absl::StrCat("mapping the memory of rank ", neighbours[from]));
    if (!outcome.ok()) continue;
    const uint64_t proof = Proof(team, team.rank());
    outcome = ledger.device().Write(blocks_[from].data() + kProofOffset + self * sizeof proof,
                                    std::as_bytes(std::span(&proof, 1)));
  }
  RETURN_IF_ERROR(Agree(team, limit, outcome));
  if (!outcome.ok()) return absl::OkStatus();
  outcome = CheckProofs(team, ledger.device(), neighbours, blocks_[self]);
  RETURN_IF_ERROR(Agree(team, limit, outcome));
  if (!outcome.ok()) return absl::OkStatus();

  // A rank's own region comes last, so that it can be left out.
  const auto region = [&](size_t sender, size_t receiver) -> std::byte* {
    if (sender == receiver && !request.self_region) return nullptr;
    return blocks_[receiver].data() + kRegionsOffset +
           (sender + count - receiver - 1) % count * region_bytes;
  };
  for (size_t peer = 0; peer < count; ++peer) {
    ports_.push_back({.in = region(peer, self), .out = region(self, peer)});
  }
  return absl::OkStatus();
}

}  // namespace rccl
