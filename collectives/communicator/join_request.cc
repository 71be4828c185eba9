#include "collectives/communicator/join_request.h"

#include <atomic>

#include "absl/strings/str_cat.h"
#include "base/gpu/select_driver.h"
#include "base/log.h"
#include "base/status.h"
#include "base/stray_settings.h"
#include "collectives/communicator/networks.h"
#include "collectives/communicator/runtime.h"

namespace rccl {

absl::StatusOr<Settings> LoadSettings() {
  const SettingTexts texts = GatherSettingTexts();
  ASSIGN_OR_RETURN(Settings settings, ParseSettings(texts));
  ConfigureLog(settings.debug, settings.debug_file, settings.debug_subsystems);
  if (static std::atomic_flag said; LogEnabled(LogLevel::kVersion) && !said.test_and_set()) {
    Log(LogLevel::kVersion,
        "an independent implementation of the NCCL 2.32.3 and RCCL interfaces, not AMD's or "
        "NVIDIA's");
  }
  LogIgnoredSettings(texts);
  return settings;
}

absl::StatusOr<UniqueId> MakeUniqueId() {
  ASSIGN_OR_RETURN(const Settings settings, LoadSettings());
  ASSIGN_OR_RETURN(const std::shared_ptr<Runtime> runtime, Runtime::Acquire(settings));
  return runtime->MakeId();
}

absl::StatusOr<UniqueId> MakeIdForJob() {
  ASSIGN_OR_RETURN(const Settings settings, LoadSettings());
  if (settings.comm_id.empty()) return MakeUniqueId();
  return ControlPlane::MakeIdAt(settings.comm_id, settings.job_token);
}

absl::StatusOr<JoinRequest> JoinRequest::ForDevice(std::optional<int> device) {
  JoinRequest request;
  ASSIGN_OR_RETURN(request.settings, LoadSettings());
  ASSIGN_OR_RETURN(request.driver, gpu::SelectDriver(request.settings.device));
  request.plugin = &PluginNetwork(
      request.settings, request.driver != nullptr && request.driver->backend() == Backend::kHip);
  // Even one that is refused may have set some.
  if (request.plugin->fabric != nullptr || !request.plugin->warnings.empty()) {
    ASSIGN_OR_RETURN(request.settings, LoadSettings());
  }
  if (request.driver == nullptr) {
    // The CPU is as many devices as the application likes.
    request.device = device.value_or(0);
    if (request.device >= 0) return request;
    return absl::InvalidArgumentError(absl::StrCat("device ", request.device, " is negative"));
  }
  if (!device) {
    ASSIGN_OR_RETURN(request.device, request.driver->CurrentDevice());
    return request;
  }
  ASSIGN_OR_RETURN(const int count, request.driver->DeviceCount());
  if (*device < 0 || *device >= count) {
    return absl::InvalidArgumentError(
        absl::StrCat("device ", *device, " is not one of this process's ", count));
  }
  request.device = *device;
  return request;
}

}  // namespace rccl
