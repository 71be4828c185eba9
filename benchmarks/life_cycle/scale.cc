// What a rank costs as the job grows: CPU ranks in pretended hosts, over loopback.
//
// Usage: scale_benchmark LIBRARY RANKS [RANKS_A_HOST]
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "benchmarks/life_cycle/holdings.h"
#include "benchmarks/life_cycle/library.h"
#include "benchmarks/life_cycle/report.h"
#include "benchmarks/life_cycle/watchdog.h"
#include "tools/perf/local_launcher.h"

namespace rccl::life_cycle {
namespace {

constexpr int kMostRanks = 1024;
constexpr int kPatienceSeconds = 240;

// Those with a peer, of one address family or of the others.
int CountConnections(bool unix_sockets) {
  int count = 0;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    sockaddr_storage peer = {};
    socklen_t size = sizeof peer;
    const int fd = std::stoi(entry.path().filename());
    if (fd > 2 && getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0) {
      count += (peer.ss_family == AF_UNIX) == unix_sockets ? 1 : 0;
    }
  }
  return count;
}

double ProcessorMs() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  const auto ms = [](timeval time) {
    return 1e3 * static_cast<double>(time.tv_sec) + 1e-3 * static_cast<double>(time.tv_usec);
  };
  return ms(usage.ru_utime) + ms(usage.ru_stime);
}

absl::Status Measure(perf::Team& team, const std::string& path, int ranks_on_host) {
  setenv("RCCL_DEVICE", "cpu", /*overwrite=*/1);
  setenv("NCCL_SOCKET_IFNAME", "lo", /*overwrite=*/1);
  setenv("NCCL_HOSTID", absl::StrCat(team.rank() / ranks_on_host).c_str(), /*overwrite=*/1);
  ASSIGN_OR_RETURN(const Library library, Library::Open(path));
  const std::vector<float> input(256 << 10, static_cast<float>(team.rank() + 1));
  std::vector<float> output(input.size());
  ASSIGN_OR_RETURN(const Holdings before, ReadHoldings(nullptr));
  Report report(team);
  report.Note(absl::StrCat(team.size(), " CPU ranks, ", ranks_on_host, " to a pretended host"));

  const auto timed = [&](std::string_view name, int repeats, const auto& step) -> absl::Status {
    Watch(name, kPatienceSeconds);
    team.Barrier();
    const Stopwatch stopwatch;
    const double processor_ms = ProcessorMs();
    for (int i = 0; i < repeats; ++i) RETURN_IF_ERROR(step());
    const double used_ms = ProcessorMs() - processor_ms;
    report.Figure(name, stopwatch.ElapsedMs() / repeats, "ms");
    report.Figure("  of which on a processor", used_ms / repeats, "ms");
    return absl::OkStatus();
  };
  ncclUniqueId id = {};
  if (team.rank() == 0) RETURN_IF_ERROR(library.Check(library.get_unique_id(&id), "making an id"));
  id = team.Gather<ncclUniqueId>({&id, 1})[0];
  ncclComm_t comm = nullptr;
  RETURN_IF_ERROR(timed("init", 1, [&] {
    return library.Check(library.init(&comm, team.size(), id, team.rank(), nullptr), "init");
  }));
  const auto all_reduce = [&](size_t count) -> absl::Status {
    output[0] = output[count - 1] = 0;
    RETURN_IF_ERROR(library.Check(
        library.all_reduce(input.data(), output.data(), count, ncclFloat, ncclSum, comm, nullptr),
        "all-reduce"));
    const float sum = static_cast<float>(team.size() * (team.size() + 1)) / 2;
    const bool right =
        std::ranges::count(std::span(output).first(count), sum) == static_cast<ptrdiff_t>(count);
    return right ? absl::OkStatus() : absl::InternalError("an all-reduce gave a wrong result");
  };
  RETURN_IF_ERROR(timed("first all-reduce of 32 B", 1, [&] { return all_reduce(8); }));
  RETURN_IF_ERROR(timed("all-reduce of 32 B", 10, [&] { return all_reduce(8); }));
  RETURN_IF_ERROR(all_reduce(input.size()));
  RETURN_IF_ERROR(timed("all-reduce of 1 MiB", 3, [&] { return all_reduce(input.size()); }));

  ASSIGN_OR_RETURN(const Holdings after, ReadHoldings(nullptr));
  report.Figure("TCP connections", CountConnections(false), "");
  report.Figure("Unix connections", CountConnections(true), "");
  report.Figure("descriptors", (after - before).descriptors, "");
  report.Figure("threads", (after - before).threads, "");
  report.Figure("resident memory", (after - before).resident_mib, "MiB");
  return timed("destroy", 1, [&] { return library.Check(library.destroy(comm), "destroy"); });
}

absl::StatusOr<int> Run(std::span<char*> words) {
  int ranks = 0;
  int ranks_on_host = 8;
  if (words.size() < 3 || words.size() > 4 || !absl::SimpleAtoi(words[2], &ranks) || ranks < 1 ||
      ranks > kMostRanks ||
      (words.size() == 4 && (!absl::SimpleAtoi(words[3], &ranks_on_host) || ranks_on_host < 1))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "usage: scale_benchmark LIBRARY RANKS [RANKS_A_HOST], with up to ", kMostRanks, " ranks"));
  }
  return perf::RunProcesses(ranks, /*bind=*/false, [&](perf::Team& team) {
    const absl::Status status = Measure(team, words[1], ranks_on_host);
    if (!status.ok()) team.Fail(status);
  });
}

}  // namespace
}  // namespace rccl::life_cycle

int main(int argc, char** argv) {
  const absl::StatusOr<int> status = rccl::life_cycle::Run({argv, argv + argc});
  return status.ok() ? *status : rccl::perf::ReportFailure(status.status());
}
