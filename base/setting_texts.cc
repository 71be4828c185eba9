#include "base/setting_texts.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/per_process.h"
#include "base/read_file.h"

namespace rccl {
namespace {

constexpr size_t kMaxComplaints = 8;

// Keeps one rank's export from moving the environment under another's walk.
std::unique_lock<std::mutex> LockEnvironment() {
  struct Environment {
    std::mutex mutex;
  };
  return std::unique_lock(PerProcess<Environment>().mutex);
}

bool IsQuote(char letter) { return letter == '"' || letter == '\''; }

// `value` is what follows the equals sign.
std::string_view WithoutComment(std::string_view value) {
  size_t from = value.find_first_not_of(" \t");
  if (from != std::string_view::npos && IsQuote(value[from])) {
    from = value.find(value[from], from + 1);
  }
  for (size_t i = std::max<size_t>(from, 1); i < value.size(); ++i) {
    if (value[i] == '#' && absl::ascii_isblank(value[i - 1])) return value.substr(0, i);
  }
  return value;
}

std::optional<std::pair<std::string, std::string_view>> ParseLine(std::string_view line) {
  const size_t equals = line.find('=');
  if (equals == std::string_view::npos) return std::nullopt;
  std::string_view name = absl::StripAsciiWhitespace(line.substr(0, equals));
  if (absl::ConsumePrefix(&name, "export ") || absl::ConsumePrefix(&name, "export\t")) {
    name = absl::StripAsciiWhitespace(name);
  }
  const auto fits = [](char letter) { return absl::ascii_isalnum(letter) || letter == '_'; };
  if (name.empty() || !std::ranges::all_of(name, fits)) return std::nullopt;
  return std::pair(HasSettingPrefix(name) ? absl::AsciiStrToUpper(name) : std::string(name),
                   Unwrap(WithoutComment(line.substr(equals + 1))));
}

void AddPath(const std::string& path, SettingTexts& texts) {
  const absl::StatusOr<std::string> text = ReadFileUpTo(path, kMaxConfFileBytes);
  if (text.ok()) return texts.AddFile(*text, absl::Utf8SafeCHexEscape(path));
  texts.complaints.push_back(
      absl::StrCat("a file of settings is ignored: ", text.status().message()));
}

void AddEither(const std::string& prefix, bool prefers_rccl, SettingTexts& texts) {
  for (const bool rccl : {prefers_rccl, !prefers_rccl}) {
    const std::string path = prefix + (rccl ? "rccl.conf" : "nccl.conf");
    if (access(path.c_str(), F_OK) == 0) return AddPath(path, texts);
  }
}

}  // namespace

void SettingTexts::AddFile(std::string_view text, std::string_view file_name) {
  const auto complain = [&](std::string_view where, const auto&... what) {
    if (complaints.size() < kMaxComplaints) {
      complaints.push_back(absl::StrCat(where, " is ignored: ", what...));
    }
  };
  if (text.size() > kMaxConfFileBytes) return complain(file_name, "it is larger than 1 MiB");
  if (absl::StrContains(text, '\0')) return complain(file_name, "it is not UTF-8 text");
  // A file that was put together from several has a byte order mark for each.
  const std::string lines = absl::StrReplaceAll(
      text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\xEF\xBB\xBF", ""}, {"\xC2\xA0", " "}});
  decltype(by_name) own;
  int number = 0;
  for (std::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#') continue;
    const std::string origin = absl::StrCat(file_name, ":", number);
    const auto parsed = ParseLine(line);
    if (!parsed) {
      complain(origin, "it is not NAME=VALUE");
      continue;
    }
    const auto& [name, value] = *parsed;
    const Text& first = own.try_emplace(name, Text{std::string(value), origin}).first->second;
    if (first.value != value) complain(origin, first.origin, " has set ", name, " already");
  }
  by_name.merge(own);
}

ConfPlaces ConfPlaces::OfThisHost() {
  const std::unique_lock lock = LockEnvironment();
  const char* const home = std::getenv("HOME");
  return {.home = home != nullptr ? home : "", .prefers_rccl = access("/dev/kfd", F_OK) == 0};
}

SettingTexts GatherSettingTexts(const ConfPlaces& places) {
  SettingTexts texts;
  std::unique_lock lock = LockEnvironment();
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!HasSettingPrefix(*entry)) continue;
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    texts.by_name.try_emplace(parts.first, SettingTexts::Text{parts.second, ""});
  }
  lock.unlock();
  const auto named = texts.by_name.find("NCCL_CONF_FILE");
  std::string path(named != texts.by_name.end() ? Unwrap(named->second.value) : "");
  if (absl::EqualsIgnoreCase(path, "none")) return texts;
  if (path.starts_with("~/") && !places.home.empty()) path.replace(0, 1, places.home);
  if (!path.empty()) {
    AddPath(path, texts);
  } else if (!places.home.empty()) {
    AddEither(places.home + "/.", places.prefers_rccl, texts);
  }
  AddEither(places.system + "/", places.prefers_rccl, texts);
  return texts;
}

void ExportSettingFiles() {
  const SettingTexts texts = GatherSettingTexts();
  const std::unique_lock lock = LockEnvironment();
  for (const auto& [name, text] : texts.by_name) {
    if (text.origin.empty() || name == "NCCL_CONF_FILE") continue;
    setenv(name.c_str(), text.value.c_str(), /*replace=*/0);
  }
}

bool HasSettingPrefix(std::string_view name) {
  return absl::StartsWithIgnoreCase(name, "NCCL_") || absl::StartsWithIgnoreCase(name, "RCCL_");
}

std::string_view Unwrap(std::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  while (text.size() >= 2 && text.front() == text.back() && IsQuote(text[0])) {
    text = absl::StripAsciiWhitespace(text.substr(1, text.size() - 2));
  }
  return text;
}

}  // namespace rccl
