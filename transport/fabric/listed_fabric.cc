#include "transport/fabric/listed_fabric.h"

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rccl {
namespace {

// -1 if it is not known.
int NumaNodeOf(const FabricNic& nic) {
  int node = -1;
  return !nic.pci_path.empty() && std::ifstream(nic.pci_path + "/numa_node") >> node ? node : -1;
}

template <typename... Pieces>
absl::Status Refuse(const Pieces&... pieces) {
  return absl::FailedPreconditionError(absl::StrCat("cannot fuse NICs: ", pieces...));
}

}  // namespace

ListedFabric::ListedFabric(std::vector<FabricNic> real, bool may_fuse)
    : real_count_(static_cast<int>(real.size())), may_fuse_(may_fuse), nics_(std::move(real)) {
  for (int nic = 0; nic < real_count_; ++nic) nics_[nic].members = {nic};
}

absl::StatusOr<int> ListedFabric::NicCount() {
  const absl::MutexLock lock(&mutex_);
  return static_cast<int>(nics_.size());
}

absl::StatusOr<FabricNic> ListedFabric::Nic(int nic) {
  const absl::MutexLock lock(&mutex_);
  if (nic >= 0 && nic < std::ssize(nics_)) return nics_[nic];
  return absl::InvalidArgumentError(absl::StrCat("NIC ", nic, " is not one of ", nics_.size()));
}

absl::StatusOr<int> ListedFabric::Fuse(std::span<const int> members) {
  if (members.empty()) return Refuse("the list is empty");
  if (members.size() > 1 && !may_fuse_) return Refuse("NCCL_IB_MERGE_NICS is 0");
  if (members.size() > kMaxFusedNics) return Refuse("the limit is ", kMaxFusedNics);
  for (const int member : members) {
    if (member < 0 || member >= real_count_) {
      return Refuse(member, " is not one of the ", real_count_, " real ones");
    }
  }
  const absl::MutexLock lock(&mutex_);
  if (nics_.size() == kMaxListedNics) return Refuse("there are ", kMaxListedNics, " already");
  FabricNic fused = nics_[members[0]];
  std::set<int> nodes = {NumaNodeOf(fused)};
  for (const int member : members) {
    if (std::ranges::count(fused.members, member) != 0) continue;
    const FabricNic& nic = nics_[member];
    if (nic.infiniband != fused.infiniband) {
      return Refuse(fused.name, " and ", nic.name, " are not both InfiniBand or both Ethernet");
    }
    fused.members.push_back(member);
    absl::StrAppend(&fused.name, "+", nic.name);
    fused.speed_mbit_s += nic.speed_mbit_s;
    fused.takes_gpu_memory &= nic.takes_gpu_memory;
    fused.takes_dma_buf &= nic.takes_dma_buf;
    nodes.insert(NumaNodeOf(nic));
  }
  nodes.erase(-1);
  if (nodes.size() > 1) {
    Log(LogLevel::kWarn, absl::StrCat(fused.name, " spans NUMA nodes, which may be slow"));
  }
  nics_.push_back(std::move(fused));
  return static_cast<int>(nics_.size() - 1);
}

}  // namespace rccl
