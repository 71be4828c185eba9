// The TCP transport over loopback, with a thread at each end. Loopback has no wire, so this times
// the CPUs' share. `flow_mbit` has the kernel pace each socket, which emulates a network that
// limits a single flow; 0 is no limit.
#include <sys/socket.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "benchmark/benchmark.h"
#include "transport/net/net.h"
#include "transport/net/tcp.h"

namespace rccl {
namespace {

using Bytes = std::vector<std::byte>;

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  fflush(stdout);
  fprintf(stderr, "tcp_benchmark: %s\n", result.status().ToString().c_str());
  std::_Exit(1);
}

struct Connection {
  explicit Connection(int64_t sockets) {
    const std::unique_ptr<Net> net = Must(MakeTcpNet("lo", sockets));
    const std::unique_ptr<NetListener> listener = Must(net->Listen());
    const std::unique_ptr<NetConnector> connector = Must(net->Connect(listener->handle()));
    while (sender == nullptr || receiver == nullptr) {
      if (sender == nullptr) sender = Must(connector->Finish());
      if (receiver == nullptr) receiver = Must(listener->Accept());
    }
  }

  // With two in flight, as a rank's slots allow.
  void Send(const Bytes& message, int64_t count) const {
    for (int64_t posted = 0, done = 0; done < count;) {
      if (posted < count && posted < done + 2 && Must(sender->Post(message))) {
        ++posted;
      } else if (Must(sender->Test())) {
        ++done;
      } else {
        std::this_thread::yield();
      }
    }
  }

  void Receive(Bytes& buffer) const {
    Must(receiver->Post(buffer));
    while (!Must(receiver->Test())) std::this_thread::yield();
  }

  std::unique_ptr<NetSender> sender;
  std::unique_ptr<NetReceiver> receiver;
};

// Of all this process's sockets but the standard streams.
void LimitFlows(int64_t megabits) {
  const auto bytes_per_second = static_cast<uint32_t>(megabits * 1'000'000 / 8);
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    if (const int fd = std::stoi(entry.path().filename()); fd > 2) {
      setsockopt(fd, SOL_SOCKET, SO_MAX_PACING_RATE, &bytes_per_second, sizeof bytes_per_second);
    }
  }
}

void Stream(benchmark::State& state) {
  const Bytes message(state.range(0));
  const Connection connection(state.range(1));
  if (state.range(2) != 0) LimitFlows(state.range(2));
  const std::jthread peer([&, count = state.max_iterations] { connection.Send(message, count); });
  Bytes buffer(message.size());
  while (state.KeepRunning()) connection.Receive(buffer);
  state.SetBytesProcessed(state.iterations() * state.range(0));
}

void RoundTrip(benchmark::State& state) {
  const Connection there(1);
  const Connection back(1);
  const std::jthread peer([&, count = state.max_iterations, size_bytes = state.range(0)] {
    Bytes echo(size_bytes);
    for (int64_t i = 0; i < count; ++i) {
      there.Receive(echo);
      back.Send(echo, 1);
    }
  });
  Bytes message(state.range(0));
  while (state.KeepRunning()) {
    there.Send(message, 1);
    back.Receive(message);
  }
}

BENCHMARK(Stream)
    ->ArgNames({"bytes", "sockets", "flow_mbit"})
    ->ArgsProduct({{4 << 10}, {1}, {0}})
    ->ArgsProduct({{128 << 10, 4 << 20}, {1, 2, 4}, {0, 1000}})
    ->UseRealTime()
    ->Unit(benchmark::kMicrosecond);
BENCHMARK(RoundTrip)->ArgName("bytes")->Arg(32)->Arg(4 << 10)->UseRealTime()->Unit(
    benchmark::kMicrosecond);

}  // namespace
}  // namespace rccl
