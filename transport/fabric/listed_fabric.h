// The list of NICs of one of the library's own fabrics, and the rules by which they fuse.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "transport/fabric/fabric.h"

namespace rccl {

inline constexpr size_t kMaxListedNics = 4096;

class ListedFabric : public Fabric {
 public:
  absl::StatusOr<int> NicCount() final;
  absl::StatusOr<FabricNic> Nic(int nic) final;
  size_t max_members() const final { return may_fuse_ ? kMaxFusedNics : 1; }
  absl::StatusOr<int> Fuse(std::span<const int> members) final;

 protected:
  ListedFabric(std::vector<FabricNic> real, bool may_fuse);

 private:
  const int real_count_;
  const bool may_fuse_;
  absl::Mutex mutex_;
  std::vector<FabricNic> nics_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rccl
