// A stream with buffers of its own, and work on them whose result shows who took part.
#pragma once

#include <cstddef>
#include <cstdint>

#include "rccl/rccl.h"
#include "tests/harness/device.h"
#include "tests/harness/report.h"
#include "tests/life_cycle/comm.h"

namespace rccl::test {

enum class Work : uint8_t {
  kAllReduce,
  kSend,     // To the next rank.
  kReceive,  // From the previous one.
  kRing,     // Both, in a group.
};

// Takes stream `index` of a device and that share of its memory; on the CPU, a host stream.
class Lane {
 public:
  static constexpr size_t kBuffers = 3;

  // `owner` is the index by which communicators list the rank.
  Lane(const Device& device, int index, int owner);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  // Drains the stream, writes an input of `count` elements and spoils the outputs. Inputs of
  // different lengths differ.
  void Prepare(size_t count);
  ncclResult_t Enqueue(const Comm& comm, Work work) const { return Issue(comm, work, stream_); }
  ncclResult_t Issue(const Comm& comm, Work work, rcclStream_t stream) const;
  // Prepares and enqueues, which must succeed.
  void Start(const Comm& comm, Work work, size_t count, Where where = Where::current());
  // Waits for the work, which must have given the right result.
  void Verify(const Comm& comm, Work work, Where where = Where::current()) const;

  // Returns what a host stream reports. A GPU stream must report nothing.
  ncclResult_t Drain() const;
  // The same where a peer has gone, which a host stream may report, but nothing else.
  void DrainAfterLoss(Where where = Where::current()) const {
    if (const ncclResult_t result = Drain(); result != ncclRemoteError) Require(result, where);
  }
  // Gives the work time to begin, after which it must still be on the stream.
  void ExpectStuck(Where where = Where::current()) const;

 private:
  // Where buffer `number` lies in the device's memory and in its mirror.
  size_t Offset(size_t number) const { return offset_ + number * count_ * sizeof(float); }
  void Copy(void* to, const void* from, size_t size_bytes) const;

  const Device& device_;
  const int index_;
  const int owner_;
  const size_t offset_;
  rcclStream_t stream_ = nullptr;
  size_t count_ = 0;
};

}  // namespace rccl::test
