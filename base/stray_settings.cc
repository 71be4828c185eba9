#include "base/stray_settings.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/internal/damerau_levenshtein_distance.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/per_process.h"
#include "base/settings.h"

namespace rccl {
namespace {

bool IsNews(const std::string& text) {
  struct Said {
    std::mutex mutex;
    std::set<std::string> texts;
  };
  Said& said = PerProcess<Said>();
  const std::lock_guard lock(said.mutex);
  return said.texts.insert(text).second;
}

StraySetting WithNearest(const std::string& name) {
  const std::string upper = absl::AsciiStrToUpper(name);
  StraySetting stray = {absl::Utf8SafeCHexEscape(name), AllSettings().front().name};
  uint8_t least = 64;
  for (const Setting& setting : AllSettings()) {
    const uint8_t distance =
        absl::strings_internal::CappedDamerauLevenshteinDistance(upper, setting.name, least);
    if (distance >= least) continue;
    least = distance;
    stray.nearest = setting.name;
  }
  stray.misspelt = least <= 2;
  return stray;
}

}  // namespace

std::vector<StraySetting> FindStraySettings(const SettingTexts& texts) {
  std::vector<StraySetting> strays;
  for (const auto& [name, text] : texts.by_name) {
    if (HasSettingPrefix(name) && !text.value.empty() &&
        std::ranges::count(AllSettings(), name, &Setting::name) == 0) {
      strays.push_back(WithNearest(name));
    }
  }
  return strays;
}

void LogIgnoredSettings(const SettingTexts& texts) {
  for (const std::string& complaint : texts.complaints) {
    if (IsNews(complaint)) Alert(complaint);
  }
  std::vector<std::string> meaningless;
  for (const StraySetting& stray : FindStraySettings(texts)) {
    if (stray.name.starts_with("NCCL_")) {
      if (LogEnabled(LogLevel::kInfo) && IsNews(stray.name)) meaningless.push_back(stray.name);
    } else if ((stray.misspelt || LogEnabled(LogLevel::kWarn)) && IsNews(stray.name)) {
      // AMD's library has many names of its own, which scripts set on purpose.
      Alert(absl::StrCat(stray.name, " is not a setting, and is ignored; the nearest is ",
                         stray.nearest));
    }
  }
  if (meaningless.empty()) return;
  Log(LogLevel::kInfo,
      absl::StrCat("these settings have no meaning here: ", absl::StrJoin(meaningless, ", ")),
      Subsystem::kEnv);
}

}  // namespace rccl
