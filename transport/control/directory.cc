#include "transport/control/directory.h"

#include <algorithm>

namespace rccl {
namespace {

constexpr size_t kMaxLastWords = 1024;

}  // namespace

void Audience::Tell(const NewsItem& item) {
  const std::lock_guard lock(mutex_);
  if (observer_ == nullptr) return;
  if (item.failure.ok()) {
    observer_->OnDeparture(item.rank);
  } else if (item.is_withdrawal()) {
    observer_->OnWithdrawal(item.rank);
  } else {
    observer_->OnFailure(item.rank, item.failure);
  }
}

void Audience::Dismiss() {
  const std::lock_guard lock(mutex_);
  observer_ = nullptr;
}

void Directory::Expect(uint64_t team, int rank) { ++expected_[Key(team, rank)].claims; }

void Directory::StopExpecting(uint64_t team, int rank) {
  const Key key(team, rank);
  if (--expected_[key].claims > 0) return;
  auto node = expected_.extract(key);
  for (auto& [sender, frame] : node.mapped().frames) OnFrame(sender, std::move(frame));
}

void Directory::Excuse(uint64_t team, int rank, const absl::Status& cause) {
  KeepLastWords(Key(team, rank), ShareBytes(News::EncodeOne({rank, cause})));
}

void Directory::KeepLastWords(const Key& key, SharedBytes words) {
  last_words_.emplace_back(key, std::move(words));
  if (last_words_.size() > kMaxLastWords) last_words_.pop_front();
}

Member* Directory::Add(Roster roster, int rank) {
  const Key key(roster.id(), rank);
  if (members_.contains(key)) return nullptr;
  std::unique_ptr<Member>& member = members_[key].member;
  member = std::make_unique<Member>(std::move(roster), rank, router_);
  if (const auto expected = expected_.find(key); expected != expected_.end()) {
    for (auto& [sender, frame] : std::exchange(expected->second.frames, {})) {
      OnFrame(sender, std::move(frame));
    }
  }
  return member.get();
}

void Directory::Observe(const Member& member, std::shared_ptr<Audience> audience) {
  Entry& entry = members_[KeyOf(member)];
  entry.audience = std::move(audience);
  entry.told = 0;
  Touch(member);
}

void Directory::Touch(const Member& member) { touched_.insert(KeyOf(member)); }

void Directory::OnFrame(PlaneId sender, Frame frame) {
  const FrameHeader header = frame.header;
  const Key key(header.team, header.to);
  if (const auto entry = members_.find(key); entry != members_.end()) {
    entry->second.member->OnFrame(sender, std::move(frame));
    if (header.type != FrameType::kLetter) touched_.insert(key);
  } else if (const auto expected = expected_.find(key); expected != expected_.end()) {
    expected->second.frames.emplace_back(sender, std::move(frame));
  } else if (header.type == FrameType::kWatch) {
    FrameHeader reply = {
        .type = FrameType::kNews, .team = header.team, .from = header.to, .to = header.from};
    for (const auto& [speaker, words] : last_words_) {
      if (speaker == key) router_->SendIfLinked(sender, {reply, words});
    }
    reply.type = FrameType::kGoodbye;
    router_->SendIfLinked(sender, {reply});
  }
}

void Directory::OnLinkClosed(PlaneId plane, const absl::Status& cause, bool unanswered) {
  for (auto& [key, entry] : members_) {
    entry.member->OnLinkClosed(plane, cause, unanswered);
    touched_.insert(key);
  }
}

std::optional<std::string> Directory::NameRankOn(PlaneId plane) const {
  // Of the largest team, whose numbers are most likely those that the user knows.
  std::optional<std::string> name;
  int largest = 0;
  for (const auto& [key, entry] : members_) {
    const Roster& roster = entry.member->roster();
    if (roster.size() <= largest) continue;
    if (const std::optional<int> rank = entry.member->AwaitedRankOn(plane)) {
      name = roster.Describe(*rank);
      largest = roster.size();
    }
  }
  return name;
}

void Directory::OnSilence(PlaneId plane, absl::Duration silence) {
  for (auto& [key, entry] : members_) {
    entry.member->OnSilence(plane, silence);
    touched_.insert(key);
  }
}

void Directory::Reconcile() {
  for (const Key& key : std::exchange(touched_, {})) {
    Entry& entry = members_[key];
    Member& member = *entry.member;
    member.Reconcile();
    for (; entry.audience != nullptr && entry.told < member.history().size(); ++entry.told) {
      notices_.push_back({entry.audience, member.history()[entry.told]});
    }
    if (member.has_left()) {
      if (SharedBytes words = member.LastWords()) KeepLastWords(key, std::move(words));
      members_.erase(key);
    } else if (member.has_rumours() || member.leaving()) {
      touched_.insert(key);
    }
  }
}

bool Directory::HasRumours() const {
  return std::any_of(touched_.begin(), touched_.end(), [&](const Key& key) {
    return members_.find(key)->second.member->has_rumours();
  });
}

}  // namespace rccl
