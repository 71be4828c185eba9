// NVLink links, from NVIDIA's management library.
#pragma once

#include "absl/status/statusor.h"
#include "topology/machine.h"

namespace rccl::topology {

// The few functions that we call, as nvml.h declares them, so that the build needs no such header.
// Each returns 0 for success.
struct Nvml {
  using Device = struct OpaqueNvmlDevice*;
  struct PciInfo {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
  };
  enum RemoteType : unsigned { kGpu, kCpu, kSwitch };

  // kNotFound without the library.
  static absl::StatusOr<Nvml> Open();

  // Gives each of NVIDIA's GPUs its architecture and links.
  absl::Status AddLinks(Machine& machine) const;

  int (*init)();
  int (*shutdown)();
  int (*device_count)(unsigned* count);
  int (*device_at)(unsigned index, Device* device);
  int (*pci_info)(Device device, PciInfo* info);
  int (*compute_capability)(Device device, int* major, int* minor);
  int (*link_state)(Device device, unsigned link, unsigned* active);
  int (*remote_pci_info)(Device device, unsigned link, PciInfo* info);
  int (*remote_type)(Device device, unsigned link, unsigned* type);  // Null in old drivers.
};

}  // namespace rccl::topology
