#include "tests/harness/holdings.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "tests/harness/report.h"

namespace rccl::test {

Holdings::Holdings() {
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::string name = std::filesystem::read_symlink(entry, gone);
    // The library keeps NCCL_DEBUG_FILE open.
    if (!name.starts_with("/memfd:log")) descriptors.push_back(std::move(name));
  }
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    if (std::getline(std::ifstream(entry.path() / "comm"), name) && name != "fake-gpu") {
      threads.push_back(name);
    }
  }
}

std::string Holdings::Describe() const {
  return absl::StrCat("descriptors {", absl::StrJoin(descriptors, " "), "} and threads {",
                      absl::StrJoin(threads, " "), "}");
}

void ExpectReturnTo(const Holdings& before) {
  Step("waiting for descriptors and threads to go");
  const absl::Time deadline = absl::Now() + absl::Seconds(15);
  for (Holdings now; now.descriptors.size() > before.descriptors.size() ||
                     now.threads.size() > before.threads.size();
       now = Holdings()) {
    if (absl::Now() > deadline) {
      GiveUp(absl::StrCat("the process has ", now.Describe(), ", but had ", before.Describe()));
    }
    absl::SleepFor(absl::Milliseconds(2));
  }
}

int64_t SharedBytes(std::string_view name) {
  const std::string prefix = absl::StrCat("/memfd:", name);
  std::map<uint64_t, int64_t> bytes_by_inode;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (!absl::StrContains(line, prefix)) continue;
    uint64_t begin = 0;
    uint64_t end = 0;
    uint64_t offset = 0;
    uint64_t inode = 0;
    char dash = 0;
    std::string unused;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> unused >> offset >> unused >>
        std::dec >> inode;
    int64_t& bytes = bytes_by_inode[inode];
    bytes = std::max(bytes, static_cast<int64_t>(offset + end - begin));
  }
  std::error_code gone;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat file = {};
    if (std::filesystem::read_symlink(entry, gone).string().starts_with(prefix) &&
        stat(entry.path().c_str(), &file) == 0 && S_ISREG(file.st_mode)) {
      bytes_by_inode[file.st_ino] = std::max(bytes_by_inode[file.st_ino], file.st_size);
    }
  }
  int64_t total = 0;
  for (const auto& [inode, bytes] : bytes_by_inode) total += bytes;
  return total;
}

}  // namespace rccl::test
