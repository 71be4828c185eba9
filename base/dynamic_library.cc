#include "base/dynamic_library.h"

#include <dlfcn.h>
#include <link.h>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace rccl {
namespace {

constexpr std::string_view kAbsent = "not found";

}  // namespace

absl::StatusOr<DynamicLibrary> DynamicLibrary::Open(std::span<const std::string> names) {
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
      return DynamicLibrary(handle, name);
    }
  }
  std::string reason;
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), RTLD_NOW)) return DynamicLibrary(handle, name);
    // A library that is there but broken says more than one that is absent.
    const char* error = dlerror();
    const bool absent = error == nullptr || absl::StartsWith(error, name + ": cannot open");
    if (!absent && reason.empty()) reason = error;
  }
  return absl::NotFoundError(absl::StrCat("cannot load ", absl::StrJoin(names, " or "), ": ",
                                          reason.empty() ? kAbsent : reason));
}

bool DynamicLibrary::IsAbsence(const absl::Status& error) {
  return error.message().ends_with(absl::StrCat(": ", kAbsent));
}

std::optional<std::string> DynamicLibrary::LoadedPath(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    std::optional<std::string> path;
  } search{prefix, std::nullopt};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* argument) {
        auto& search = *static_cast<Search*>(argument);
        const std::string_view path = info->dlpi_name == nullptr ? "" : info->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with(search.prefix)) return 0;
        search.path = path;
        return 1;
      },
      &search);
  return search.path;
}

void* DynamicLibrary::Address(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) dlerror();  // Or the application would take the error for its own.
  return address;
}

}  // namespace rccl
