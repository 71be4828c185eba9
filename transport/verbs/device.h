// An open RDMA device: its limits, its registrations and its news.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "transport/fabric/fabric.h"
#include "transport/fabric/keeper.h"
#include "transport/verbs/library.h"

namespace rccl::verbs {

// Thread-safe.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // It keeps its device open.
  using Region = std::shared_ptr<const ibv_mr>;

  // Each of the keeper's tasks runs when a port's state or addresses change.
  static absl::StatusOr<std::shared_ptr<Device>> Open(const Library& library, ibv_device* device,
                                                      std::shared_ptr<Keeper> keeper,
                                                      bool relaxed_ordering);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const Library& library() const { return library_; }
  ibv_context* context() const { return context_; }
  ibv_pd* domain() const { return domain_; }
  const ibv_device_attr& limits() const { return limits_; }
  const std::string& name() const { return name_; }
  const std::string& folder() const { return folder_; }      // In sysfs.
  const std::string& pci_path() const { return pci_path_; }  // Empty if it is made in software.
  bool takes_gpu_memory() const;
  bool takes_dma_buf() const;
  // Grows with each such change.
  uint64_t news() const { return news_; }

  // Shares a live region that holds the memory, if there is one.
  absl::StatusOr<Region> Register(const FabricMemory& memory);
  // One that peers cannot reach.
  absl::StatusOr<Region> RegisterLocal(std::span<std::byte> memory);

  // "rxe0: `what`: the error", and the limit on locked memory if that may be the cause.
  absl::Status Failure(int error, std::string_view what) const;

 private:
  struct Shared {
    std::span<std::byte> bytes;
    bool on_gpu;
    std::weak_ptr<const ibv_mr> region;
  };

  Device(Library library, std::shared_ptr<Keeper> keeper)
      : library_(std::move(library)), keeper_(std::move(keeper)) {}
  absl::StatusOr<Region> Own(ibv_mr* region, size_t size_bytes);
  void ReadNews();

  const Library library_;
  const std::shared_ptr<Keeper> keeper_;
  std::string name_;
  std::string folder_;
  std::string pci_path_;
  bool relaxed_ordering_ = false;
  ibv_context* context_ = nullptr;
  ibv_pd* domain_ = nullptr;
  ibv_device_attr limits_{};
  std::atomic<uint64_t> news_ = 0;
  std::unique_ptr<Keeper::Duty> duty_;
  absl::Mutex mutex_;
  std::vector<Shared> shared_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl::verbs
