// NCCL's tuner plugins, of versions 2 to 6.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "base/algorithm_rules.h"
#include "topology/placement.h"

namespace rccl {

// One communicator's. Thread-safe.
class Tuner {
 public:
  struct Job {
    uint64_t id;
    const Placement& placement;
    bool on_amd;                              // RCCL numbers the levels of its log otherwise.
    std::optional<std::string> net_plugin{};  // Its file, which may have a tuner too.
  };

  // In microseconds, by NcclAlgorithm.
  using Times = std::array<float, kNcclAlgorithms>;
  static constexpr float kUnavailable = -1;

  struct Advice {
    // One that was available. Nothing if the plugin left the times alone, or failed.
    std::optional<NcclAlgorithm> algorithm;
    int blocks = 0;  // 0 if it does not say.
  };

  // `setting` is NCCL_TUNER_PLUGIN. Null if there is no plugin, or it fails to start; that is
  // logged.
  static std::unique_ptr<Tuner> Load(const std::string& setting, const Job& job);
  ~Tuner();

  // `size_bytes` is of one rank's block, if the collective has those.
  Advice Ask(NcclFunction function, uint64_t size_bytes, bool has_blocks, const Times& times);

 private:
  struct Plugin;

  Tuner(const Plugin& plugin, int version, int ranks)
      : plugin_(plugin), version_(version), ranks_(ranks) {}
  bool Start(const Job& job);

  const Plugin& plugin_;
  const int version_;
  const int ranks_;
  absl::Mutex mutex_;  // Held while the plugin runs.
  bool started_ = false;
  void* context_ = nullptr;
  // Those of NCCL's own model, which a plugin may write. Nothing here reads them.
  double constants_[7 * 3 + 3 * 7 * 3 + 5 * 4 * 3] = {};
  int domains_[3] = {};  // How many groups of linked GPUs; the least and the most ranks in one.
};

}  // namespace rccl
