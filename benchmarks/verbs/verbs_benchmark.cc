// The verbs transport between this host's first two RDMA ports, with a thread at each end.
#include <cstdint>
#include <deque>
#include <memory>
#include <thread>

#include "benchmark/benchmark.h"
#include "transport/fabric/test_link.h"
#include "transport/verbs/verbs_fabric.h"

namespace rccl {
namespace {

// Keeps up to `depth` requests on one buffer in flight, `count` in all.
class Window {
 public:
  Window(FabricEnd& end, size_t size_bytes, int64_t count, size_t depth)
      : end_(end), buffer_(end, Pattern(size_bytes, 1)), unposted_(count), depth_(depth) {}

  // Returns whether the oldest was done.
  bool Advance() {
    Fill();
    if (requests_.empty() || !requests_.front()->Test(nullptr).value()) return false;
    requests_.pop_front();
    return true;
  }

  void Fill() {
    for (const FabricBuffer whole = buffer_.Whole(); unposted_ > 0 && requests_.size() < depth_;) {
      FabricRequest* const request = end_.Post({&whole, 1}).value();
      if (request == nullptr) return;
      requests_.push_back(request);
      --unposted_;
    }
  }

  // Posts one more, without waiting for it.
  void Add() {
    for (++unposted_, Fill(); unposted_ > 0;) Advance();
  }
  void AwaitOne() {
    while (!Advance()) continue;
  }
  void Drain() {
    while (unposted_ > 0 || !requests_.empty()) Advance();
  }

 private:
  FabricEnd& end_;
  TestBuffer buffer_;
  int64_t unposted_;
  const size_t depth_;
  std::deque<FabricRequest*> requests_;
};

std::unique_ptr<Fabric> Open(benchmark::State& state) {
  absl::StatusOr<std::unique_ptr<Fabric>> fabric = MakeVerbsFabric(ReadSettings().value());
  if (fabric.ok() && (*fabric)->NicCount().value() >= 2) return *std::move(fabric);
  state.SkipWithError("it needs two RDMA ports");
  return nullptr;
}

void Stream(benchmark::State& state) {
  const std::unique_ptr<Fabric> fabric = Open(state);
  if (fabric == nullptr) return;
  const TestLink link = TestLink::Connect(*fabric, 0, 1).value();
  Window sends(*link.sender, state.range(0), state.max_iterations, kMaxNetRequests);
  Window receives(*link.receiver, state.range(0), state.max_iterations, kMaxNetRequests);
  const std::jthread peer([&] { sends.Drain(); });
  while (state.KeepRunning()) receives.AwaitOne();
  state.SetBytesProcessed(state.iterations() * state.range(0));
}

void RoundTrip(benchmark::State& state) {
  const std::unique_ptr<Fabric> fabric = Open(state);
  if (fabric == nullptr) return;
  const TestLink there = TestLink::Connect(*fabric, 0, 1).value();
  const TestLink back = TestLink::Connect(*fabric, 1, 0).value();
  const int64_t count = state.max_iterations;
  Window pings(*there.sender, state.range(0), 0, kMaxNetRequests);
  Window pings_in(*there.receiver, state.range(0), count, kMaxNetRequests);
  Window pongs(*back.sender, state.range(0), 0, kMaxNetRequests);
  Window pongs_in(*back.receiver, state.range(0), count, kMaxNetRequests);
  pongs_in.Fill();
  const std::jthread peer([&] {
    for (int64_t i = 0; i < count; ++i) {
      pings_in.AwaitOne();
      pongs.Add();
    }
    pongs.Drain();
  });
  while (state.KeepRunning()) {
    pings.Add();
    pongs_in.AwaitOne();
  }
  pings.Drain();
}

BENCHMARK(Stream)->Arg(4 << 10)->Arg(64 << 10)->Arg(1 << 20)->UseRealTime();
BENCHMARK(RoundTrip)->Arg(8)->Arg(4 << 10)->UseRealTime()->Unit(benchmark::kMicrosecond);

}  // namespace
}  // namespace rccl
