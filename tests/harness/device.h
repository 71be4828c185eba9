// One rank's device as an application uses it: a GPU, or the CPU standing in for one.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "base/gpu/driver.h"
#include "tests/harness/buffer.h"

namespace rccl::test {

// Everything is allocated and pinned up front: a driver may make those calls wait for running
// kernels, which may be waiting for the caller's next launch. Any failure ends the job.
//
// Each function that acts on the GPU makes it the thread's current device.
class Device {
 public:
  static constexpr int kStreamCount = 2;

  // A null `driver` means the CPU, whose streams start out null, so that its work is always
  // complete.
  Device(gpu::Driver* driver, int ordinal, size_t memory_bytes, size_t mirror_bytes);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  gpu::Driver* driver() const { return driver_; }
  int ordinal() const { return ordinal_; }
  bool fnuz() const { return fnuz_; }
  gpu::Context context() const { return context_; }
  gpu::Stream stream(int index = 0) const { return streams_[index]; }
  std::byte* memory() const { return memory_->bytes().data(); }
  size_t memory_bytes() const { return memory_->bytes().size(); }
  // Pinned host memory, through which data goes to and from memory().
  std::span<std::byte> mirror() const { return mirror_.bytes(); }

  // Gives the CPU host streams from now on. A GPU keeps its own.
  void MakeAsynchronous();
  bool asynchronous() const { return streams_[0] != nullptr; }

  // Frees memory(), which starts out plain, and takes other. A `size_bytes` of 0 keeps the size.
  // These two may wait for running kernels.
  void Reallocate(Source source, size_t size_bytes = 0);
  // See Buffer::Renew.
  bool Renew();

  void MakeCurrent() const;
  // Enqueues a copy of the mirror's first bytes to memory() + `offset`. No stream may be busy: a
  // copy that waits for a kernel can hold up the copies of other ranks on the same GPU.
  void Upload(size_t size_bytes, int stream = 0, size_t offset = 0) const;
  // Waits for the stream, then copies the other way.
  void Download(size_t size_bytes, int stream = 0, size_t offset = 0) const;
  void Synchronize(int stream = 0) const;
  void SynchronizeAll() const;
  bool Idle(int stream = 0) const;

 private:
  gpu::Driver* driver_;
  int ordinal_;
  bool fnuz_ = false;
  gpu::Context context_ = nullptr;
  std::array<gpu::Stream, kStreamCount> streams_ = {};
  std::unique_ptr<Buffer> memory_;
  Buffer mirror_;
};

// What `enqueue` puts on a GPU's stream 0, captured and ready to replay.
class Graph {
 public:
  Graph(const Device& device, const std::function<void()>& enqueue);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph();

  void Replay(int stream = 0) const;
  // Of all kinds: kernels, copies and events.
  size_t node_count() const { return node_count_; }

 private:
  const Device& device_;
  gpu::GraphExec exec_ = nullptr;
  size_t node_count_ = 0;
};

}  // namespace rccl::test
