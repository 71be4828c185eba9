#include "transport/verbs/device.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl::verbs {

absl::StatusOr<std::shared_ptr<Device>> Device::Open(const Library& library, ibv_device* device,
                                                     std::shared_ptr<Keeper> keeper,
                                                     bool relaxed_ordering) {
  std::shared_ptr<Device> self(new Device(library, std::move(keeper)));
  self->name_ = device->name;
  self->folder_ = device->ibdev_path;
  self->relaxed_ordering_ = relaxed_ordering;
  if (char path[PATH_MAX]; realpath((self->folder_ + "/device").c_str(), path) != nullptr &&
                           access(absl::StrCat(path, "/vendor").c_str(), F_OK) == 0) {
    self->pci_path_ = path;
  }
  self->context_ = library.open_device(device);
  if (self->context_ == nullptr) return self->Failure(errno, "opening it");
  if (const int error = library.query_device(self->context_, &self->limits_)) {
    return self->Failure(error, "asking for its limits");
  }
  self->domain_ = library.alloc_pd(self->context_);
  if (self->domain_ == nullptr) return self->Failure(errno, "making a protection domain");

  const int events = self->context_->async_fd;
  if (fcntl(events, F_SETFL, O_NONBLOCK) != 0) return self->Failure(errno, "watching its events");
  self->duty_ = self->keeper_->Add([raw = self.get()] {
    raw->ReadNews();
    return absl::InfiniteFuture();
  });
  const Watcher watcher = self->duty_->watcher();
  // By edge, since the descriptor of a device that was unplugged stays ready.
  RETURN_IF_ERROR(watcher.poller->Add(events, watcher.token, EPOLLIN | EPOLLET));
  return self;
}

Device::~Device() {
  if (duty_ != nullptr) duty_->watcher().poller->Remove(context_->async_fd);
  duty_.reset();
  if (domain_ != nullptr) library_.dealloc_pd(domain_);
  if (context_ != nullptr) library_.close_device(context_);
}

// A queue pair's own faults also show in its completions.
void Device::ReadNews() {
  for (ibv_async_event event{}; library_.get_async_event(context_, &event) == 0;) {
    const ibv_event_type type = event.event_type;
    library_.ack_async_event(&event);
    if (type == IBV_EVENT_PORT_ACTIVE || type == IBV_EVENT_PORT_ERR ||
        type == IBV_EVENT_GID_CHANGE || type == IBV_EVENT_LID_CHANGE ||
        type == IBV_EVENT_DEVICE_FATAL) {
      ++news_;
      keeper_->RunAll();
    }
  }
}

bool Device::takes_gpu_memory() const {
  for (const char* module : {"kernel/mm/memory_peers/nv_mem", "kernel/mm/memory_peers/nv_mem_nc",
                             "kernel/mm/memory_peers/amdkfd", "module/nvidia_peermem"}) {
    if (access(absl::StrCat(library_.sysfs, "/", module).c_str(), F_OK) == 0) {
      return !pci_path_.empty();
    }
  }
  return false;
}

// A driver that takes them gets as far as the bad descriptor.
bool Device::takes_dma_buf() const {
  if (library_.reg_dmabuf_mr == nullptr || pci_path_.empty()) return false;
  errno = 0;
  return library_.reg_dmabuf_mr(domain_, 0, 0, 0, -1, 0) == nullptr && errno == EBADF;
}

absl::StatusOr<Device::Region> Device::Own(ibv_mr* region, size_t size_bytes) {
  if (region == nullptr) {
    const int error = errno;
    return Failure(error, absl::StrCat("registering ", size_bytes, " bytes"));
  }
  // The cache's weak pointer keeps the deleter, which therefore lets go of the device itself.
  return Region(region, [self = shared_from_this()](ibv_mr* done) mutable {
    self->library_.dereg_mr(done);
    self.reset();
  });
}

absl::StatusOr<Device::Region> Device::Register(const FabricMemory& memory) {
  std::byte* const data = memory.bytes.data();
  const size_t size_bytes = memory.bytes.size();
  const auto address = reinterpret_cast<uintptr_t>(data);
  const absl::MutexLock lock(&mutex_);
  std::erase_if(shared_, [](const Shared& entry) { return entry.region.expired(); });
  for (const Shared& entry : shared_) {
    const size_t offset = address - reinterpret_cast<uintptr_t>(entry.bytes.data());
    if (entry.on_gpu != memory.on_gpu || offset > entry.bytes.size() ||
        size_bytes > entry.bytes.size() - offset) {
      continue;
    }
    if (Region region = entry.region.lock()) return region;
  }
  if (memory.on_gpu && !(memory.dma_buf >= 0 ? takes_dma_buf() : takes_gpu_memory())) {
    return absl::InvalidArgumentError(
        absl::StrCat(name_, " cannot reach a GPU's memory ",
                     memory.dma_buf >= 0 ? "by dma-buf" : "as peer memory"));
  }
  // A flush reads.
  int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
               (memory.on_gpu ? IBV_ACCESS_REMOTE_READ : 0);
  if (relaxed_ordering_ && library_.reg_mr_iova2 != nullptr) rights |= IBV_ACCESS_RELAXED_ORDERING;
  ibv_mr* made = nullptr;
  if (memory.on_gpu && memory.dma_buf >= 0) {
    made = library_.reg_dmabuf_mr(domain_, memory.dma_buf_offset, size_bytes, address,
                                  memory.dma_buf, rights);
  } else if (library_.reg_mr_iova2 != nullptr) {
    made = library_.reg_mr_iova2(domain_, data, size_bytes, address, rights);
  } else {
    made = library_.reg_mr(domain_, data, size_bytes, rights);
  }
  ASSIGN_OR_RETURN(Region region, Own(made, size_bytes));
  shared_.push_back({memory.bytes, memory.on_gpu, region});
  return region;
}

absl::StatusOr<Device::Region> Device::RegisterLocal(std::span<std::byte> memory) {
  return Own(library_.reg_mr(domain_, memory.data(), memory.size(), IBV_ACCESS_LOCAL_WRITE),
             memory.size());
}

absl::Status Device::Failure(int error, std::string_view what) const {
  absl::Status status = SystemError(error, absl::StrCat(name_, ": ", what));
  rlimit locked{};
  if ((error != ENOMEM && error != EPERM) || getrlimit(RLIMIT_MEMLOCK, &locked) != 0 ||
      locked.rlim_cur == RLIM_INFINITY) {
    return status;
  }
  return {status.code(),
          absl::StrCat(status.message(), "; locked memory is limited to ", locked.rlim_cur >> 10,
                       " KiB: raise that with `ulimit -l unlimited`, or for Docker with --ulimit "
                       "memlock=-1")};
}

}  // namespace rccl::verbs
