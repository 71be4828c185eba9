// Finds the libraries that the tool opens, and their symbols.
#pragma once

#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "base/dynamic_library.h"

namespace rccl::perf {

// Opens the first of `candidates` that exists, or else the last, which may be a soname. A broken
// file is not passed over, or another library would be timed in its name. A failure is
// kInvalidArgument.
absl::StatusOr<DynamicLibrary> OpenFirstPresent(std::span<const std::string> candidates);

// Opens the library that a user has named, or, if `path` is empty, the one installed with the
// program.
absl::StatusOr<DynamicLibrary> OpenNcclLibrary(const std::string& path);

// Sets `pointer` to the symbol, or to null.
template <typename T>
void Find(const DynamicLibrary& library, const char* symbol, T*& pointer) {
  pointer = library.Find<T>(symbol);
}

template <typename T>
absl::Status Require(const DynamicLibrary& library, const char* symbol, T*& pointer) {
  Find(library, symbol, pointer);
  return pointer != nullptr ? absl::OkStatus()
                            : absl::InvalidArgumentError(library.name() + " lacks " + symbol);
}

// The absolute path of the file that defines `symbol`.
std::string FileOf(const DynamicLibrary& library, const char* symbol);

// The folder that holds the program of `process` (an id, or "self"), with a final slash. Empty if
// it is unknown.
std::string ProgramFolder(const std::string& process);

}  // namespace rccl::perf
