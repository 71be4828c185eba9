#include "collectives/watch/trace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "base/log.h"
#include "base/status.h"

namespace rccl {

std::shared_ptr<Trace> Trace::Open(std::string_view file) {
  if (file.empty()) return nullptr;
  const std::string path = ExpandFileName(file);
  // A pipe that nobody reads is refused, not waited for.
  UniqueFd fd(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666));
  // The lock lets exactly one process begin the list.
  if (fd.valid()) TEMP_FAILURE_RETRY(flock(fd.get(), LOCK_EX));
  const off_t size = fd.valid() ? lseek(fd.get(), 0, SEEK_END) : -1;
  if (size < 0 || (size == 0 && write(fd.get(), "[\n", 2) != 2)) {
    Alert(SystemError(errno, absl::StrCat("RCCL_TRACE: cannot write ", path)).message());
    return nullptr;
  }
  flock(fd.get(), LOCK_UN);
  return std::make_shared<Trace>(std::move(fd));
}

// Only the library's own words and numbers go into an event, so nothing needs escaping.
void Trace::Begin(const CallHistory& history, uint64_t communicator, int rank) {
  const std::vector<PastCall> calls = history.LastBatch();
  Write('B',
        absl::StrFormat(R"(,"name":"%s","args":{"communicator":"%x","rank":%d,"last call":"%s"})",
                        calls.size() == 1 ? Name(calls[0].signature.collective()) : "group",
                        communicator, rank, calls.empty() ? "" : calls.back().Describe()));
}

void Trace::Write(char phase, std::string_view more_fields) {
  if (broken_) return;
  const int64_t nanoseconds = absl::GetCurrentTimeNanos();
  const std::string event = absl::StrFormat(
      "{\"ph\":\"%c\",\"ts\":%d.%03d,\"pid\":%d,\"tid\":%d%s},\n", phase, nanoseconds / 1000,
      nanoseconds % 1000, getpid(), syscall(SYS_gettid), more_fields);
  const ssize_t written = TEMP_FAILURE_RETRY(write(file_.get(), event.data(), event.size()));
  if (written == std::ssize(event) || broken_.exchange(true)) return;
  Alert(SystemError(written < 0 ? errno : ENOSPC, "RCCL_TRACE: the trace ends here").message());
}

}  // namespace rccl
