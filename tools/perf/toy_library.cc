// For tests: just enough of NCCL's ABI for ranks that are threads, on memory that the host can
// touch. It has sends, receives, the sum of floats and registration, and commits the fault that
// minCTAs names. It appends what it is asked about memory and communicators to the file TOY_TRACE.
// With TOY_OLD it has only the sum.
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "base/data_type.h"
#include "rccl/rccl.h"

struct ncclComm {
  int rank;
  int ranks;
  int fault;
  bool registers_any_memory;  // Otherwise only its own, and declines the rest.
  std::list<std::span<const char>> registered;
};

namespace {

// Only the last rank commits them.
enum Fault : uint8_t {
  kWrongValue = 1,
  kError,
  kDeath,
  kExit,
  kHang,
  kDeclines,
  kCannotDeregister
};

// The value of maxCTAs that sets registers_any_memory.
constexpr int kAnyMemory = 63;

void Trace(const std::string& line) {
  const char* path = std::getenv("TOY_TRACE");
  std::FILE* file = path != nullptr ? std::fopen(path, "ae") : nullptr;
  if (file == nullptr) return;
  std::fprintf(file, "%s\n", line.c_str());
  std::fclose(file);
}

bool Holds(std::span<const char> range, const void* data, size_t size_bytes) {
  const auto* first = static_cast<const char*>(data);
  return first >= range.data() && first + size_bytes <= range.data() + range.size();
}

// A communicator that has registered anything refuses other buffers.
bool MayUse(const ncclComm& comm, const void* data, size_t size_bytes) {
  return comm.registered.empty() || std::ranges::any_of(comm.registered, [&](auto range) {
           return Holds(range, data, size_bytes);
         });
}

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

#ifndef TOY_OLD
thread_local std::list<std::vector<char>> allocations;

ncclResult_t Register(ncclComm& comm, void* data, size_t size_bytes, void** handle) {
  const bool own = std::ranges::any_of(
      allocations, [&](const auto& allocation) { return Holds(allocation, data, size_bytes); });
  *handle = nullptr;
  if (comm.fault != kDeclines && (own || comm.registers_any_memory)) {
    *handle = &comm.registered.emplace_back(static_cast<char*>(data), size_bytes);
  }
  return ncclSuccess;
}

ncclResult_t Deregister(ncclComm& comm, void* handle) {
  const size_t removed = comm.registered.remove_if([&](auto& range) { return &range == handle; });
  return removed == 1 && comm.fault != kCannotDeregister ? ncclSuccess : ncclInvalidUsage;
}
#endif

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
#ifdef TOY_OLD
  *version = 21803;
#else
  *version = 22803;
#endif
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "toy error"; }
ncclResult_t ncclGetUniqueId(ncclUniqueId* /*id*/) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId /*id*/, int rank,
                                    ncclConfig_t* config) {
  if (config->minCTAs > config->maxCTAs) return ncclInvalidArgument;
  const int policy = config->CTAPolicy;
  Trace(policy == NCCL_CONFIG_UNDEF_INT ? "init" : "init policy " + std::to_string(policy));
  *comm = new ncclComm{
      rank, ranks, rank == ranks - 1 ? config->minCTAs : 0, config->maxCTAs == kAnyMemory, {}};
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  Trace("destroy");
  delete comm;
  return ncclSuccess;
}

#ifndef TOY_OLD
ncclResult_t ncclMemAlloc(void** data, size_t size_bytes) {
  Trace("allocate " + std::to_string(size_bytes));
  if (size_bytes > size_t{1} << 20) return ncclSystemError;
  *data = allocations.emplace_back(size_bytes).data();
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* data) {
  Trace("free");
  const size_t removed = allocations.remove_if([&](auto& bytes) { return bytes.data() == data; });
  return removed == 1 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t size_bytes, void** handle) {
  Trace("register");
  return Register(*comm, data, size_bytes, handle);
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  Trace("deregister");
  return Deregister(*comm, handle);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, size_t size_bytes,
                                    ncclWindow_t* window, int flags) {
  Trace("register window " + std::to_string(flags));
  void* handle = nullptr;
  const ncclResult_t result = Register(*comm, data, size_bytes, &handle);
  *window = static_cast<ncclWindow_t>(handle);
  return result;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  Trace("deregister window");
  return Deregister(*comm, window);
}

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
  if (!MayUse(*comm, input, count * sizeof(float)) ||
      !MayUse(*comm, output, count * sizeof(float))) {
    return ncclInvalidUsage;
  }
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
