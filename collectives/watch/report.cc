#include "collectives/watch/report.h"

#include <algorithm>
#include <set>
#include <span>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/rank_list.h"

namespace rccl {
namespace {

constexpr size_t kMaxGroups = 16;
constexpr size_t kMaxOwnCalls = 4;

// The ranks that do not wait, and that a waiting one is known to need: those that lack one of its
// collectives, and the peers of its last messages.
std::vector<int> NeededRanks(const std::map<int, Standing>& standings) {
  uint64_t most = 0;
  std::set<uint64_t> peers;
  for (const auto& [rank, standing] : standings) {
    if (!standing.waiting) continue;
    for (const PastCall& call : standing.last_batch) {
      if (IsMessage(call.signature.collective())) peers.insert(call.mark);
    }
    most = std::max(most, standing.collectives);
  }
  std::vector<int> needed;
  for (const auto& [rank, standing] : standings) {
    if (!standing.waiting && (standing.collectives < most || peers.contains(rank))) {
      needed.push_back(rank);
    }
  }
  return needed;
}

// What the late `rank` owes, after " for ". Empty if that is not known.
std::string Debt(const Report& report, int rank) {
  const uint64_t next = report.standings.at(rank).collectives + 1;
  for (const PastCall& call : report.own_calls) {
    if (IsCollective(call.signature.collective()) && call.mark == next) {
      return " for " + call.Describe();
    }
  }
  for (const auto& [other, standing] : report.standings) {
    if (!standing.waiting) continue;
    if (standing.collectives >= next) return absl::StrCat(" for collective number ", next);
    for (const PastCall& call : standing.last_batch) {
      if (IsMessage(call.signature.collective()) && std::cmp_equal(call.mark, rank)) {
        return absl::StrCat(" for rank ", other, "'s ", call.Describe());
      }
    }
  }
  return "";
}

std::string Others(size_t count) {
  return count > 1 ? absl::StrCat(", and so ", count == 2 ? "is " : "are ", count - 1, " more")
                   : "";
}

}  // namespace

std::string Report::Verdict(absl::FunctionRef<std::string(int)> describe) const {
  if (!silent.empty()) {
    return absl::StrCat(describe(silent[0]), " is not answering", Others(silent.size()));
  }
  std::vector<int> idle;
  for (const auto& [other, standing] : standings) {
    if (!standing.waiting) idle.push_back(other);
  }
  if (idle.size() == standings.size()) return "";
  if (idle.empty()) {
    return "all ranks wait: a send may lack its receive, or calls be in different orders";
  }
  const std::vector<int> needed = NeededRanks(standings);
  // As in a graph, or where a GPU has yet to get to calls that its host has made.
  if (needed.empty()) return absl::StrCat(describe(idle[0]), " is elsewhere", Others(idle.size()));
  const int last = *std::ranges::min_element(
      needed, {}, [&](int other) { return standings.at(other).collectives; });
  return absl::StrCat(describe(last), " is late", Debt(*this, last), Others(needed.size()));
}

std::string Report::Details() const {
  // Those that hold the others up come first.
  std::map<std::tuple<bool, uint64_t, std::string>, std::vector<int>> groups;
  for (const auto& [other, standing] : standings) {
    const std::vector<PastCall>& batch = standing.last_batch;
    std::string call = batch.empty() ? "no call yet" : "last call: " + batch.back().Describe();
    if (batch.size() > 1) call += ", in a group";
    groups[{standing.waiting, standing.collectives, std::move(call)}].push_back(other);
  }
  std::string text;
  if (!silent.empty()) absl::StrAppend(&text, "\n  ", ListRanks(silent), ": no answer");
  if (!departed.empty()) absl::StrAppend(&text, "\n  ", ListRanks(departed), ": gone");
  size_t shown = 0;
  for (const auto& [key, ranks] : groups) {
    if (++shown > kMaxGroups) {
      absl::StrAppend(&text, "\n  and ", groups.size() - kMaxGroups, " more groups");
      break;
    }
    const auto& [waiting, collectives, call] = key;
    absl::StrAppend(&text, "\n  ", ListRanks(ranks), waiting ? ": waiting; " : ": not waiting; ",
                    call);
  }
  if (!own_calls.empty()) absl::StrAppend(&text, "\n  the last calls of rank ", rank, ":");
  for (const PastCall& call : std::span(own_calls).last(std::min(own_calls.size(), kMaxOwnCalls))) {
    absl::StrAppend(&text, "\n    ", call.Describe());
  }
  return text;
}

}  // namespace rccl
