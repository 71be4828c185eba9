// A net plugin's connections.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "transport/fabric/fabric.h"
#include "transport/plugin/abi.h"

namespace rccl::plugin {

// A plugin's functions.
struct Binding {
  // Says which call failed, with the warning that the plugin gave for it.
  absl::Status Check(Result result, std::string_view call) const;

  const Table& table;
  const int version;
  // Held for all calls but those that move data. Communicators share a context here, which plugins
  // do not expect of several threads.
  absl::Mutex mutex{};
};

// Takes over `end`, a sendComm or recvComm.
std::unique_ptr<FabricEnd> AdoptEnd(std::shared_ptr<Binding> binding, void* end, bool sends);

}  // namespace rccl::plugin
