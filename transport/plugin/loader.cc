#include "transport/plugin/loader.h"

#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "base/dynamic_library.h"
#include "base/setting_texts.h"
#include "base/status.h"
#include "transport/plugin/plugin_fabric.h"

namespace rccl::plugin {
namespace {

// The empty entry stands for the default.
std::vector<std::string> FileNames(std::string_view entry, bool on_amd) {
  // To the loader the empty name is the program itself.
  if (entry == "STATIC_PLUGIN") return {""};
  std::vector<std::string> names;
  if (!entry.empty()) names.emplace_back(entry);
  for (const bool amds : {on_amd, !on_amd}) {
    names.push_back(
        absl::StrCat(amds ? "librccl-net" : "libnccl-net", entry.empty() ? "" : "-", entry, ".so"));
  }
  return names;
}

// Leaves `loaded` alone if no plugin is wanted.
absl::Status Start(const DynamicLibrary& library, const std::string& wanted_name, bool on_amd,
                   Loaded& loaded) {
  for (int version = kNewestVersion; version >= kOldestVersion; --version) {
    const auto* table = library.Find<const Table>(absl::StrCat("ncclNetPlugin_v", version).c_str());
    if (table == nullptr) continue;
    // A plugin may take its name as it starts, so only a wish for a built-in network saves that.
    const auto wanted = [&](std::string_view name) {
      return absl::EqualsIgnoreCase(name, wanted_name);
    };
    if ((wanted("IB") || wanted("Socket")) && !wanted(absl::NullSafeStringView(table->name))) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(std::unique_ptr<Fabric> fabric, StartFabric(*table, version, on_amd));
    if (!wanted_name.empty() && !wanted(fabric->name())) {
      return absl::NotFoundError(absl::StrCat("its name is \"", fabric->name(), "\""));
    }
    loaded.fabric = std::move(fabric);
    loaded.file = library.name();
    loaded.version = version;
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      absl::StrCat("it has none of ncclNetPlugin_v", kOldestVersion, " to _v", kNewestVersion));
}

}  // namespace

Loaded Load(const std::string& setting, const std::string& wanted_name, bool on_amd) {
  std::vector<std::string_view> entries = absl::StrSplit(setting, ',', absl::SkipWhitespace());
  if (entries.empty()) entries.emplace_back();
  Loaded loaded;
  for (std::string_view entry : entries) {
    entry = absl::StripAsciiWhitespace(entry);
    if (loaded.fabric != nullptr || absl::EqualsIgnoreCase(entry, "none")) break;
    const std::vector<std::string> names = FileNames(entry, on_amd);
    const absl::StatusOr<DynamicLibrary> library = DynamicLibrary::Open(names);
    if (!library.ok() && entry.empty() && DynamicLibrary::IsAbsence(library.status())) break;
    if (library.ok()) ExportSettingFiles();
    const absl::Status status =
        library.ok() ? Start(*library, wanted_name, on_amd, loaded) : library.status();
    if (status.ok()) continue;
    const std::string_view shown =
        library.ok() && !library->name().empty() ? library->name() : entry;
    loaded.refusals.push_back(absl::StrCat("the net plugin ", shown, shown.empty() ? "" : " ",
                                           "is not used: ", status.message()));
  }
  return loaded;
}

}  // namespace rccl::plugin
