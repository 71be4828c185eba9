#include "transport/control/member_team.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "transport/control/all_gather.h"

namespace rccl {
namespace {

// Callers' tags have 32 bits; each all-gather has one of those above, and each conference a hash
// with the top bit set.
constexpr uint64_t kFirstAllGatherTag = uint64_t{1} << 32;
constexpr uint64_t kConferenceBit = uint64_t{1} << 63;

class MemberTeam final : public Team {
 public:
  MemberTeam(Switchboard* board, Member* member) : board_(*board), member_(*member) {}

  ~MemberTeam() override {
    if (audience_ != nullptr) audience_->Dismiss();
    Switchboard::Turn turn(board_);
    member_.Leave();
    turn.directory().Touch(member_);
  }

  int rank() const override { return member_.rank(); }
  int size() const override { return member_.roster().size(); }
  uint64_t id() const override { return member_.roster().id(); }
  const Secret& secret() const override { return member_.roster().secret(); }
  std::string_view card(int rank) const override {
    return Has(rank) ? member_.roster().card(rank) : "";
  }
  std::string Describe(int rank) const override {
    return Has(rank) ? member_.roster().Describe(rank) : absl::StrCat("rank ", rank);
  }

  absl::Status Send(int rank, uint32_t tag, Letter letter) override {
    RETURN_IF_ERROR(CheckRank(rank));
    if (letter.bytes.size() > kMaxLetterBytes) {
      return absl::InvalidArgumentError(absl::StrCat(
          "a letter of ", letter.bytes.size(), " bytes exceeds the limit of ", kMaxLetterBytes));
    }
    Switchboard::Turn turn(board_);
    member_.Post(rank, tag, ShareBytes(std::move(letter.bytes)),
                 turn.descriptors().Share(std::move(letter.fd)));
    return absl::OkStatus();
  }

  absl::StatusOr<Letter> Receive(int rank, uint32_t tag, const WaitLimit& limit) override {
    RETURN_IF_ERROR(CheckRank(rank));
    Switchboard::Turn turn(board_);
    ASSIGN_OR_RETURN(Frame frame, AwaitLetter(turn, rank, tag, limit));
    if (frame.header.has_descriptor != 0 && frame.descriptor == nullptr) {
      return absl::ResourceExhaustedError(absl::StrCat("could not take a descriptor from ",
                                                       Describe(rank), ": too many open files"));
    }
    ASSIGN_OR_RETURN(UniqueFd fd, DescriptorPool::Claim(std::move(frame.descriptor)));
    return Letter{std::string(frame.bytes()), std::move(fd)};
  }

  void Listen(uint32_t tag, Listener listener) override {
    const Switchboard::Turn turn(board_);
    member_.Listen(tag, [listener = std::move(listener)](Frame frame) {
      listener(static_cast<int>(frame.header.from),
               {std::string(frame.bytes()),
                DescriptorPool::Claim(std::move(frame.descriptor)).value_or(UniqueFd())});
    });
  }

  absl::StatusOr<std::vector<std::string>> AllGather(std::string_view bytes,
                                                     const WaitLimit& limit) override {
    Switchboard::Turn turn(board_);
    const uint64_t tag = next_all_gather_tag_++;
    ASSIGN_OR_RETURN(std::vector<std::string> all,
                     Gather(
                         member_.roster(), rank(), tag, bytes, [](int place) { return place; },
                         [&](int from) { return AwaitLetter(turn, from, tag, limit); }));
    unfinished_tag_ = next_all_gather_tag_;
    RETURN_IF_ERROR(turn.AwaitFlush(limit, [&] { return member_.Flushed(); }));
    return all;
  }

  absl::StatusOr<std::vector<std::string>> Confer(std::span<const int> ranks,
                                                  std::string_view bytes,
                                                  const WaitLimit& limit) override {
    Switchboard::Turn turn(board_);
    ASSIGN_OR_RETURN(const Conference conference, Convene(ranks, std::nullopt));
    ASSIGN_OR_RETURN(std::vector<std::string> all, Gather(turn, conference, bytes, limit));
    RETURN_IF_ERROR(turn.AwaitFlush(limit, [&] { return member_.Flushed(); }));
    return all;
  }

