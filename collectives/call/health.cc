#include "collectives/call/health.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rccl {
namespace {

// The payload that marks a failure as a peer's decision.
constexpr std::string_view kRevokedByPeer = "rccl/revoked";

std::string NameCollective(uint64_t sequence) {
  return sequence == 0 ? "a collective" : absl::StrCat("collective number ", sequence);
}

}  // namespace

std::string Describe(const Signature& signature) {
  if (signature == Signature::OfWait()) return Name(signature.collective());
  std::string text = absl::StrCat(Name(signature.collective()), " of ");
  if (Reduces(signature.collective())) {
    absl::StrAppend(&text, signature.size_bytes / SizeBytes(signature.type()), " ",
                    Name(signature.type()), " (", signature.size_bytes, " bytes), ",
                    Name(signature.op()));
  } else {
    absl::StrAppend(&text, signature.size_bytes, " bytes");
  }
  if (HasRoot(signature.collective())) absl::StrAppend(&text, ", root ", signature.root());
  if (signature.max_blocks() != 0) absl::StrAppend(&text, ", maxCTAs ", signature.max_blocks());
  if ((signature.kind & Signature::kOnCopyEngines) != 0) text += ", on copy engines";
  return text;
}

bool Health::deliberate() const {
  const absl::Status cause = failure_.cause();
  return absl::IsCancelled(cause) || cause.GetPayload(kRevokedByPeer).has_value();
}

absl::Status Health::Fail(const absl::Status& cause) {
  if (absl::IsCancelled(cause)) return FailWithdrawn(cause.message(), "");
  // After a revoke, ranks leave as a matter of course.
  const auto withdrawn = [](uint8_t absence) { return (absence & kWithdrawn) != 0; };
  if (absl::IsUnavailable(cause) && std::ranges::any_of(absences_, withdrawn)) {
    return WithdrawInTurn(cause);
  }
  if (failure_.Cancel(cause)) {
    Log(LogLevel::kError, cause.message());
    team_.Announce(cause);
  }
  return failure_.cause();
}

absl::Status Health::FailMismatch(uint64_t sequence, const Signature& own, int peer,
                                  const Signature& theirs) {
  if (IsMessage(own.collective())) {
    return Fail(absl::FailedPreconditionError(
        absl::StrCat("ranks disagree about a message: ", team_.Describe(team_.rank()), " called ",
                     Describe(own), " from rank ", peer, ", but ", team_.Describe(peer), " called ",
                     Describe(theirs), " to rank ", team_.rank())));
  }
  const bool by_pair = own.collective() == Collective::kAllToAllV && own.kind == theirs.kind;
  if (own.size_bytes == theirs.size_bytes && own.algorithm() != theirs.algorithm() &&
      Describe(own) == Describe(theirs)) {
    return Fail(absl::FailedPreconditionError(absl::StrCat(
        "ranks disagree about the algorithm of ", NameCollective(sequence), ", ", Describe(own),
        ": ", team_.Describe(team_.rank()), " chose ", Name(own.algorithm()), ", but ",
        team_.Describe(peer), " chose ", Name(theirs.algorithm()),
        "; NCCL_ALGO, RCCL_REDUCTION_ORDER and the tuner plugin must be alike on all ranks")));
  }
  const bool on_engines = ((own.kind | theirs.kind) & Signature::kOnCopyEngines) != 0;
  return Fail(absl::FailedPreconditionError(absl::StrCat(
      "ranks disagree about ", NameCollective(sequence), ": ", team_.Describe(team_.rank()),
      " called ", Describe(own), by_pair ? absl::StrCat(" from rank ", peer) : "", ", but ",
      team_.Describe(peer), " called ", Describe(theirs),
      by_pair ? absl::StrCat(" to rank ", team_.rank()) : "",
      on_engines ? "; under NCCL_CTA_POLICY_ZERO all ranks must use the same symmetric window, at "
                   "the same offset"
                 : "")));
}

absl::Status Health::FailDeparted(uint64_t sequence, const Signature& own, int peer) {
  const std::string call = absl::StrCat(
      " in ", sequence == 0 ? "" : absl::StrCat(NameCollective(sequence), ", "), Describe(own));
  if (HasWithdrawn(peer)) return FailWithdrawn(team_.Describe(peer), call);
  return Fail(absl::UnavailableError(
      absl::StrCat(team_.Describe(peer), " has died or left the communicator, and ",
                   team_.Describe(team_.rank()), " needs it", call)));
}

absl::Status Health::FailWithdrawn(std::string_view peer, std::string_view call) {
  return WithdrawInTurn(absl::UnavailableError(
      absl::StrCat(peer, " has stopped because the communicator was aborted or revoked, and ",
                   team_.Describe(team_.rank()), " needs it", call)));
}

// Only the operations that cannot finish end, so this rank announces nothing.
absl::Status Health::WithdrawInTurn(absl::Status cause) {
  cause.SetPayload(kRevokedByPeer, absl::Cord());
  if (failure_.Cancel(cause)) {
    Log(LogLevel::kError, cause.message());
    team_.Withdraw();
  }
  return failure_.cause();
}

void Health::Abort() { failure_.Cancel(absl::CancelledError("the communicator was aborted")); }

void Health::Revoke() {
  failure_.Cancel(absl::CancelledError("the communicator was revoked"));
  team_.Withdraw();
}

void Health::OnDeparture(int rank) { absences_[rank].fetch_or(kLeft, std::memory_order_release); }

void Health::OnWithdrawal(int rank) {
  absences_[rank].fetch_or(kWithdrawn, std::memory_order_release);
}

void Health::OnFailure(int rank, const absl::Status& cause) {
  // A disagreement is everybody's misuse and names its ranks; anything else is that rank's fault.
  absl::Status mine = cause;
  if (!absl::IsFailedPrecondition(cause) && !absl::IsUnavailable(cause)) {
    mine = absl::UnavailableError(absl::StrCat("rank ", rank, " failed: ", cause.message()));
  }
  if (failure_.Cancel(mine)) Log(LogLevel::kError, mine.message());
}

}  // namespace rccl
