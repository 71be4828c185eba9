// An application's kernel that keeps its compute units for as long as the host likes.
#include "toolchain/device.h"
// device.h comes first.
#include "tests/harness/crowd_arguments.h"

namespace rccl::test {

DEVICE_KERNEL(Crowd, CrowdArgument) {
  if (device::ThreadIndex() == 0) {
    // Relaxed: neither word publishes anything.
    device::StoreRelaxed(argument.started + device::BlockIndex(), 1);
    while (device::LoadRelaxed(argument.gate) == 0) device::Pause();
  }
  device::Barrier();
}

}  // namespace rccl::test