  absl::StatusOr<std::unique_ptr<Team>> Derive(std::span<const int> ranks,
                                               std::optional<uint64_t> name, std::string_view card,
                                               const WaitLimit& limit) override {
    Switchboard::Turn turn(board_);
    ASSIGN_OR_RETURN(const Conference conference, Convene(ranks, name));
    // No rank has all cards before every rank expects the new team's frames.
    const uint64_t team = conference.roster.id();
    turn.directory().Expect(team, conference.self);
    const absl::StatusOr<std::vector<std::string>> cards = Gather(turn, conference, card, limit);
    Member* const member =
        cards.ok() ? turn.directory().Add(member_.roster().Subset(ranks, conference.tag, *cards),
                                          conference.self)
                   : nullptr;
    // A death amid the exchange may let others finish it, and they must not blame this rank.
    if (absl::IsUnavailable(cards.status())) {
      turn.directory().Excuse(team, conference.self, cards.status());
    }
    turn.directory().StopExpecting(team, conference.self);
    RETURN_IF_ERROR(cards.status());
    if (member == nullptr) return absl::InternalError("a derived team exists already");
    return MakeMemberTeam(&board_, member);
  }

  void AnswerRollCalls(Respondent respondent) override {
    const Switchboard::Turn turn(board_);
    member_.roll_call().AnswerWith(std::move(respondent));
  }

  void CallRoll(std::string question) override {
    const Switchboard::Turn turn(board_);
    member_.roll_call().Begin(std::move(question));
  }

  std::map<int, std::string> Answers() override {
    const Switchboard::Turn turn(board_);
    return member_.roll_call().answers();
  }

  void Announce(const absl::Status& cause) override {
    Spread(absl::IsCancelled(cause) ? absl::UnavailableError(absl::StrCat(
                                          Describe(rank()), " gave up: ", cause.message()))
                                    : cause);
  }

  void Withdraw() override { Spread(absl::CancelledError(absl::StrCat(unfinished_tag_.load()))); }

  void Observe(TeamObserver* observer) override {
    std::shared_ptr<Audience> previous;
    {
      Switchboard::Turn turn(board_);
      previous = std::exchange(audience_, std::make_shared<Audience>(observer));
      turn.directory().Observe(member_, audience_);
    }
    if (previous != nullptr) previous->Dismiss();
  }

 private:
  struct Conference {
    std::span<const int> ranks;
    int self;  // This rank's place among them.
    uint64_t tag;
    Roster roster;
  };

  // During a Turn.
  absl::StatusOr<Conference> Convene(std::span<const int> ranks, std::optional<uint64_t> name) {
    for (const int other : ranks) RETURN_IF_ERROR(CheckRank(other));
    const auto self = std::ranges::find(ranks, rank());
    if (self == ranks.end()) return absl::InvalidArgumentError("the list lacks this rank");
    const uint64_t list =
        KeyedHash(secret(), {reinterpret_cast<const char*>(ranks.data()), ranks.size_bytes()});
    const uint64_t tag = (name ? list - 1 - *name : list + conferences_[list]++) | kConferenceBit;
    return Conference{ranks, static_cast<int>(self - ranks.begin()), tag,
                      member_.roster().Subset(ranks, tag, {})};
  }

  absl::StatusOr<std::vector<std::string>> Gather(Switchboard::Turn& turn,
                                                  const Conference& conference,
                                                  std::string_view bytes, const WaitLimit& limit) {
    return Gather(
        conference.roster, conference.self, conference.tag, bytes,
        [&](int place) { return conference.ranks[place]; },
        [&](int from) { return AwaitInConference(turn, conference, from, limit); });
  }

