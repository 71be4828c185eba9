// For tests: just enough of NCCL's ABI for ranks that are threads, on memory that the host can
// touch. It has sends, receives and the sum of floats, and commits the fault that minCTAs names.
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "base/data_type.h"
#include "rccl/rccl.h"

struct ncclComm {
  int rank;
  int ranks;
  int fault;
};

namespace {

// Only the last rank commits them.
enum Fault : uint8_t { kWrongValue = 1, kError, kDeath, kExit, kHang };

class Mailboxes {
 public:
  void Put(int from, int to, const void* data, size_t size_bytes) {
    const std::lock_guard lock(mutex_);
    const auto* bytes = static_cast<const char*>(data);
    queues_[{from, to}].emplace_back(bytes, bytes + size_bytes);
    arrived_.notify_all();
  }

  void Take(int from, int to, void* data) {
    std::unique_lock lock(mutex_);
    auto& queue = queues_[{from, to}];
    arrived_.wait(lock, [&] { return !queue.empty(); });
    std::memcpy(data, queue.front().data(), queue.front().size());
    queue.pop_front();
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::map<std::pair<int, int>, std::deque<std::vector<char>>> queues_;
};

Mailboxes mailboxes;

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = 21903;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "toy error"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId /*id*/, int rank,
                                    ncclConfig_t* config) {
  if (config->minCTAs > config->maxCTAs) return ncclInvalidArgument;
  *comm = new ncclComm{rank, ranks, rank == ranks - 1 ? config->minCTAs : 0};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

#ifndef TOY_WITHOUT_SEND
ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, rcclStream_t /*stream*/) {
  mailboxes.Put(comm->rank, peer, data, count * SizeBytes(static_cast<rccl::DataType>(type)));
  return ncclSuccess;
}

// Blocks even in a group, so the group's sends must come first.
ncclResult_t ncclRecv(void* data, size_t /*count*/, ncclDataType_t /*type*/, int peer,
                      ncclComm_t comm, rcclStream_t /*stream*/) {
  mailboxes.Take(peer, comm->rank, data);
  if (comm->fault == kWrongValue) *static_cast<unsigned char*>(data) ^= 1;
  return ncclSuccess;
}
#endif

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, rcclStream_t /*stream*/) {
  if (type != ncclFloat32 || op != ncclSum || comm->fault == kError) return ncclInvalidArgument;
  if (comm->fault == kDeath) raise(SIGKILL);
  if (comm->fault == kExit) _exit(0);
  while (comm->fault == kHang) pause();
  for (int peer = 0; peer < comm->ranks; ++peer) {
    mailboxes.Put(comm->rank, peer, input, count * sizeof(float));
  }
  std::vector<float> sum(count);
  std::vector<float> part(count);
  for (int peer = 0; peer < comm->ranks; ++peer) {
    mailboxes.Take(peer, comm->rank, part.data());
    for (size_t i = 0; i < count; ++i) sum[i] += part[i];
  }
  if (comm->fault == kWrongValue) sum.back() += 1;
  std::memcpy(output, sum.data(), count * sizeof(float));
  return ncclSuccess;
}

}  // extern "C"
#pragma GCC visibility pop
