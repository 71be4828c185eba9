#include "transport/control/control_plane.h"

#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "transport/control/member_team.h"
#include "transport/control/switchboard.h"

namespace rccl {
namespace {

// How long after its deadline a rank waits to hear who is missing.
constexpr absl::Duration kVerdictTime = absl::Seconds(2);

absl::Status CheckSeat(int rank, int size, std::string_view card) {
  if (size < 1 || size > kMaxTeamSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("a communicator has 1 to ", kMaxTeamSize, " ranks, not ", size));
  }
  if (rank < 0 || rank >= size) {
    return absl::InvalidArgumentError(absl::StrCat("no rank ", rank, " in a team of ", size));
  }
  if (card.size() > kMaxCardBytes) {
    return absl::InvalidArgumentError(
        absl::StrCat("a card of ", card.size(), " bytes exceeds the limit of ", kMaxCardBytes));
  }
  return absl::OkStatus();
}

absl::StatusOr<Invitation> ReadId(const UniqueId& id) {
  std::optional<Invitation> invitation = DecodeInvitation(kUniqueIdKind, id);
  if (invitation) return *std::move(invitation);
  return absl::InvalidArgumentError(
      "commId, the unique id, did not come from this library's ncclGetUniqueId, or not all of its "
      "128 bytes were passed on");
}

absl::StatusOr<SharedBytes> AwaitRoster(Switchboard::Turn& turn, Application& application,
                                        const WaitLimit& limit) {
  const auto answered = [&] { return application.answered; };
  absl::Status status = turn.Await(application.changed, limit, answered);
  if (status.ok()) return application.roster;
  turn.applicants().Withdraw(application, status);
  if (!absl::IsDeadlineExceeded(status)) return status;
  status =
      turn.Await(application.changed, {absl::Now() + kVerdictTime, limit.cancellation}, answered);
  if (status.ok()) return application.roster;
  if (!absl::IsDeadlineExceeded(status)) return status;
  return WithContext(status, absl::StrCat("waiting for the process that made the unique id, at ",
                                          application.invitation.endpoint.Describe()));
}

absl::StatusOr<Member*> TakeSeat(Switchboard::Turn& turn, Application& application,
                                 const WaitLimit& limit) {
  turn.applicants().Submit(application);
  const absl::StatusOr<SharedBytes> bytes = AwaitRoster(turn, application, limit);
  turn.applicants().Forget(application);
  RETURN_IF_ERROR(bytes.status());
  ASSIGN_OR_RETURN(Roster roster, Roster::Decode(**bytes));
  Member* member = nullptr;
  if (roster.id() == application.invitation.topic && roster.size() == application.size) {
    member = turn.directory().Add(std::move(roster), application.rank);
  }
  if (member == nullptr) return absl::InternalError("the rendezvous sent the wrong list of ranks");
  return member;
}

class Plane final : public ControlPlane {
 public:
  explicit Plane(std::unique_ptr<Switchboard> board) : board_(std::move(board)) {}

  absl::StatusOr<UniqueId> MakeId() override {
    ASSIGN_OR_RETURN(const uint64_t team, Switchboard::Turn(*board_).rendezvous().Open());
    return EncodeInvitation(kUniqueIdKind, {board_->endpoint(), team});
  }

  absl::Status DiscardId(const UniqueId& id) override {
    ASSIGN_OR_RETURN(const Invitation invitation, ReadId(id));
    Switchboard::Turn(*board_).rendezvous().Discard(invitation.topic);
    return absl::OkStatus();
  }

  bool HasOpenRendezvous() const override {
    return Switchboard::Turn(*board_).rendezvous().HasOpen();
  }

  absl::StatusOr<std::unique_ptr<Team>> Join(const UniqueId& id, int rank, int size,
                                             std::string_view card,
                                             const WaitLimit& limit) override {
    RETURN_IF_ERROR(CheckSeat(rank, size, card));
    ASSIGN_OR_RETURN(Invitation invitation, ReadId(id));
    const uint64_t team = invitation.topic;
    Application application;
    application.invitation = std::move(invitation);
    application.rank = rank;
    application.size = size;
    application.card = card;

    Switchboard::Turn turn(*board_);
    turn.directory().Expect(team, rank);
    const absl::StatusOr<Member*> seated = TakeSeat(turn, application, limit);
    turn.directory().StopExpecting(team, rank);
    RETURN_IF_ERROR(seated.status());
    Member* const member = *seated;
    // The caller may exit next, so the standing links and this process's answers must be out.
    const absl::Status flushed = turn.AwaitFlush(
        limit, [&] { return member->Flushed() && turn.rendezvous().Flushed(team); });
    if (flushed.ok()) return MakeMemberTeam(board_.get(), member);
    member->Leave();
    turn.directory().Touch(*member);
    return absl::IsDeadlineExceeded(flushed) ? WithContext(flushed, "connecting to the other ranks")
                                             : flushed;
  }

 private:
  const std::unique_ptr<Switchboard> board_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ControlPlane>> ControlPlane::Start(std::string_view interfaces) {
  return Start(interfaces, {});
}

absl::StatusOr<std::unique_ptr<ControlPlane>> ControlPlane::Start(std::string_view interfaces,
                                                                  const LinkOptions& options) {
  ASSIGN_OR_RETURN(std::unique_ptr<Switchboard> board, Switchboard::Start(interfaces, options));
  return std::make_unique<Plane>(std::move(board));
}

}  // namespace rccl