  // `rank_at` turns a place in `roster` into a rank of this team.
  absl::StatusOr<std::vector<std::string>> Gather(
      const Roster& roster, int self, uint64_t tag, std::string_view bytes,
      absl::FunctionRef<int(int)> rank_at,
      absl::FunctionRef<absl::StatusOr<Frame>(int from)> await) {
    const auto send = [&](int to, std::string letter) {
      member_.Post(rank_at(to), tag, ShareBytes(std::move(letter)), nullptr);
    };
    const auto receive = [&](int from) -> absl::StatusOr<SharedBytes> {
      ASSIGN_OR_RETURN(Frame frame, await(rank_at(from)));
      return std::move(frame.payload);
    };
    return GatherByDoubling(roster, self, bytes, send, receive);
  }

  // A conference may follow a failure, so that alone ends no wait. But once one of its ranks is
  // gone too, `from` may have seen that and never come. The grace is for a rank that left after its
  // part.
  absl::StatusOr<Frame> AwaitInConference(Switchboard::Turn& turn, const Conference& conference,
                                          int from, const WaitLimit& limit) {
    constexpr absl::Duration kLookInterval = absl::Milliseconds(100);
    // Longer if nothing has failed, since the rank has then most likely done its part.
    constexpr int kGraceLooks = 50;
    constexpr int kTroubledGraceLooks = 8;
    for (int looks = 0;;) {
      const absl::Time until = std::min(limit.deadline, absl::Now() + kLookInterval);
      absl::StatusOr<Frame> letter =
          AwaitLetter(turn, from, conference.tag, {until, limit.cancellation});
      if (!absl::IsDeadlineExceeded(letter.status()) || until == limit.deadline) return letter;
      const std::optional<int> casualty = member_.FindDeparted(conference.ranks);
      if (casualty && ++looks >= (member_.troubled() ? kTroubledGraceLooks : kGraceLooks)) {
        return absl::UnavailableError(
            absl::StrCat(Describe(*casualty), " has left the communicator or ended"));
      }
    }
  }

  void Spread(const absl::Status& news) {
    Switchboard::Turn turn(board_);
    member_.Announce(news);
    turn.directory().Touch(member_);
  }

  bool Has(int rank) const { return rank >= 0 && rank < size(); }

  absl::Status CheckRank(int rank) const {
    if (Has(rank)) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("no rank ", rank, " in a team of ", size()));
  }

  absl::StatusOr<Frame> AwaitLetter(Switchboard::Turn& turn, int from, uint64_t tag,
                                    const WaitLimit& limit) {
    using enum Member::Heed;
    const Member::Heed heed = tag < kFirstAllGatherTag ? kFailures
                              : tag < kConferenceBit   ? kFailuresAndWithdrawals
                                                       : kNothing;
    absl::StatusOr<Frame> letter;
    const absl::Status waited = turn.Await(member_.changed(), limit, [&] {
      absl::StatusOr<std::optional<Frame>> taken = member_.Take(from, tag, heed);
      if (!taken.ok()) {
        letter = taken.status();
        return true;
      }
      std::optional<Frame>& frame = *taken;
      if (frame) letter = *std::move(frame);
      return letter.ok();
    });
    if (absl::IsDeadlineExceeded(waited)) {
      return WithContext(waited, absl::StrCat("waiting for ", Describe(from)));
    }
    RETURN_IF_ERROR(waited);
    return letter;
  }

  Switchboard& board_;
  Member& member_;
  // These change only during a Turn.
  std::atomic<uint64_t> unfinished_tag_ = kFirstAllGatherTag;
  uint64_t next_all_gather_tag_ = kFirstAllGatherTag;
  std::map<uint64_t, uint64_t> conferences_;  // How many so far, by the hash of their list.
  std::shared_ptr<Audience> audience_;
};

}  // namespace

std::unique_ptr<Team> MakeMemberTeam(Switchboard* board, Member* member) {
  return std::make_unique<MemberTeam>(board, member);
}

}  // namespace rccl
