#include "transport/verbs/library.h"

#include <type_traits>

#include "absl/strings/str_cat.h"
#include "base/dynamic_library.h"
#include "base/status.h"

namespace rccl::verbs {

absl::StatusOr<Library> Library::Open() {
  const std::string names[] = {"libibverbs.so.1", "libibverbs.so"};
  ASSIGN_OR_RETURN(const DynamicLibrary file, DynamicLibrary::Open(names));
  Library library;
  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function*& field, const char* symbol) {
    field = file.Find<Function>(symbol);
    if (field == nullptr) missing = symbol;
  };
#define RCCL_VERBS_FIND(name) find(library.name, "ibv_" #name);
  RCCL_VERBS_REQUIRED(RCCL_VERBS_FIND)
  if (missing != nullptr) return absl::NotFoundError(absl::StrCat(file.name(), " lacks ", missing));
  RCCL_VERBS_OPTIONAL(RCCL_VERBS_FIND)
#undef RCCL_VERBS_FIND
  find(library.query_gid_ex, "_ibv_query_gid_ex");
  return library;
}

}  // namespace rccl::verbs
