// Names that look like settings, but are none of this library's.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/setting_texts.h"

namespace rccl {

struct StraySetting {
  std::string name;
  std::string_view nearest;  // Of the real names.
  bool misspelt = false;     // They differ by at most two letters, and in case.
};

// By name. Without their values, since any of them may be a secret.
std::vector<StraySetting> FindStraySettings(const SettingTexts& texts);

// Logs the complaints and the strays, each once for a process.
void LogIgnoredSettings(const SettingTexts& texts);

}  // namespace rccl
