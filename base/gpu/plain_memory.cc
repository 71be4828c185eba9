// Memory from Driver::Allocate. Another process maps it by legacy IPC; the process that made a
// handle cannot open it, so ranks in that process share the allocation itself.
#include <sys/random.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <map>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/gpu/gpu_memory.h"
#include "base/lease.h"
#include "base/per_process.h"
#include "base/status.h"

namespace rccl::gpu {
namespace {

// Runtimes pack smaller allocations together, and legacy IPC would share the neighbours too.
constexpr size_t kIpcGranularity = size_t{2} << 20;
constexpr size_t kPrivateGranularity = 256;

// Random, because processes in different containers may have the same id.
using ProcessToken = std::array<uint64_t, 2>;

// MemoryHandle::Description::detail of a kIpc block.
struct Detail {
  ProcessToken process;
  uint64_t allocation_id;  // The directory's, or for a loan the driver's.
  IpcHandle ipc;
  void* lent_address;  // Null unless it is a loan.
};
static_assert(sizeof(Detail) <= sizeof(MemoryHandle::Description::detail));

Detail DetailOf(const MemoryHandle& handle) {
  Detail detail{};
  std::memcpy(&detail, handle.description.detail.data(), sizeof(detail));
  return detail;
}

// An allocation or an opened handle, shared by the blocks that show it. The application's own
// allocations have no `release`.
struct Range {
  Range(Home home, void* address, size_t size_bytes, absl::Status (Driver::*release)(void*))
      : home(std::move(home)), address(address), size_bytes(size_bytes), release(release) {}
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range() {
    if (release == nullptr) return;
    const SetupScope scope = home.Enter();
    (home.driver.*release)(address).IgnoreError();
  }

  const Home home;
  void* const address;
  const size_t size_bytes;
  absl::Status (Driver::* const release)(void*);
  Mapping held_lease;  // Of an opened handle. Outlasts the release.
};

// This process's kIpc allocations. Thread-safe.
class Directory {
 public:
  Directory() {
    if (getentropy(token_.data(), sizeof(token_)) != 0) status_ = SystemError(errno, "getentropy");
  }

  static absl::StatusOr<Directory*> Get() {
    Directory& directory = PerProcess<Directory>();
    RETURN_IF_ERROR(directory.status_);
    return &directory;
  }

  const ProcessToken& token() const { return token_; }

  uint64_t Add(const std::shared_ptr<const Range>& range) {
    const absl::MutexLock lock(&mutex_);
    std::erase_if(ranges_, [](const auto& entry) { return entry.second.expired(); });
    ranges_[++last_id_] = range;
    return last_id_;
  }

  // Null once the allocation is freed.
  std::shared_ptr<const Range> Find(uint64_t id) {
    const absl::MutexLock lock(&mutex_);
    const auto found = ranges_.find(id);
    return found == ranges_.end() ? nullptr : found->second.lock();
  }

 private:
  absl::Status status_;
  ProcessToken token_{};
  absl::Mutex mutex_;
  uint64_t last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, std::weak_ptr<const Range>> ranges_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<MemoryHandle> Describe(Driver& driver, void* address, size_t size_bytes, uint64_t id,
                                      bool lent) {
  ASSIGN_OR_RETURN(const Directory* directory, Directory::Get());
  ASSIGN_OR_RETURN(const IpcHandle ipc, driver.ExportIpc(address));
  const Detail detail{directory->token(), id, ipc, lent ? address : nullptr};
  MemoryHandle handle{{.size_bytes = size_bytes, .kind = MemoryKind::kIpc}, UniqueFd()};
  std::memcpy(handle.description.detail.data(), &detail, sizeof(detail));
  return handle;
}

class PlainMemory final : public DeviceMemory {
 public:
  // `user` may differ from the range's home. Only a block with an id can be exported.
  PlainMemory(const Home& user, std::shared_ptr<const Range> range, MemoryKind kind,
              uint64_t allocation_id = 0, Lease lease = {})
      : DeviceMemory(range->size_bytes, kind),
        user_(user.keep_alive),
        range_(std::move(range)),
        allocation_id_(allocation_id),
        lease_(std::move(lease)) {}

  std::byte* data() const override { return static_cast<std::byte*>(range_->address); }

  absl::StatusOr<MemoryHandle> Export() const override {
    if (allocation_id_ == 0) return NotExportable();
    const SetupScope scope = range_->home.Enter();
    RETURN_IF_ERROR(scope.status());
    ASSIGN_OR_RETURN(MemoryHandle handle, Describe(range_->home.driver, data(), size_bytes(),
                                                   allocation_id_, /*lent=*/false));
    ASSIGN_OR_RETURN(handle.fd, lease_.Offer());
    return handle;
  }

  bool Retire() const override { return lease_.TryEnd(); }

