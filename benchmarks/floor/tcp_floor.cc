// The six collectives of the comparisons, of floats and between two ranks, as the barest calls on
// one socket. A call is then only the kernel's work and the sums.
#include <algorithm>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "base/status.h"
#include "benchmarks/floor/abi.h"
#include "benchmarks/floor/socket_pair.h"
#include "rccl/rccl.h"

namespace {

using rccl::floor::RefuseAllButFloatSums;
using rccl::floor::ResultOf;

// Terms are added while they are in the cache.
constexpr size_t kPieceFloats = 131072;
// Up to this, both ranks add up everything, which takes one trip instead of two.
constexpr size_t kOneTripFloats = 8192;

using Input = std::span<const float>;
using Output = std::span<float>;

Input InputAt(const void* buffer, size_t count, int block = 0) {
  return {static_cast<const float*>(buffer) + block * count, count};
}
Output OutputAt(void* buffer, size_t count, int block = 0) {
  return {static_cast<float*>(buffer) + block * count, count};
}

void Copy(Input from, Output to) {
  if (from.data() != to.data()) std::memcpy(to.data(), from.data(), from.size_bytes());
}

[[gnu::target_clones("avx2", "default")]] void Add(const float* a, const float* b, float* sum,
                                                   size_t count) {
  for (size_t i = 0; i < count; ++i) sum[i] = a[i] + b[i];
}

}  // namespace

struct ncclComm {
  absl::Status Swap(Input out, Output in) {
    return socket.Exchange(std::as_bytes(out), std::as_writable_bytes(in));
  }

  // Sends `out`, and adds what comes to `own`. The three have one size.
  absl::Status SwapAndSum(Input out, Input own, Output sum) {
    for (size_t at = 0; at < sum.size(); at += kPieceFloats) {
      const size_t count = std::min(kPieceFloats, sum.size() - at);
      RETURN_IF_ERROR(Swap(out.subspan(at, count), {terms.data(), count}));
      Add(&own[at], terms.data(), &sum[at], count);
    }
    return absl::OkStatus();
  }

  absl::Status AllReduce(Input input, Output output) {
    while (input.size() > kOneTripFloats) {
      const size_t half = std::min(input.size() / 2, kPieceFloats);
      const Output sum = output.subspan(rank * half, half);
      RETURN_IF_ERROR(
          SwapAndSum(input.subspan(peer * half, half), input.subspan(rank * half, half), sum));
      RETURN_IF_ERROR(Swap(sum, output.subspan(peer * half, half)));
      input = input.subspan(2 * half);
      output = output.subspan(2 * half);
    }
    return SwapAndSum(input, input, output);
  }

  rccl::floor::SocketPair socket;
  int rank;
  int peer = 1 - rank;
  std::vector<float> terms = std::vector<float>(kPieceFloats);
  Input unsent = {};
};

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  return ResultOf([&]() -> absl::Status {
    ASSIGN_OR_RETURN(rccl::floor::Rendezvous rendezvous, rccl::floor::Join(id, rank, ranks));
    ASSIGN_OR_RETURN(auto socket, rccl::floor::SocketPair::Connect(rendezvous));
    *comm = new ncclComm{std::move(socket), rank};
    return absl::OkStatus();
  }());
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32 || op != ncclSum) return RefuseAllButFloatSums();
  return ResultOf(comm->AllReduce(InputAt(sendbuff, count), OutputAt(recvbuff, count)));
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32 || op != ncclSum) return RefuseAllButFloatSums();
  return ResultOf(comm->SwapAndSum(InputAt(sendbuff, recvcount, comm->peer),
                                   InputAt(sendbuff, recvcount, comm->rank),
                                   OutputAt(recvbuff, recvcount)));
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return RefuseAllButFloatSums();
  const Input input = InputAt(sendbuff, sendcount);
  Copy(input, OutputAt(recvbuff, sendcount, comm->rank));
  return ResultOf(comm->Swap(input, OutputAt(recvbuff, sendcount, comm->peer)));
}

ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return RefuseAllButFloatSums();
  Copy(InputAt(sendbuff, count, comm->rank), OutputAt(recvbuff, count, comm->rank));
  return ResultOf(
      comm->Swap(InputAt(sendbuff, count, comm->peer), OutputAt(recvbuff, count, comm->peer)));
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return RefuseAllButFloatSums();
  if (root != comm->rank) return ResultOf(comm->Swap({}, OutputAt(recvbuff, count)));
  Copy(InputAt(sendbuff, count), OutputAt(recvbuff, count));
  return ResultOf(comm->Swap(InputAt(sendbuff, count), {}));
}

// It goes with the receive that must follow it.
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return RefuseAllButFloatSums();
  if (peer != comm->peer || !comm->unsent.empty()) {
    return ResultOf(absl::InvalidArgumentError("the floor only swaps one message with its peer"));
  }
  comm->unsent = InputAt(sendbuff, count);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int /*peer*/,
                      ncclComm_t comm, rcclStream_t /*stream*/) {
  if (datatype != ncclFloat32) return RefuseAllButFloatSums();
  return ResultOf(comm->Swap(std::exchange(comm->unsent, {}), OutputAt(recvbuff, count)));
}
