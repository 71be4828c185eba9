#include "base/plugin_log.h"

#include <cstdarg>
#include <cstdio>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rccl {
namespace {

constexpr size_t kMaxTextBytes = 1024;

// An array, since exit destroys a thread's objects before the last calls into a plugin.
constinit thread_local char last_warning[kMaxTextBytes] = "";

template <int kWarn>
__attribute__((format(printf, 5, 6))) void LogForPlugin(int level, uint64_t subsystems,
                                                        const char* /*file*/, int /*line*/,
                                                        const char* format, ...) {
  const LogLevel ours = level <= kWarn       ? LogLevel::kWarn
                        : level == kWarn + 1 ? LogLevel::kInfo
                                             : LogLevel::kTrace;
  if (format == nullptr || (ours != LogLevel::kWarn && !LogEnabled(ours))) return;
  char text[kMaxTextBytes];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  if (ours == LogLevel::kWarn) std::memcpy(last_warning, text, sizeof text);
  Log(ours, absl::StrCat("plugin: ", text),
      subsystems != 0 ? static_cast<Subsystem>(subsystems) : Subsystem::kNet);
}

}  // namespace

PluginLogger* LoggerForPlugins(bool on_amd) {
  return on_amd ? LogForPlugin<PluginWarnLevel(true)> : LogForPlugin<PluginWarnLevel(false)>;
}

std::string TakePluginWarning() {
  std::string text = last_warning;
  last_warning[0] = '\0';
  return text;
}

}  // namespace rccl
