// The barest all-reduce and broadcast of floats between CPU ranks of one host, with just enough of
// NCCL's ABI for `rccl-perf --against`. It goes through staging slots, checks nothing and survives
// nothing, so the distance to it is what the library's promises cost.
#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <utility>

#include "base/mapping.h"
#include "base/status.h"
#include "benchmarks/floor/abi.h"
#include "rccl/rccl.h"

namespace {

constexpr int kMaxRanks = 8;
constexpr size_t kSlotFloats = 32768;
// Up to this, every rank adds up everything, which takes one trip instead of two.
constexpr size_t kOneTripFloats = 2048;

struct alignas(128) Slot {
  std::atomic<uint64_t> trip;  // Release and acquire: it publishes the data.
  alignas(32) float data[kSlotFloats];
};

// By the trip's parity, the receiver and the sender.
using Slots = Slot[2][kMaxRanks][kMaxRanks];

// A rank that is bound to one is taken to have it to itself, as far as there are enough.
int UsableCpus() {
  cpu_set_t allowed;
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return known && CPU_COUNT(&allowed) > 1 ? CPU_COUNT(&allowed) : get_nprocs();
}

// Rank 0 makes them.
absl::StatusOr<rccl::Mapping> MapSlots(const ncclUniqueId& id, int rank, int ranks) {
  if (ranks < 2 || ranks > kMaxRanks) {
    return absl::InvalidArgumentError("the CPU's floor needs 2 to 8 ranks");
  }
  ASSIGN_OR_RETURN(rccl::floor::Rendezvous rendezvous, rccl::floor::Join(id, rank, ranks));
  rccl::UniqueFd file;
  if (rank == 0) {
    ASSIGN_OR_RETURN(file, rccl::CreateSealedMemfd("floor", sizeof(Slots)));
  }
  ASSIGN_OR_RETURN(const auto letters, rendezvous.Exchange(rank, file.get()));
  return rccl::Mapping::OfSealedMemfd(letters.front().fd.get(), sizeof(Slots));
}

}  // namespace

struct ncclComm {
  float* To(int peer) const { return (*slots)[(trip + 1) % 2][peer][rank].data; }
  const float* From(int peer) const { return (*slots)[trip % 2][rank][peer].data; }

  // Gives each peer what was written for it, and waits for what it wrote.
  void Exchange() {
    ++trip;
    auto& now = (*slots)[trip % 2];
    ForPeers([&](int peer) { now[peer][rank].trip.store(trip, std::memory_order_release); });
    ForPeers([&](int peer) {
      for (int looks = 0; now[rank][peer].trip.load(std::memory_order_acquire) < trip; ++looks) {
        looks < spins ? __builtin_ia32_pause() : void(sched_yield());
      }
    });
  }

  void Sum(const float* own, float* sum, size_t count) const {
    const float* total = own;
    ForPeers([&](int peer) {
      const float* term = From(peer);
      for (size_t i = 0; i < count; ++i) sum[i] = total[i] + term[i];
      total = sum;
    });
  }

  template <typename Visit>
  void ForPeers(const Visit& visit) const {
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) visit(peer);
    }
  }

  Slots* slots;
  int rank;
  int ranks;
  rccl::Mapping mapping;  // Of the slots.
  uint64_t trip = 0;
  int spins = ranks > UsableCpus() ? 0 : 1000;
};

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  absl::StatusOr<rccl::Mapping> mapping = MapSlots(id, rank, ranks);
  if (!mapping.ok()) return rccl::floor::ResultOf(mapping.status());
  *comm = new ncclComm{reinterpret_cast<Slots*>(mapping->data()), rank, ranks, *std::move(mapping)};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32 || op != ncclSum) return rccl::floor::RefuseAllButFloatSums();
  const auto* input = static_cast<const float*>(sendbuff);
  auto* output = static_cast<float*>(recvbuff);
  if (count <= kOneTripFloats) {
    comm->ForPeers([&](int peer) { std::copy_n(input, count, comm->To(peer)); });
    comm->Exchange();
    comm->Sum(input, output, count);
    return ncclSuccess;
  }
  const size_t part = std::min((count + comm->ranks - 1) / comm->ranks, kSlotFloats);
  for (size_t base = 0; base < count; base += part * comm->ranks) {
    const auto start = [&](int owner) { return std::min(base + part * owner, count); };
    const auto length = [&](int owner) { return start(owner + 1) - start(owner); };
    float* const sum = output + start(comm->rank);
    comm->ForPeers(
        [&](int peer) { std::copy_n(input + start(peer), length(peer), comm->To(peer)); });
    comm->Exchange();
    comm->Sum(input + start(comm->rank), sum, length(comm->rank));
    comm->ForPeers([&](int peer) { std::copy_n(sum, length(comm->rank), comm->To(peer)); });
    comm->Exchange();
    comm->ForPeers(
        [&](int peer) { std::copy_n(comm->From(peer), length(peer), output + start(peer)); });
  }
  return ncclSuccess;
}

// Every rank waits for a flag of every other, as it would to compare their calls.
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return rccl::floor::RefuseAllButFloatSums();
  for (size_t at = 0; at < count; at += kSlotFloats) {
    const size_t length = std::min(kSlotFloats, count - at);
    const float* data = static_cast<const float*>(sendbuff) + (comm->rank == root ? at : 0);
    if (comm->rank == root) {
      comm->ForPeers([&](int peer) { std::copy_n(data, length, comm->To(peer)); });
    }
    comm->Exchange();
    if (comm->rank != root) data = comm->From(root);
    float* const output = static_cast<float*>(recvbuff) + at;
    if (data != output) std::copy_n(data, length, output);
  }
  return ncclSuccess;
}
