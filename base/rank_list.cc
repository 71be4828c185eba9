#include "base/rank_list.h"

#include "absl/strings/str_cat.h"

namespace rccl {

std::string ListRanks(std::span<const int> ranks) {
  constexpr int kMaxRuns = 64;
  std::string text = ranks.size() == 1 ? "rank" : "ranks";
  for (int runs = 0; !ranks.empty(); ++runs) {
    if (runs == kMaxRuns) return text + " and more";
    size_t length = 1;
    while (length < ranks.size() && ranks[length] == ranks[length - 1] + 1) ++length;
    absl::StrAppend(&text, runs == 0 ? " " : ", ", ranks[0]);
    if (length > 1) absl::StrAppend(&text, "-", ranks[length - 1]);
    ranks = ranks.subspan(length);
  }
  return text;
}

}  // namespace rccl
