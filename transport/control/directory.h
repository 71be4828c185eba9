// The ranks that live in one control plane.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "transport/control/frame.h"
#include "transport/control/member.h"
#include "transport/control/news.h"
#include "transport/control/router.h"
#include "transport/control/team.h"

namespace rccl {

// A team's observer, which hears news outside the plane's lock. Thread-safe.
class Audience {
 public:
  explicit Audience(TeamObserver* observer) : observer_(observer) {}
  void Tell(const NewsItem& item);
  // Once this returns the observer is not being called, and never will be.
  void Dismiss();

 private:
  std::mutex mutex_;
  TeamObserver* observer_;
};

struct Notice {
  std::shared_ptr<Audience> audience;
  NewsItem item;
};

// Hands each frame to its member, keeps it for one that is expected, or answers for one that has
// left. Not thread-safe.
class Directory {
 public:
  explicit Directory(Router* router) : router_(router) {}

  // Between these two, frames for the rank are kept until Add. Call Expect before any other rank
  // can learn the roster.
  void Expect(uint64_t team, int rank);
  void StopExpecting(uint64_t team, int rank);
  // Before StopExpecting, for a rank that will not come: whoever asks after it is told why.
  void Excuse(uint64_t team, int rank, const absl::Status& cause);
  // The member lives until it is told to leave. Null if the rank is here already.
  Member* Add(Roster roster, int rank);

  void Observe(const Member& member, std::shared_ptr<Audience> audience);
  // After a call that gave the member something to reconcile.
  void Touch(const Member& member);

  void OnFrame(PlaneId sender, Frame frame);
  void OnLinkClosed(PlaneId plane, const absl::Status& cause, bool unanswered);
  // Describes a rank on `plane` that a member still expects to hear from, if there is one.
  std::optional<std::string> NameRankOn(PlaneId plane) const;
  void OnSilence(PlaneId plane, absl::Duration silence);

  // See Member::Reconcile.
  void Reconcile();
  bool HasRumours() const;
  bool empty() const { return members_.empty(); }

  bool HasNotices() const { return !notices_.empty(); }
  std::vector<Notice> TakeNotices() { return std::exchange(notices_, {}); }

 private:
  using Key = std::pair<uint64_t, uint32_t>;  // Team and rank.
  struct Entry {
    std::unique_ptr<Member> member;
    std::shared_ptr<Audience> audience;
    size_t told = 0;  // How much of the member's history.
  };
  struct Expected {
    int claims = 0;
    std::vector<std::pair<PlaneId, Frame>> frames;
  };

  void KeepLastWords(const Key& key, SharedBytes words);
  static Key KeyOf(const Member& member) { return {member.roster().id(), member.rank()}; }

  Router* router_;
  std::map<Key, Entry> members_;
  std::map<Key, Expected> expected_;
  std::set<Key> touched_;
  // Of the latest members that left knowing of a failure. All whom one told may have been leaving
  // too, so whoever asks after it later is told before the goodbye.
  std::deque<std::pair<Key, SharedBytes>> last_words_;
  std::vector<Notice> notices_;
};

}  // namespace rccl
