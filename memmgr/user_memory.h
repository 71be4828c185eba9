// The memory that applications get from the library, and the lending of any of theirs.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/device.h"
#include "base/gpu/driver.h"

namespace rccl {

// All of these are thread-safe and need no communicator. A forked child starts with no memory, and
// nothing is torn down at exit.

// On the current device of `driver`, or on the host if that is null. Virtual memory if that is
// wanted and the GPU has it, else plain. Aligned to 4,096 bytes. Out of memory is
// kResourceExhausted, with the size.
absl::StatusOr<std::byte*> AllocateUserMemory(gpu::Driver* driver, size_t size_bytes,
                                              bool virtual_memory);
// Any other address than one that the above gave is kInvalidArgument.
absl::Status FreeUserMemory(void* address);

// As Device::Lend, but the CPU can lend any one block that AllocateUserMemory gave. While the loan
// lives, FreeUserMemory of any of its memory first calls `on_free`, with no lock held. Destroying
// the loan does not wait for another thread's call, so `on_free` must keep alive what it uses.
absl::StatusOr<std::unique_ptr<Loan>> LendUserMemory(Device& device,
                                                     std::span<const std::byte> range,
                                                     std::function<void()> on_free);

}  // namespace rccl
