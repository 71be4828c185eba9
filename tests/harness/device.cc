#include "tests/harness/device.h"

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>

#include "base/dynamic_library.h"
#include "rccl/host_stream.h"
#include "tests/harness/report.h"

namespace rccl::test {
namespace {

// The library never counts nodes, so the driver table cannot. May change the graph.
size_t CountNodes(gpu::Driver& driver, int ordinal, gpu::Graph graph) {
  if (Require(driver.Properties(ordinal)).name == "Fake GPU") {
    // The low half of a node's handle is the number of nodes before it.
    const gpu::Event event = Require(driver.CreateEvent(/*timing=*/false));
    const gpu::GraphNode probe = Require(driver.AddEventRecordNode(graph, event));
    Require(driver.DestroyEvent(event));
    return static_cast<uint32_t>(std::bit_cast<uint64_t>(probe));
  }
  const bool hip = driver.backend() == Backend::kHip;
  const std::string paths[] = {
      DynamicLibrary::LoadedPath(hip ? "libamdhip64" : "libcuda.so").value_or("libcuda.so.1")};
  auto* get_nodes = Require(DynamicLibrary::Open(paths))
                        .Find<int(gpu::Graph, gpu::GraphNode*, size_t*)>(hip ? "hipGraphGetNodes"
                                                                             : "cuGraphGetNodes");
  size_t count = 0;
  if (get_nodes == nullptr || get_nodes(graph, nullptr, &count) != 0) {
    GiveUp("cannot count a graph's nodes");
  }
  return count;
}

}  // namespace

Device::Device(gpu::Driver* driver, int ordinal, size_t memory_bytes, size_t mirror_bytes)
    : driver_(driver), ordinal_(ordinal), mirror_(nullptr, 0, mirror_bytes, Source::kPlain) {
  if (driver_ != nullptr) context_ = Require(driver_->RetainContext(ordinal));
  Reallocate(Source::kPlain, memory_bytes);
  if (driver_ == nullptr) return;
  fnuz_ = Require(driver_->Properties(ordinal)).architecture.starts_with("gfx942");
  Require(driver_->RegisterHost(mirror().data(), mirror().size()));
  for (gpu::Stream& stream : streams_) stream = Require(driver_->CreateStream());
}

Device::~Device() {
  if (driver_ == nullptr) {
    SynchronizeAll();
    for (const gpu::Stream stream : streams_) Require(rcclHostStreamDestroy(stream));
  } else {
    SynchronizeAll();
    for (const gpu::Stream stream : streams_) Require(driver_->DestroyStream(stream));
    Require(driver_->UnregisterHost(mirror().data()));
    memory_.reset();
    Require(driver_->ReleaseContext(ordinal_));
  }
}

void Device::Reallocate(Source source, size_t size_bytes) {
  if (size_bytes == 0) size_bytes = memory_bytes();
  MakeCurrent();
  memory_.reset();
  memory_ = std::make_unique<Buffer>(driver_, ordinal_, size_bytes, source);
}

bool Device::Renew() {
  MakeCurrent();
  return memory_->Renew();
}

void Device::MakeAsynchronous() {
  if (asynchronous()) return;
  for (gpu::Stream& stream : streams_) {
    rcclStream_t made = nullptr;
    Require(rcclHostStreamCreate(&made));
    stream = static_cast<gpu::Stream>(made);
  }
}

void Device::MakeCurrent() const {
  if (driver_ != nullptr) Require(driver_->SwapContext(context_));
}

void Device::Upload(size_t size_bytes, int stream, size_t offset) const {
  if (driver_ == nullptr) {
    std::memcpy(memory() + offset, mirror().data(), size_bytes);
    return;
  }
  MakeCurrent();
  Require(driver_->Copy(memory() + offset, mirror().data(), size_bytes, streams_[stream]));
}

void Device::Download(size_t size_bytes, int stream, size_t offset) const {
  Synchronize(stream);
  if (driver_ == nullptr) {
    std::memcpy(mirror().data(), memory() + offset, size_bytes);
    return;
  }
  Require(driver_->Copy(mirror().data(), memory() + offset, size_bytes, streams_[stream]));
  Synchronize(stream);
}

void Device::Synchronize(int stream) const {
  MakeCurrent();
  if (driver_ != nullptr) {
    Require(driver_->Synchronize(streams_[stream]));
  } else if (asynchronous()) {
    Require(rcclHostStreamSynchronize(streams_[stream]));
  }
}

void Device::SynchronizeAll() const {
  for (int stream = 0; stream < kStreamCount; ++stream) Synchronize(stream);
}

bool Device::Idle(int stream) const {
  MakeCurrent();
  if (driver_ != nullptr) return Require(driver_->StreamDone(streams_[stream]));
  const ncclResult_t state = asynchronous() ? rcclHostStreamQuery(streams_[stream]) : ncclSuccess;
  if (state != ncclInProgress) Require(state);
  return state == ncclSuccess;
}

Graph::Graph(const Device& device, const std::function<void()>& enqueue) : device_(device) {
  gpu::Driver& driver = *device.driver();
  device.MakeCurrent();
  Require(driver.BeginCapture(device.stream()));
  enqueue();
  const gpu::Graph graph = Require(driver.EndCapture(device.stream()));
  exec_ = Require(driver.Instantiate(graph));
  node_count_ = CountNodes(driver, device.ordinal(), graph);
  Require(driver.DestroyGraph(graph));
}

Graph::~Graph() { Require(device_.driver()->DestroyGraphExec(exec_)); }

void Graph::Replay(int stream) const {
  device_.MakeCurrent();
  Require(device_.driver()->LaunchGraph(exec_, device_.stream(stream)));
}

}  // namespace rccl::test
