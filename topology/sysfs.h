// What Linux tells of the hardware.
#pragma once

#include <string>
#include <utility>

#include "topology/machine.h"

namespace rccl::topology {

// Each function adds to a machine, which then needs tidying. What cannot be read stays unknown.
class Sysfs {
 public:
  // `root` is where sysfs is mounted.
  explicit Sysfs(std::string root) : root_(std::move(root)) {}

  void AddNumaNodes(Machine& machine) const;

  // The device with the switches above it.
  void AddPciDevice(const BusId& id, Machine& machine) const;

  // All of AMD's and NVIDIA's, whether or not the process may use them, with what AMD's kernel
  // driver says of their chips and xGMI links.
  void AddGpus(Machine& machine) const;

  // The active RDMA ports; with none, the IP interfaces that are up and have a device; with none of
  // those either, as in a container, the virtual ones.
  void AddNics(Machine& machine) const;

 private:
  void AddKfdFacts(Machine& machine) const;

  std::string root_;
};

}  // namespace rccl::topology
