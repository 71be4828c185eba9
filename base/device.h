// What a rank computes on, as far as memory goes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/backend.h"
#include "base/unique_fd.h"

namespace rccl {

// How memory is allocated, and so how it is shared.
enum class MemoryKind : uint8_t {
  kHost,     // A sealed memfd; on a GPU also pinned and mapped for kernels. The CPU has only this.
  kVirtual,  // Device memory that peers write, from the virtual memory API; shared by descriptor.
  kIpc,      // Device memory that peers write, shared by legacy IPC.
  kPrivate,  // Device memory that is never shared.
  // For the application: as kVirtual, but cached as its other memory is. Its kind() is kVirtual.
  kOrdinaryVirtual,
};

const char* Name(MemoryKind kind);

// What another rank, in this process or another on the host, needs to map a block.
struct MemoryHandle {
  struct Description {  // Plain bytes that travel as they are.
    uint64_t size_bytes = 0;
    MemoryKind kind = MemoryKind::kHost;
    std::array<std::byte, 103> detail{};  // The exporting device's business.
  } description;
  UniqueFd fd;
};

// A block, own or imported. Destroying it unmaps it, which on a GPU may wait for running kernels;
// any thread may do so. It keeps what it needs of its device alive. Memory stays valid while
// anyone maps it, except that a kIpc block must not be destroyed before Retire succeeds.
class Memory {
 public:
  virtual ~Memory() = default;
  // The address for the device's executor: in kernels, on a GPU.
  virtual std::byte* data() const = 0;
  // The address for host code. Null unless the kind is kHost.
  virtual std::byte* host_data() const = 0;
  // What was really taken: the request rounded up to the kind's granularity.
  virtual size_t size_bytes() const = 0;
  virtual MemoryKind kind() const = 0;
  // kFailedPrecondition for an imported or kPrivate block.
  virtual absl::StatusOr<MemoryHandle> Export() const = 0;
  // False while another process would lose the memory with this object. Never blocks. After
  // success, imports may fail.
  virtual bool Retire() const { return true; }

  // Whether the next two work: for kVirtual blocks, and the CPU's. They are not thread-safe.
  virtual bool releasable() const { return false; }
  // Gives the memory back and closes its descriptor, but keeps the addresses.
  virtual void Release() {}
  // After Release, puts memory at the same addresses: new and zeroed for an own block, which passes
  // null, else what the owner has exported since its own Restore. A failure leaves it released.
  virtual absl::Status Restore(const MemoryHandle* /*handle*/) {
    return absl::FailedPreconditionError("this block cannot be released");
  }
};

// A range of the application's memory, widened to whole allocations, that other ranks can map.
// It does not keep the memory alive. Thread-safe.
class Loan {
 public:
  static constexpr size_t kMaxPieces = 64;

  virtual ~Loan() = default;
  virtual std::span<std::byte> range() const = 0;
  // The allocations, which follow each other with no gap.
  virtual size_t piece_count() const = 0;
  virtual absl::StatusOr<MemoryHandle> Export(size_t piece) const = 0;
  // Whether `part` of the range is still the memory that was lent, and not freed or allocated anew.
  // Quick enough for every call; allocates nothing, and may be called during a capture.
  virtual bool Current(std::span<const std::byte> part) const = 0;
};

// The same in every process, unlike an ordinal. All zero and empty for the CPU.
struct DeviceIdentity {
  std::array<uint8_t, 16> uuid{};
  std::string pci_bus_id;
};

// Thread-safe. Works whatever GPU is current, and restores it. Never disturbs a graph capture.
class Device {
 public:
  virtual ~Device() = default;
  virtual Backend backend() const = 0;
  // In this process's numbering. 0 for the CPU.
  virtual int ordinal() const = 0;
  virtual const DeviceIdentity& identity() const = 0;

  // Zeroed and ready when it returns. kUnimplemented if the device lacks the kind; running out of
  // memory is kResourceExhausted and gives the size.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Allocate(size_t size_bytes, MemoryKind kind) = 0;
  // The handle came from a peer, so its contents are checked.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Import(const MemoryHandle& handle) = 0;

  // kUnimplemented, with the reason, for memory that cannot be shared: all that the CPU has.
  virtual absl::StatusOr<std::unique_ptr<Loan>> Lend(std::span<const std::byte> range) = 0;
  // Maps all of a peer's loan, from the handles of its pieces in order. data() is the loan's first
  // byte. The same memory may be borrowed several times, and in the lender's own process.
  virtual absl::StatusOr<std::unique_ptr<Memory>> Borrow(std::span<const MemoryHandle> pieces) = 0;

  // Copies between the host and Memory::data() addresses, and waits for that copy alone.
  virtual absl::Status Write(std::byte* to, std::span<const std::byte> from) = 0;
  virtual absl::Status Read(std::span<std::byte> to, const std::byte* from) = 0;
};

}  // namespace rccl
