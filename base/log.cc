#include "base/log.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/log_relay.h"
#include "base/per_process.h"
#include "base/status.h"

namespace rccl {
namespace {

// Relaxed everywhere: it guards no other data.
std::atomic<LogLevel> configured_level = LogLevel::kError;
std::atomic<uint64_t> configured_subsystems = kAllSubsystems;
std::atomic<void (*)(LogLevel, std::string_view)> configured_relay = nullptr;

struct Sink {
  absl::Mutex mutex;
  std::string path ABSL_GUARDED_BY(mutex);
  FILE* file ABSL_GUARDED_BY(mutex) = nullptr;
  std::string last_warning ABSL_GUARDED_BY(mutex);
};

Sink& TheSink() { return PerProcess<Sink>(); }

std::string HostName() {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  return name;
}

absl::Status OpenFile(const std::string& path) {
  Sink& sink = TheSink();
  const absl::MutexLock lock(&sink.mutex);
  if (path == sink.path) return absl::OkStatus();
  if (sink.file != nullptr) fclose(sink.file);
  sink.path = path;
  // Appends, so that ranks that name one file do not erase each other's lines.
  sink.file = path.empty() ? nullptr : fopen(path.c_str(), "ae");
  if (sink.file != nullptr || path.empty()) return absl::OkStatus();
  return SystemError(errno, absl::StrCat("NCCL_DEBUG_FILE: cannot open ", path));
}

void Print(Sink& sink, FILE* without_file, LogLevel level, std::string_view text)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(sink.mutex) {
  constexpr const char* kLabels[] = {"ERROR", "VERSION", "WARN", "INFO", "TRACE"};
  const std::string line = absl::StrCat(HostName(), ":", getpid(), " RCCL ",
                                        kLabels[static_cast<int>(level)], " ", text, "\n");
  FILE* out = sink.file != nullptr ? sink.file : without_file;
  fwrite(line.data(), 1, line.size(), out);
  fflush(out);
}

}  // namespace

std::string ExpandFileName(std::string_view name) {
  return absl::StrReplaceAll(name, {{"%h", HostName()}, {"%p", absl::StrCat(getpid())}});
}

void ConfigureLog(LogLevel level, std::string_view file, uint64_t subsystems) {
  configured_subsystems.store(subsystems, std::memory_order_relaxed);
  configured_level.store(level, std::memory_order_relaxed);
  const absl::Status opened = OpenFile(ExpandFileName(file));
  if (!opened.ok()) Log(LogLevel::kError, opened.message());
}

void RelayLog(void (*relay)(LogLevel level, std::string_view text)) {
  configured_relay.store(relay);
  configured_level.store(LogLevel::kInfo, std::memory_order_relaxed);
}

bool LogEnabled(LogLevel level) {
  return level <= configured_level.load(std::memory_order_relaxed);
}

void Log(LogLevel level, std::string_view text, Subsystem subsystem) {
  const bool warning = level == LogLevel::kError || level == LogLevel::kWarn;
  if (!warning && !LogEnabled(level)) return;
  if (level >= LogLevel::kInfo && (configured_subsystems.load(std::memory_order_relaxed) &
                                   static_cast<uint64_t>(subsystem)) == 0) {
    return;
  }
  if (const auto relay = configured_relay.load()) return relay(level, text);
  Sink& sink = TheSink();
  const absl::MutexLock lock(&sink.mutex);
  if (warning) sink.last_warning = text;
  if (LogEnabled(level)) Print(sink, level == LogLevel::kError ? stderr : stdout, level, text);
}

void Alert(std::string_view text, LogLevel label) {
  constexpr int kPatienceMs = 100;
  if (const auto relay = configured_relay.load()) return relay(label, text);
  Sink& sink = TheSink();
  for (int waited_ms = 0; waited_ms < kPatienceMs; ++waited_ms) {
    if (sink.mutex.TryLock()) {
      pollfd out = {fileno(sink.file != nullptr ? sink.file : stderr), POLLOUT, 0};
      const bool writable = poll(&out, 1, 0) == 1 && out.revents == POLLOUT;
      if (writable) Print(sink, stderr, label, text);
      sink.mutex.Unlock();
      if (writable) return;
    }
    absl::SleepFor(absl::Milliseconds(1));
  }
}

std::string LastWarning() {
  Sink& sink = TheSink();
  const absl::MutexLock lock(&sink.mutex);
  return sink.last_warning;
}

void CheckFailed(const char* file, int line, const char* condition) {
  fprintf(stderr, "RCCL has a bug: %s:%d: expected %s\n", file, line, condition);
  abort();
}

}  // namespace rccl
