#include "tools/perf/loading.h"

#include <dlfcn.h>
#include <unistd.h>

#include <climits>
#include <cstdlib>
#include <vector>

#include "base/status.h"

namespace rccl::perf {
namespace {

std::string RealPath(const std::string& path) {
  char resolved[PATH_MAX];
  return realpath(path.c_str(), resolved) != nullptr ? resolved : "";
}

std::vector<std::string> Candidates(const std::string& path) {
  if (path.empty()) return {ProgramFolder("self") + "../lib/librccl.so.1", "librccl.so.1"};
  // dlopen alone would not look for a bare name in the working directory.
  if (path.find('/') == std::string::npos) return {"./" + path, path};
  return {path};
}

}  // namespace

absl::StatusOr<DynamicLibrary> OpenFirstPresent(std::span<const std::string> candidates) {
  while (candidates.size() > 1 && access(candidates.front().c_str(), F_OK) != 0) {
    candidates = candidates.subspan(1);
  }
  absl::StatusOr<DynamicLibrary> library = DynamicLibrary::Open(candidates.first(1));
  if (!library.ok()) return absl::InvalidArgumentError(library.status().message());
  return library;
}

absl::StatusOr<DynamicLibrary> OpenNcclLibrary(const std::string& path) {
  absl::StatusOr<DynamicLibrary> library = OpenFirstPresent(Candidates(path));
  if (library.ok() || !path.empty()) return library;
  return WithContext(library.status(), "name the library with --library");
}

std::string FileOf(const DynamicLibrary& library, const char* symbol) {
  Dl_info info = {};
  return dladdr(library.Find<void>(symbol), &info) != 0 ? RealPath(info.dli_fname) : library.name();
}

std::string ProgramFolder(const std::string& process) {
  const std::string program = RealPath("/proc/" + process + "/exe");
  return program.substr(0, program.rfind('/') + 1);
}

}  // namespace rccl::perf
