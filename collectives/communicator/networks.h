// The networks that the process has opened besides TCP. They stay open for its life. Thread-safe.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/settings.h"
#include "transport/fabric/fabric.h"

namespace rccl {

struct Network {
  std::shared_ptr<Fabric> fabric;  // Null if it cannot be used.
  std::vector<FabricNic> nics;     // Those that it began with.
  std::optional<std::string> plugin_file;
  std::vector<std::string> warnings;  // For a job that would have used it.
  std::string absence;                // Why it cannot be used, if that is known.
};

// Starting a plugin may change the environment.
const Network& PluginNetwork(const Settings& settings, bool on_amd);
// Fails only for a bad setting or a fault of the system.
absl::StatusOr<const Network*> VerbsNetwork(const Settings& settings);

// Logs `text` as an error, the first time.
void WarnOnce(const std::string& text);

}  // namespace rccl
