#include "transport/verbs/hca_list.h"

#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace rccl::verbs {
namespace {

bool Consume(std::string_view& text, std::string_view mark) {
  text = absl::StripAsciiWhitespace(text);
  const bool found = absl::ConsumePrefix(&text, mark);
  text = absl::StripAsciiWhitespace(text);
  return found;
}

// Empty or negative leaves it unset.
bool ParseNumber(std::string_view text, std::optional<int>& field) {
  int value = -1;
  if (!absl::StripAsciiWhitespace(text).empty() && !absl::SimpleAtoi(text, &value)) return false;
  if (value >= 0) field = value;
  return value <= INT16_MAX;
}

}  // namespace

absl::StatusOr<HcaList> HcaList::Parse(std::string_view text) {
  HcaList list;
  std::string_view rest = text;
  list.excludes_ = Consume(rest, "^");
  const bool exact = Consume(rest, "=");
  for (std::string_view item : absl::StrSplit(rest, ',', absl::SkipWhitespace())) {
    // People repeat the marks before each name.
    if (list.excludes_) Consume(item, "^");
    Entry entry{.name = {}, .exact = Consume(item, "=") || exact, .port = {}, .choice = {}};
    std::vector<std::string_view> fields = absl::StrSplit(item, absl::MaxSplits(':', 3));
    fields.resize(4);
    entry.name = absl::StripAsciiWhitespace(fields[0]);
    if (entry.name.empty() || !ParseNumber(fields[1], entry.port) ||
        !ParseNumber(fields[2], entry.choice.rail) || !ParseNumber(fields[3], entry.choice.plane)) {
      return absl::InvalidArgumentError(
          absl::StrCat("NCCL_IB_HCA=\"", absl::Utf8SafeCHexEscape(text), "\" is not valid: \"",
                       absl::Utf8SafeCHexEscape(item), "\" is not name:port:rail:plane"));
    }
    list.entries_.push_back(std::move(entry));
  }
  return list;
}

std::optional<HcaList::Choice> HcaList::Choose(std::string_view device, int port) const {
  for (const Entry& entry : entries_) {
    if (entry.exact ? device != entry.name : !device.starts_with(entry.name)) continue;
    if (entry.port.value_or(port) != port) continue;
    return excludes_ ? std::nullopt : std::optional(entry.choice);
  }
  return excludes_ || entries_.empty() ? std::optional(Choice()) : std::nullopt;
}

}  // namespace rccl::verbs
