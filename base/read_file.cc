#include "base/read_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/escaping.h"
#include "base/status.h"
#include "base/unique_fd.h"

namespace rccl {

absl::StatusOr<std::string> ReadFileUpTo(const std::string& path, size_t most_bytes) {
  const std::string name = absl::Utf8SafeCHexEscape(path);
  // Opening a pipe would otherwise wait for a writer that may never come.
  const UniqueFd file(TEMP_FAILURE_RETRY(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)));
  if (!file.valid() || fcntl(file.get(), F_SETFL, 0) != 0) return SystemError(errno, name);
  std::string text;
  while (text.size() <= most_bytes) {
    char piece[16384];
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), piece, sizeof piece));
    if (count < 0) return SystemError(errno, name);
    if (count == 0) break;
    text.append(piece, count);
  }
  return text;
}

}  // namespace rccl
