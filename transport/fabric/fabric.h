// A network as NCCL's net plugin ABI sees one: NICs that fuse, registered memory, and one-way
// connections on which a posted receive is a credit. Only Deregister and destructors may wait.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "transport/net/net.h"

namespace rccl {

inline constexpr size_t kMaxFusedNics = 8;
// The buffers of one receive.
inline constexpr size_t kMaxGroupBuffers = 8;
// A request reports sizes as an `int`.
inline constexpr size_t kMaxFabricBytes = INT32_MAX;

struct FabricNic {
  std::string name{};
  std::string pci_path{};  // In sysfs. Empty if it is made in software.
  uint64_t guid = 0;
  int port = 0;
  int speed_mbit_s = 0;
  float latency_us = 0;
  bool infiniband = false;
  bool takes_gpu_memory = false;  // By its address.
  bool takes_dma_buf = false;
  std::optional<int> rail{};
  std::optional<int> plane{};
  size_t max_group_buffers = kMaxGroupBuffers;
  std::vector<int> members{};  // Its own number, unless it was fused.
};

struct FabricMemory {
  std::span<std::byte> bytes;
  bool on_gpu = false;
  int dma_buf = -1;  // A descriptor, which may be closed after Register.
  uint64_t dma_buf_offset = 0;
};

struct FabricBuffer {
  std::span<std::byte> bytes;
  int tag = 0;
  void* registration = nullptr;  // Of this end. An empty buffer needs none.
};

inline absl::Status CheckGroupSize(size_t buffers, bool sends) {
  const size_t most = sends ? 1 : kMaxGroupBuffers;
  if (buffers >= 1 && buffers <= most) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("a request has from 1 to ", most, " buffers, not ", buffers));
}

// Belongs to its end.
class FabricRequest {
 public:
  virtual ~FabricRequest() = default;
  // Makes progress. True once it is done, which retires it and, unless `sizes` is null, stores
  // the size of each of its messages. A send that is done is delivered even if its end closes next.
  virtual absl::StatusOr<bool> Test(int* sizes) = 0;
};

// For one thread at a time. Once the peer is gone every call that needs it is kUnavailable.
// Destroying an end ends its requests and registrations.
class FabricEnd {
 public:
  virtual ~FabricEnd() = default;

  virtual absl::StatusOr<void*> Register(const FabricMemory& memory) = 0;
  // Afterwards the network does not touch the memory.
  virtual absl::Status Deregister(void* registration) = 0;

  // A receiver offers a group of buffers. A sender gives one message, which goes to the buffer with
  // its tag in the oldest unfilled group, and must stay untouched until it is done. One longer than
  // that buffer is kFailedPrecondition. Null means "try again".
  virtual absl::StatusOr<FabricRequest*> Post(std::span<const FabricBuffer> buffers) = 0;
  // Makes what has arrived in these buffers visible to the GPU. Null if there is nothing to do.
  virtual absl::StatusOr<FabricRequest*> Flush(std::span<const FabricBuffer> buffers) = 0;
};

// A listener, which accepts one sender, or a connector. Each needs the other to be asked too.
class FabricOpening {
 public:
  virtual ~FabricOpening() = default;
  // Null until connected.
  virtual absl::StatusOr<std::unique_ptr<FabricEnd>> Finish() = 0;
};

// Thread-safe. What it returns does not depend on its lifetime.
class Fabric {
 public:
  virtual ~Fabric() = default;

  // What NCCL_NET calls it.
  virtual std::string name() const = 0;
  virtual absl::StatusOr<int> NicCount() = 0;
  virtual absl::StatusOr<FabricNic> Nic(int nic) = 0;
  // 1 if it cannot fuse.
  virtual size_t max_members() const = 0;
  // Adds a NIC that is made of real ones. A bad list is kFailedPrecondition.
  virtual absl::StatusOr<int> Fuse(std::span<const int> members) = 0;

  virtual absl::StatusOr<std::unique_ptr<FabricOpening>> Listen(int nic, NetHandle& handle) = 0;
  // `traffic_class` is an ncclConfig_t's.
  virtual absl::StatusOr<std::unique_ptr<FabricOpening>> Connect(
      int nic, const NetHandle& handle, std::optional<int> traffic_class) = 0;
};

}  // namespace rccl
