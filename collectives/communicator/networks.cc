#include "collectives/communicator/networks.h"

#include <algorithm>
#include <list>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "base/log.h"
#include "base/per_process.h"
#include "base/status.h"
#include "transport/plugin/loader.h"
#include "transport/verbs/verbs_fabric.h"

namespace rccl {
namespace {

template <typename T>
struct Guarded {
  absl::Mutex mutex;
  T value ABSL_GUARDED_BY(mutex);
};

absl::Status Adopt(std::shared_ptr<Fabric> fabric, Network& network) {
  ASSIGN_OR_RETURN(const int count, fabric->NicCount());
  for (int nic = 0; nic < count; ++nic) {
    ASSIGN_OR_RETURN(FabricNic found, fabric->Nic(nic));
    // The plugin may have been started before, and have fused some.
    if (found.members.size() > 1 && std::ranges::max(found.members) < nic) break;
    network.nics.push_back(std::move(found));
  }
  network.fabric = std::move(fabric);
  return absl::OkStatus();
}

}  // namespace

const Network& PluginNetwork(const Settings& settings, bool on_amd) {
  auto& plugins = PerProcess<Guarded<std::map<std::pair<std::string, std::string>, Network>>>();
  const absl::MutexLock lock(&plugins.mutex);
  const auto [entry, first] = plugins.value.try_emplace({settings.net_plugin, settings.net});
  Network& network = entry->second;
  if (!first) return network;
  plugin::Loaded loaded = plugin::Load(settings.net_plugin, settings.net, on_amd);
  network.warnings = std::move(loaded.refusals);
  if (loaded.fabric != nullptr) {
    const absl::Status status = Adopt(loaded.fabric, network);
    if (status.ok()) {
      network.plugin_file = loaded.file;
      Log(LogLevel::kInfo,
          absl::StrCat("started the net plugin \"", loaded.fabric->name(), "\" in ", loaded.file,
                       ", version ", loaded.version),
          Subsystem::kNet);
    } else {
      network.warnings.emplace_back(status.message());
    }
  }
  network.absence = absl::StrJoin(network.warnings, "; ");
  return network;
}

absl::StatusOr<const Network*> VerbsNetwork(const Settings& settings) {
  auto& opened = PerProcess<Guarded<std::list<std::pair<Settings, Network>>>>();
  const absl::MutexLock lock(&opened.mutex);
  for (const auto& [known, network] : opened.value) {
    if (known == settings) return &network;
  }
  Network network;
  absl::StatusOr<std::unique_ptr<Fabric>> fabric = MakeVerbsFabric(settings);
  if (absl::IsNotFound(fabric.status())) {
    network.absence = fabric.status().message();
    if (!settings.ib_disable && HostHasRdmaNics()) {
      network.warnings = {"using TCP on a host with RDMA NICs: " + network.absence};
    }
  } else {
    RETURN_IF_ERROR(fabric.status());
    RETURN_IF_ERROR(Adopt(*std::move(fabric), network));
  }
  return &opened.value.emplace_back(settings, std::move(network)).second;
}

void WarnOnce(const std::string& text) {
  auto& told = PerProcess<Guarded<std::set<std::string>>>();
  const absl::MutexLock lock(&told.mutex);
  if (told.value.insert(text).second) Log(LogLevel::kError, text);
}

}  // namespace rccl
