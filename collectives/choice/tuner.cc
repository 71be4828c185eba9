#include "collectives/choice/tuner.h"

#include <algorithm>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/dynamic_library.h"
#include "base/log.h"
#include "base/plugin_log.h"
#include "base/setting_texts.h"

namespace rccl {
namespace {

constexpr int kProtocols = 3;

std::vector<std::string> FileNames(const std::string& setting) {
  if (setting.empty()) return {"libnccl-tuner.so", "librccl-tuner.so"};
  // To the loader the empty name is the program itself.
  if (setting == "STATIC_PLUGIN") return {""};
  return {setting, absl::StrCat("libnccl-tuner-", setting, ".so"),
          absl::StrCat("librccl-tuner-", setting, ".so")};
}

}  // namespace

// What all versions begin with. The first two functions' parameters depend on the version.
struct Tuner::Plugin {
  // A plugin has types of its own for what the pointers point to.
  template <typename... Arguments>
  __attribute__((no_sanitize("function"))) static bool Call(void (*function)(),
                                                            Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0;
  }

  const char* name;
  void (*init)();
  void (*get_coll_info)();
  void (*finalize)();
};

std::unique_ptr<Tuner> Tuner::Load(const std::string& setting, const Job& job) {
  if (absl::EqualsIgnoreCase(setting, "none")) return nullptr;
  const auto give_up = [&](std::string_view why) {
    Log(setting.empty() ? LogLevel::kInfo : LogLevel::kError,
        absl::StrCat("running without a tuner plugin: ", why), Subsystem::kTuning);
    return nullptr;
  };
  absl::StatusOr<DynamicLibrary> library = DynamicLibrary::Open(FileNames(setting));
  if (!library.ok() && setting.empty() && job.net_plugin) {
    library = DynamicLibrary::Open({&*job.net_plugin, 1});
  }
  if (!library.ok()) return setting.empty() ? nullptr : give_up(library.status().message());
  const std::string name = library->name().empty() ? "the program" : library->name();
  ExportSettingFiles();
  for (int version = 6; version >= 2; --version) {
    const auto* plugin = library->Find<Plugin>(absl::StrCat("ncclTunerPlugin_v", version).c_str());
    if (plugin == nullptr) continue;
    std::unique_ptr<Tuner> tuner(new Tuner(*plugin, version, job.placement.rank_count()));
    if (!tuner->Start(job)) return give_up(absl::StrCat("the one in ", name, " failed to start"));
    Log(LogLevel::kInfo, absl::StrCat("using the tuner plugin in ", name, ", version ", version),
        Subsystem::kTuning);
    return tuner;
  }
  return give_up(absl::StrCat(name, " has none of ncclTunerPlugin_v2 to _v6"));
}

bool Tuner::Start(const Job& job) {
  if (plugin_.init == nullptr || plugin_.get_coll_info == nullptr) return false;
  PluginLogger* const logger = LoggerForPlugins(job.on_amd);
  const size_t ranks = ranks_;
  const size_t hosts = job.placement.host_count();
  domains_[0] = job.placement.host_count();
  domains_[1] = job.placement.smallest_host();
  domains_[2] = job.placement.largest_host();
  started_ = version_ >= 5 ? Plugin::Call(plugin_.init, &context_, job.id, ranks, hosts, logger,
                                          &domains_[0], &constants_[0])
                           : Plugin::Call(plugin_.init, ranks, hosts, logger, &context_);
  return started_;
}

Tuner::~Tuner() {
  if (started_ && plugin_.finalize != nullptr) Plugin::Call(plugin_.finalize, context_);
}

Tuner::Advice Tuner::Ask(NcclFunction function, uint64_t size_bytes, bool has_blocks,
                         const Times& times) {
  // There are no protocols here, so an algorithm has one time for all.
  float table[kNcclAlgorithms][kProtocols];
  for (int row = 0; row < kNcclAlgorithms; ++row) std::ranges::fill(table[row], times[row]);
  const int kind = static_cast<int>(function);
  const size_t bytes = size_bytes * (has_blocks ? ranks_ : 1);
  // What ranks have grouped or registered may differ, so the plugin always hears of a lone call on
  // plain buffers.
  constexpr int kCalls = 1;
  Advice advice;
  int named = -1;
  int protocol = -1;
  const absl::MutexLock lock(&mutex_);
  const auto ask = [&](auto... rest) {
    return Plugin::Call(plugin_.get_coll_info, context_, kind, bytes, rest..., &advice.blocks);
  };
  const bool ok = version_ == 2   ? ask(0, 0, kCalls, &named, &protocol)
                  : version_ == 3 ? ask(kCalls, &table[0][0], kNcclAlgorithms, kProtocols)
                                  : ask(kCalls, &table[0][0], kNcclAlgorithms, kProtocols, 0);
  if (!ok) return {};
  if (named >= 0 && named < kNcclAlgorithms) table[named][0] = 0;

  bool changed = false;
  float least = 0;
  for (int row = 0; row < kNcclAlgorithms; ++row) {
    if (times[row] < 0) continue;
    for (const float time : table[row]) {
      changed |= time != times[row];
      if (!(time >= 0) || (advice.algorithm && time >= least)) continue;
      least = time;
      advice.algorithm = static_cast<NcclAlgorithm>(row);
    }
  }
  if (!changed) advice.algorithm.reset();
  return advice;
}

}  // namespace rccl
