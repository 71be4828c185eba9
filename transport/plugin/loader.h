// Finds and starts the plugins that NCCL_NET_PLUGIN names.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/fabric/fabric.h"

namespace rccl::plugin {

struct Loaded {
  std::shared_ptr<Fabric> fabric;  // Null if none started.
  std::string file;                // As the dynamic loader takes it.
  int version = 0;
  std::vector<std::string> refusals;  // Of those that were found or named, and are not used.
};

// The first that starts and has `wanted_name`, if that is not empty. A plugin may change the
// environment.
Loaded Load(const std::string& setting, const std::string& wanted_name, bool on_amd);

}  // namespace rccl::plugin
