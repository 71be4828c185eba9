#include "tests/life_cycle/lane.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "rccl/host_stream.h"

namespace rccl::test {
namespace {

constexpr size_t kInput = 0;
constexpr size_t kSum = 1;
constexpr size_t kReceived = 2;

// A rank's input is this times a bit of its own, so every set of ranks has another sum, and all are
// exact.
float Pattern(size_t element, size_t count) {
  return static_cast<float>((element + count) % 61 + 1);
}

size_t ShareBytes(const Device& device) {
  return device.mirror().size() / Device::kStreamCount / 256 * 256;
}

}  // namespace

Lane::Lane(const Device& device, int index, int owner)
    : device_(device), index_(index), owner_(owner), offset_(index * ShareBytes(device)) {
  if (device.driver() == nullptr) {
    Require(rcclHostStreamCreate(&stream_));
  } else {
    stream_ = device.stream(index);
  }
}

Lane::~Lane() {
  Require(Drain());
  if (device_.driver() == nullptr) Require(rcclHostStreamDestroy(stream_));
}

void Lane::Copy(void* to, const void* from, size_t size_bytes) const {
  if (device_.driver() == nullptr) {
    std::memcpy(to, from, size_bytes);
    return;
  }
  device_.MakeCurrent();
  Require(device_.driver()->Copy(to, from, size_bytes, device_.stream(index_)));
  device_.Synchronize(index_);
}

void Lane::Prepare(size_t count) {
  Require(Drain());
  count_ = count;
  const size_t size_bytes = Offset(kBuffers) - offset_;
  if (size_bytes > ShareBytes(device_)) GiveUp("the lane has too little memory");
  auto* values = reinterpret_cast<float*>(&device_.mirror()[offset_]);
  std::fill_n(values, kBuffers * count, -1.0F);
  const auto weight = static_cast<float>(1 << owner_);
  for (size_t i = 0; i < count; ++i) values[i] = weight * Pattern(i, count);
  Copy(device_.memory() + offset_, values, size_bytes);
}

ncclResult_t Lane::Issue(const Comm& comm, Work work, rcclStream_t stream) const {
  const auto buffer = [&](size_t number) { return device_.memory() + Offset(number); };
  const int rank = comm.RankOf(owner_);
  switch (work) {
    case Work::kAllReduce:
      return ncclAllReduce(buffer(kInput), buffer(kSum), count_, ncclFloat, ncclSum, comm.handle,
                           stream);
    case Work::kSend:
      return ncclSend(buffer(kInput), count_, ncclFloat, (rank + 1) % comm.size(), comm.handle,
                      stream);
    case Work::kReceive:
      return ncclRecv(buffer(kReceived), count_, ncclFloat, (rank + comm.size() - 1) % comm.size(),
                      comm.handle, stream);
    case Work::kRing:
      Require(ncclGroupStart());
      // The end reports their failures.
      Issue(comm, Work::kSend, stream);
      Issue(comm, Work::kReceive, stream);
  }
  return ncclGroupEnd();
}

void Lane::Start(const Comm& comm, Work work, size_t count, Where where) {
  Prepare(count);
  Require(Settle(comm, Enqueue(comm, work), where), where);
}

void Lane::Verify(const Comm& comm, Work work, Where where) const {
  Require(Drain(), where);
  if (work == Work::kSend) return;
  int sources = 0;
  if (work == Work::kAllReduce) {
    for (const int member : comm.members) sources |= 1 << member;
  } else {
    sources = 1 << comm.members[(comm.RankOf(owner_) + comm.size() - 1) % comm.size()];
  }
  const size_t offset = Offset(work == Work::kAllReduce ? kSum : kReceived);
  auto* values = reinterpret_cast<float*>(&device_.mirror()[offset]);
  Copy(values, device_.memory() + offset, count_ * sizeof(float));
  for (size_t i = 0; i < count_; ++i) {
    const float expected = static_cast<float>(sources) * Pattern(i, count_);
    if (values[i] == expected) continue;
    Fail(absl::StrCat("element ", i, " of ", count_, " is ", values[i], ", not ", expected), where);
    return;
  }
}

ncclResult_t Lane::Drain() const {
  if (device_.driver() == nullptr) return rcclHostStreamSynchronize(stream_);
  device_.Synchronize(index_);
  return ncclSuccess;
}

void Lane::ExpectStuck(Where where) const {
  absl::SleepFor(absl::Milliseconds(10));
  if (device_.driver() == nullptr) {
    ExpectResult(rcclHostStreamQuery(stream_), ncclInProgress, where);
    return;
  }
  device_.MakeCurrent();
  Expect(!Require(device_.driver()->StreamDone(device_.stream(index_))), "the stream is busy",
         where);
}

}  // namespace rccl::test
