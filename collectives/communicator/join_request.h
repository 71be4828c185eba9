// Everything that decides what kind of communicator a rank makes, but for who is in it.
#pragma once

#include <memory>
#include <optional>
#include <string>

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
  int cta_policy = 0;  // NCCL_CTA_POLICY_ flags.
  // Whether children of that kind keep their memory in this one's ledger.
  bool split_share = false;
  bool shrink_share = false;
  std::string net_name{};
  std::optional<int> traffic_class{};
};

struct Network;
struct SharedLedger;

struct JoinRequest {
  // Starts any net plugin, reads the settings, and binds `device`, or else the calling thread's
  // current one.
  static absl::StatusOr<JoinRequest> ForDevice(std::optional<int> device);

  Settings settings;
  gpu::Driver* driver = nullptr;  // Null for the CPU.
  int device = 0;
  const Network* plugin = nullptr;
  CommunicatorConfig config;
  std::weak_ptr<SharedLedger> ledger;  // The parent's, if it shares that.
};

// Reads the settings and sets the log up by them.
absl::StatusOr<Settings> LoadSettings();

// Opens a rendezvous in this process. Touches no GPU runtime, so the process may fork afterwards.
absl::StatusOr<UniqueId> MakeUniqueId();
// The same, unless NCCL_COMM_ID says where ranks meet.
absl::StatusOr<UniqueId> MakeIdForJob();

}  // namespace rccl
