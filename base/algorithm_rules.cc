#include "base/algorithm_rules.h"

#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace rccl {
namespace {

constexpr std::string_view kFunctions[kNcclFunctions] = {"broadcast", "reduce", "allgather",
                                                         "reducescatter", "allreduce"};
constexpr std::string_view kAlgorithms[kNcclAlgorithms] = {
    "tree", "ring", "collnetdirect", "collnetchain", "nvls", "nvlstree", "pat"};
constexpr unsigned kAll = (1 << kNcclAlgorithms) - 1;

// Takes "all_reduce" too.
std::optional<int> IndexOf(std::string_view word, std::span<const std::string_view> names) {
  std::string plain(absl::StripAsciiWhitespace(word));
  std::erase(plain, '_');
  for (int i = 0; i < std::ssize(names); ++i) {
    if (absl::EqualsIgnoreCase(plain, names[i])) return i;
  }
  return std::nullopt;
}

// A bit for each algorithm that `list` forbids.
std::optional<unsigned> Forbidden(std::string_view list) {
  list = absl::StripAsciiWhitespace(list);
  const bool excludes = absl::ConsumePrefix(&list, "^");
  unsigned named = 0;
  for (const std::string_view word : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    const std::optional<int> index = IndexOf(word, kAlgorithms);
    if (!index) return std::nullopt;
    named |= 1U << *index;
  }
  const unsigned forbidden = excludes ? named : kAll & ~named;
  return forbidden == kAll ? std::nullopt : std::optional(forbidden);
}

}  // namespace

std::optional<AlgorithmRules> AlgorithmRules::Parse(std::string_view text) {
  AlgorithmRules rules;
  rules.text_ = text;
  bool first = true;
  for (const std::string_view part : absl::StrSplit(text, ';', absl::SkipWhitespace())) {
    const size_t colon = part.find(':');
    const std::optional<unsigned> forbidden = Forbidden(part.substr(colon + 1));
    if (!forbidden) return std::nullopt;
    if (colon == std::string_view::npos) {
      if (!first) return std::nullopt;
      rules.forbidden_.fill(*forbidden);
    } else if (const std::optional<int> function = IndexOf(part.substr(0, colon), kFunctions)) {
      rules.forbidden_[*function] = *forbidden;
    } else {
      return std::nullopt;
    }
    first = false;
  }
  return rules;
}

}  // namespace rccl
