// What a GPU rank's calls allocate. Under the idle runtime, all that is counted is the library's.
#include <cstdlib>
#include <memory>
#include <span>

#include "base/counted_new.h"
#include "base/gpu/fake/hip/fake_hip.h"
#include "base/gpu/select_driver.h"
#include "benchmarks/kernels/idle_runtime.h"
#include "benchmarks/kernels/machine.h"
#include "gtest/gtest.h"
#include "rccl/rccl.h"

namespace rccl {
namespace {

constexpr int kRanks = 2;
constexpr size_t kMaxBytes = 4 << 20;

// Those of the comparisons. `count` floats are the larger buffer.
void IssueEach(const Rank& rank, ncclComm_t comm, size_t count) {
  const void* in = rank.input->data();
  void* out = rank.output->data();
  const auto stream = reinterpret_cast<rcclStream_t>(rank.stream.get());
  Must(ncclAllReduce(in, out, count, ncclFloat32, ncclSum, comm, stream));
  Must(ncclAllGather(in, out, count / kRanks, ncclFloat32, comm, stream));
  Must(ncclReduceScatter(in, out, count / kRanks, ncclFloat32, ncclSum, comm, stream));
  Must(ncclAlltoAll(in, out, count / kRanks, ncclFloat32, comm, stream));
  Must(ncclBroadcast(in, out, count, ncclFloat32, 0, comm, stream));
  Must(ncclGroupStart());
  Must(ncclSend(in, count, ncclFloat32, 1, comm, stream));
  Must(ncclRecv(out, count, ncclFloat32, 1, comm, stream));
  Must(ncclGroupEnd());
}

void ExpectNoAllocations(gpu::Driver& driver) {
  const size_t at_start = AllocationCount();
  const Machine machine(driver, {&kRanks, 1}, kMaxBytes);
  ASSERT_GT(AllocationCount(), at_start);
  const Rank& rank = machine.ranks[0];
  ncclComm_t comm = machine.communicators.at(kRanks)[0];
  const gpu::ContextScope scope(driver, rank.device->context());
  const IdleScope idle;
  // A thread's first group makes its room.
  IssueEach(rank, comm, kRanks);
  for (size_t size_bytes = 1 << 10; size_bytes <= kMaxBytes; size_bytes *= 4) {
    const size_t before = AllocationCount();
    IssueEach(rank, comm, size_bytes / sizeof(float));
    EXPECT_EQ(AllocationCount(), before) << size_bytes << " bytes";
  }
}

TEST(GpuAllocationTest, EagerCallsAllocateNothing) {
  setenv("RCCL_DEVICE", "hip", 1);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 1);
  const gpu::fake::FakeHip hip({}, {.device_count = 1});
  const std::unique_ptr<gpu::Driver> idle = Must(LoadIdleRuntime(hip));
  gpu::SubstituteDriver(idle.get());
  ExpectNoAllocations(*idle);
  gpu::SubstituteDriver(nullptr);
}

}  // namespace
}  // namespace rccl
