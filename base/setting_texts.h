// Settings as people wrote them: in the environment, and in nccl.conf or rccl.conf.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace rccl {

inline constexpr size_t kMaxConfFileBytes = size_t{1} << 20;

struct SettingTexts {
  struct Text {
    std::string value;
    std::string origin;  // "file:line", or empty for the environment.
  };

  // Adds the names that are not here yet.
  void AddFile(std::string_view text, std::string_view file_name);

  std::map<std::string, Text, std::less<>> by_name;
  // About what was skipped. None quotes a line, which may hold a secret.
  std::vector<std::string> complaints;
};

struct ConfPlaces {
  static ConfPlaces OfThisHost();

  std::string home;
  std::string system = "/etc";
  bool prefers_rccl = false;
};

// The NCCL_ and RCCL_ variables of the environment, and then all of the user's and the system's
// file.
SettingTexts GatherSettingTexts(const ConfPlaces& places = ConfPlaces::OfThisHost());

// Puts the files' values into the environment, where plugins look. That races with other threads'
// getenv, so it is for the moment before a plugin starts.
void ExportSettingFiles();

// Whether `name` starts with NCCL_ or RCCL_, in any case.
bool HasSettingPrefix(std::string_view name);

// Launchers and environment files pass on the quotes and line ends that a shell would remove.
std::string_view Unwrap(std::string_view text);

}  // namespace rccl
