// Everything that decides what kind of communicator a rank makes, but for who is in it.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "base/gpu/driver.h"
#include "base/settings.h"
#include "transport/control/team.h"

namespace rccl {

// The parts of an ncclConfig_t that have an effect.
struct CommunicatorConfig {
  bool blocking = true;
  std::optional<int> min_ctas;
  std::optional<int> max_ctas;
};

struct JoinRequest {
  // Reads the settings, and binds `device`, or else the calling thread's current one.
  static absl::StatusOr<JoinRequest> ForDevice(std::optional<int> device);

  Settings settings;
  gpu::Driver* driver = nullptr;  // Null for the CPU.
  int device = 0;
  CommunicatorConfig config;
};

// Reads the settings and sets the log up by them.
absl::StatusOr<Settings> LoadSettings();

// Touches no GPU runtime, so the process may fork afterwards.
absl::StatusOr<UniqueId> MakeUniqueId();

}  // namespace rccl
