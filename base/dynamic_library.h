// Shared libraries that are opened when needed, so that ours loads without them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"

namespace rccl {

// A library stays loaded for the life of the process. Copyable and thread-safe.
class DynamicLibrary {
 public:
  // The first of `names` (sonames or paths) that loads, preferring any that the process has
  // already. kNotFound, with the loader's reason, if none does.
  static absl::StatusOr<DynamicLibrary> Open(std::span<const std::string> names);
  // Whether that error means that none is there, rather than that one is broken.
  static bool IsAbsence(const absl::Status& error);

  // The path of a loaded library whose file name starts with `prefix`, wherever it came from.
  static std::optional<std::string> LoadedPath(std::string_view prefix);

  // The name that opened it.
  const std::string& name() const { return name_; }

  // Null if the library has no such symbol.
  template <typename Function>
  Function* Find(const char* symbol) const {
    return reinterpret_cast<Function*>(Address(symbol));
  }

 private:
  DynamicLibrary(void* handle, std::string name) : handle_(handle), name_(std::move(name)) {}
  void* Address(const char* symbol) const;

  void* handle_;
  std::string name_;
};

}  // namespace rccl
