// How ranks choose a network, and what RDMA does when links fail.
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/suites.h"
#include "tests/windows.h"

namespace rccl::test {
namespace {

constexpr char kOldPlugin[] = "transport/plugin/test_plugin_v8.so";

void AllReduce(Rank& rank, const Member& member, size_t count, uint64_t seed = 0) {
  const reference::Call call = {.count = count, .seed = rank.seed() + seed};
  RunCalls(rank, member, {&call, 1});
}

// Rank 0 finds `text` in its log.
std::function<void(Rank&)> WorksAndSays(std::string text) {
  return [text = std::move(text)](Rank& rank) {
    const Member member = rank.Join();
    AllReduce(rank, member, 20'000);
    if (rank.index() == 0) ExpectMentions(ReadLog(), {text});
    rank.Destroy(member);
  };
}

std::function<void(Rank&)> IsRefused(ncclResult_t code, std::string text,
                                     const char* net_name = nullptr) {
  return [=](Rank& rank) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.netName = net_name;
    ncclComm_t comm = nullptr;
    const ncclResult_t result =
        ncclCommInitRankConfig(&comm, rank.count(), rank.ShareId(), rank.index(), &config);
    // A rank may hear of another's failure before it meets its own.
    Expect(result != ncclSuccess && std::ranges::count(rank.Share(result), code) > 0,
           "init fails with the cause's code");
    ExpectMentions(ncclGetLastError(nullptr), {text});
  };
}

// The guest's rxeN is on ethN, which is cabled to a switch's portN.
void SetLink(const std::string& interface, bool up) {
  if (access("/run/rxe", F_OK) != 0) GiveUp("links are only taken down within ./dev guest");
  ifreq request = {};
  interface.copy(request.ifr_name, IFNAMSIZ - 1);
  const int fd = socket(AF_INET, SOCK_DGRAM, 0);
  Expect(ioctl(fd, SIOCGIFFLAGS, &request) == 0, "the interface exists");
  request.ifr_flags =
      static_cast<int16_t>(up ? request.ifr_flags | IFF_UP : request.ifr_flags & ~IFF_UP);
  Expect(ioctl(fd, SIOCSIFFLAGS, &request) == 0, "the interface can be switched");
  close(fd);
}

uint64_t SentBytes(int device) {
  uint64_t size_bytes = 0;
  std::ifstream(absl::StrCat("/sys/class/net/eth", device, "/statistics/tx_bytes")) >> size_bytes;
  return size_bytes;
}

// More than probes and adverts come to.
void AwaitDataFrom(int device) {
  const absl::Time deadline = absl::Now() + absl::Seconds(60);
  for (const uint64_t before = SentBytes(device); SentBytes(device) < before + 40'000;) {
    if (absl::Now() > deadline) GiveUp(absl::StrCat("rxe", device, " carries no data"));
    absl::SleepFor(absl::Milliseconds(5));
  }
}

// Each flap hits a port that is carrying data, at either end of its cable.
void Flap(uint64_t seed) {
  std::mt19937_64 random(seed);
  for (int flap = 0; flap < 50; ++flap) {
    const int device = static_cast<int>(random() % 4);
    const std::string interface = absl::StrCat(random() % 2 == 0 ? "eth" : "port", device);
    AwaitDataFrom(device);
    absl::SleepFor(absl::Microseconds(random() % 30'000));
    SetLink(interface, false);
    // Some end before the NIC has given up.
    absl::SleepFor(absl::Milliseconds(random() % 400));
    SetLink(interface, true);
  }
  for (int device = 0; device < 4; ++device) AwaitDataFrom(device);
}

void CheckFlaps(Rank& rank) {
  const Member member = rank.Join();
  std::atomic<bool> over = false;
  std::jthread flapper;
  if (rank.index() == 0) {
    flapper = std::jthread([&] {
      Flap(rank.seed());
      over = true;
    });
  }
  for (uint64_t round = 0; rank.Share(over)[0] == 0; ++round) {
    AllReduce(rank, member, 20'000 + round % 7 * 5001, round);
  }
  ExpectMentions(ReadLog(), {"its data takes any other path", "works again\n"});
  rank.Destroy(member);
}

void CheckNoPathLeft(Rank& rank) {
  const Member member = rank.Join();
  AllReduce(rank, member, 1000);
  const auto set_links = [&](bool up) {
    rank.Barrier();
    if (rank.index() == 0) {
      for (const char* port : {"port0", "port1"}) SetLink(port, up);
    }
    rank.Barrier();
  };
  set_links(false);
  std::byte* memory = rank.device().memory();
  const ncclResult_t returned = ncclAllReduce(memory, memory, 1000, ncclFloat32, ncclSum,
                                              member.comm, rank.device().stream());
  ExpectFailure(rank, member.comm, returned, ncclRemoteError, {"no RDMA path has worked", "rxe0"});
  set_links(true);
}

}  // namespace

void AddFabricJobs(const Options& options, std::vector<Job>& jobs) {
  using Variables = decltype(Job::environment);
  const auto add = [&](std::string_view name, std::function<void(Rank&)> body,
                       Variables variables) -> Job& {
    Job& job = jobs.emplace_back(MakeHostsJob(name, std::move(body), {0, 1}));
    job.environment = std::move(variables);
    job.keeps_log = true;
    job.max_bytes = 256 << 10;
    return job;
  };
  const std::pair<std::string, std::string> any_net = {"NCCL_NET", ""};
  if (options.fabric == Fabric::kPlugin) {
    const auto old = [&](const char* name, const char* value) {
      return Variables{any_net,
                       {"NCCL_NET_PLUGIN", kOldPlugin},
                       {"TEST_PLUGIN_BASE", kOwnPlugin},
                       {name, value}};
    };
    add("Plugins.OfAnOldVersionWork", WorksAndSays("NICs of the network old: tcp"),
        old("NCCL_NET", "OLD"));
    add("Plugins.ThatFailAreNamed",
        WorksAndSays(absl::StrCat("ERROR the net plugin ", kOldPlugin, " is not used")),
        old("TEST_PLUGIN_FAULT", "init"));
    add("Plugins.MaySetSettings", IsRefused(ncclInvalidArgument, "nonesuch.xml"),
        old("TEST_PLUGIN_SETS", "NCCL_TOPO_FILE=nonesuch.xml"));
    add("Plugins.ThatOneRankLacksAreNotUsed", WorksAndSays("the ranks use the first that all have"),
        {any_net})
        .prepare = [](int rank) { setenv("NCCL_NET_PLUGIN", "none", rank); };
    add("Networks.ThatAreAskedForMustExist",
        IsRefused(ncclInvalidUsage, "NCCL_NET asks for \"IB\""), {{"NCCL_NET", "IB"}});
    add("Networks.ThatAConfigAsksForMustExist",
        IsRefused(ncclInvalidUsage, "netName asks for \"Pigeon\"", "Pigeon"), {any_net});
  }
  if (options.fabric == Fabric::kRxe) {
    add("Rdma.IsTheDefaultAndFusesAsAsked", WorksAndSays("NICs of the network IB: rxe0+rxe1"),
        {any_net});
    add("Rdma.FusesByForce", WorksAndSays("IB: rxe0+rxe2, rxe1 "),
        {{"NCCL_IB_HCA", "rxe0,rxe1,rxe2"},
         {"NCCL_NET_MERGE_LEVEL", "LOC"},
         {"NCCL_NET_FORCE_MERGE", "rxe0,rxe2"}});
    add("Rdma.RunsThroughThePlugin", WorksAndSays("NICs of the network rccl: rxe0+rxe1"),
        {any_net, {"NCCL_NET_PLUGIN", kOwnPlugin}});
    add("Rdma.ThatIsUnusableIsNamed", WorksAndSays("ERROR using TCP on a host with RDMA NICs"),
        {any_net, {"NCCL_IB_HCA", "mlx5"}});
    add("Rdma.StaysExactThroughFiftyFlaps", CheckFlaps, {{"NCCL_IB_TIMEOUT", "12"}});
    add("Rdma.FailsWhenNoPathIsLeft", CheckNoPathLeft, {{"NCCL_IB_TIMEOUT", "12"}});
  }
}

}  // namespace rccl::test
