// The library's log. Thread-safe. Lines look like "host:pid RCCL WARN text".
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace rccl {

// A line is printed when its level is at most the configured one. kError is the default: failures
// that the application may never ask about, and surprises such as falling back to the CPU.
enum class LogLevel { kError, kVersion, kWarn, kInfo, kTrace };

// What a line of kInfo or kTrace is about: the bits of NCCL_DEBUG_SUBSYS, as plugins know them.
// NOLINTNEXTLINE(performance-enum-size): plugins pass any set of 64 bits.
enum class Subsystem : uint64_t {
  kInit = 1,
  kColl = 1 << 1,
  kNet = 1 << 4,
  kGraph = 1 << 5,
  kTuning = 1 << 6,
  kEnv = 1 << 7,
  kReg = 1 << 13,
};
inline constexpr uint64_t kAllSubsystems = ~uint64_t{0};

// Replaces %h with the host's name and %p with the process id.
std::string ExpandFileName(std::string_view name);

// `file` is expanded; empty means standard output, except that kError lines
// go to standard error. A file that cannot be opened is reported, and the default stays.
void ConfigureLog(LogLevel level, std::string_view file, uint64_t subsystems = kAllSubsystems);

bool LogEnabled(LogLevel level);
void Log(LogLevel level, std::string_view text, Subsystem subsystem = Subsystem::kInit);
// Printed at every level, as errors are. It is for threads that a job depends on, so it is dropped
// if the output has no room for 100 ms.
void Alert(std::string_view text, LogLevel label = LogLevel::kWarn);

// The process's last kError or kWarn text, printed or not. Empty if there was none.
std::string LastWarning();

// For our own bugs only, never for bad input or a lost peer.
[[noreturn]] void CheckFailed(const char* file, int line, const char* condition);

}  // namespace rccl

#define RCCL_CHECK(condition)                  \
  (__builtin_expect(!!(condition), 1) ? void() \
                                      : ::rccl::CheckFailed(__FILE__, __LINE__, #condition))