 private:
  const std::shared_ptr<const Device> user_;
  const std::shared_ptr<const Range> range_;
  const uint64_t allocation_id_;
  const Lease lease_;
};

absl::Status WrongSize() { return absl::InvalidArgumentError("the block has another size"); }

absl::Status Freed() { return absl::UnavailableError("its owner has freed the block"); }

// Gives the home device access to the plain memory of device `owner`.
absl::Status Reach(const Home& home, int owner) {
  if (owner == home.ordinal) return absl::OkStatus();
  ASSIGN_OR_RETURN(const bool can, home.driver.CanAccessPeer(home.ordinal, owner));
  if (!can) {
    return absl::UnimplementedError(
        absl::StrCat("GPU ", home.ordinal, " cannot map the memory of GPU ", owner));
  }
  ASSIGN_OR_RETURN(Context context, home.driver.RetainContext(owner));
  absl::Status status = home.driver.EnablePeerAccess(context);
  status.Update(home.driver.ReleaseContext(owner));
  return status;
}

MemoryOr OpenOthers(const Home& home, const IpcHandle& ipc, size_t size_bytes, Mapping lease) {
  ASSIGN_OR_RETURN(void* address, home.driver.OpenIpc(ipc));
  auto range = std::make_shared<Range>(home, address, size_bytes, &Driver::CloseIpc);
  range->held_lease = std::move(lease);
  if (!home.driver.IsAccessible(static_cast<std::byte*>(address) + (size_bytes - 1))) {
    return WrongSize();
  }
  return std::make_unique<PlainMemory>(home, std::move(range), MemoryKind::kIpc);
}

MemoryOr ShareOwn(const Home& home, std::shared_ptr<const Range> range, size_t size_bytes) {
  if (range == nullptr) return Freed();
  if (range->size_bytes != size_bytes) return WrongSize();
  const Home& owner = range->home;
  if (&owner.driver != &home.driver) {
    return absl::UnimplementedError("the block belongs to another GPU runtime");
  }
  RETURN_IF_ERROR(Reach(home, owner.ordinal));
  return std::make_unique<PlainMemory>(home, std::move(range), MemoryKind::kIpc);
}

}  // namespace

MemoryOr AllocatePlain(const Home& home, size_t size_bytes, MemoryKind kind) {
  const bool shared = kind == MemoryKind::kIpc;
  ASSIGN_OR_RETURN(size_bytes,
                   BlockBytes(size_bytes, shared ? kIpcGranularity : kPrivateGranularity));
  ASSIGN_OR_RETURN(void* address, home.driver.Allocate(size_bytes, shared ? Coherence::kPeerWritten
                                                                          : Coherence::kPrivate));
  auto range = std::make_shared<const Range>(home, address, size_bytes, &Driver::Free);
  if (!shared) return std::make_unique<PlainMemory>(home, std::move(range), kind);
  ASSIGN_OR_RETURN(Directory * directory, Directory::Get());
  ASSIGN_OR_RETURN(Lease lease, Lease::Create());
  return std::make_unique<PlainMemory>(home, range, kind, directory->Add(range), std::move(lease));
}

MemoryOr ImportIpc(const Home& home, const MemoryHandle& handle) {
  const size_t size_bytes = handle.description.size_bytes;
  RETURN_IF_ERROR(CheckBlockBytes(size_bytes, kIpcGranularity));
  const Detail detail = DetailOf(handle);
  if (detail.allocation_id == 0 || detail.lent_address != nullptr) {
    return absl::InvalidArgumentError("the handle names no block");
  }
  ASSIGN_OR_RETURN(Directory * directory, Directory::Get());
  if (detail.process == directory->token()) {
    return ShareOwn(home, directory->Find(detail.allocation_id), size_bytes);
  }
  ASSIGN_OR_RETURN(Mapping lease, Lease::Hold(handle.fd));
  return OpenOthers(home, detail.ipc, size_bytes, std::move(lease));
}

absl::StatusOr<MemoryHandle> ExportLentPlain(const Home& home, const Allocation& allocation,
                                             uint64_t id) {
  return Describe(home.driver, allocation.data, allocation.size_bytes, id, /*lent=*/true);
}

MemoryOr BorrowPlain(const Home& home, const MemoryHandle& handle) {
  const size_t size_bytes = handle.description.size_bytes;
  RETURN_IF_ERROR(CheckBlockBytes(size_bytes, 1));
  const Detail detail = DetailOf(handle);
  if (detail.lent_address == nullptr) return absl::InvalidArgumentError("the handle names no loan");
  ASSIGN_OR_RETURN(const Directory* directory, Directory::Get());
  if (detail.process != directory->token()) {
    return OpenOthers(home, detail.ipc, size_bytes, Mapping());
  }
  if (home.driver.AllocationId(detail.lent_address) != detail.allocation_id) return Freed();
  ASSIGN_OR_RETURN(const Allocation allocation, home.driver.AllocationAt(detail.lent_address));
  if (allocation.size_bytes != size_bytes) return WrongSize();
  RETURN_IF_ERROR(Reach(home, allocation.device));
  auto range = std::make_shared<Range>(home, allocation.data, size_bytes, nullptr);
  return std::make_unique<PlainMemory>(home, std::move(range), MemoryKind::kIpc);
}

}  // namespace rccl::gpu
