// Queries, configs, the end of a communicator's life, and every argument that can be wrong.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/script.h"
#include "tests/suites.h"
#include "tests/windows.h"

namespace rccl::test {
namespace {

// The last error must have `name` as a whole word. It belongs to the process, so only one thread
// may be making mistakes.
void ExpectRefused(ncclResult_t result, std::string_view name, Where where = Where::current()) {
  ExpectResult(result, ncclInvalidArgument, where);
  std::string words = ncclGetLastError(nullptr);
  const std::string message = words;
  std::ranges::replace_if(words, [](char c) { return !absl::ascii_isalnum(c); }, ' ');
  if (absl::StrCat(" ", words, " ").find(absl::StrCat(" ", name, " ")) == std::string::npos) {
    Fail(absl::StrCat("\"", message, "\" does not name ", name), where);
  }
  // Another error, so that this message cannot pass the next check too.
  ExpectResult(ncclGroupEnd(), ncclInvalidUsage, where);
}

// What a C program can pass for an enumeration.
template <class Enum>
Enum FromInt(int value) {
  return static_cast<Enum>(value);  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
}

void CheckQueries(Rank& rank, ncclComm_t comm) {
  Step("queries");
  int value = -1;
  Require(ncclGetVersion(&value));
  Expect(value == NCCL_VERSION_CODE, "the version is the header's");
  Require(ncclCommCount(comm, &value));
  Expect(value == rank.count(), "ncclCommCount gives nranks");
  Require(ncclCommUserRank(comm, &value));
  Expect(value == rank.index(), "ncclCommUserRank gives the rank");
  Require(ncclCommCuDevice(comm, &value));
  Expect(!rank.options().has_streams() || value == rank.device().ordinal(),
         "ncclCommCuDevice gives the device");
  Expect(ncclGetLastError(comm) != nullptr && ncclGetLastError(nullptr) != nullptr,
         "the last error is never null");
  std::set<std::string> texts;
  for (int result = 0; result <= ncclNumResults; ++result) {
    const char* text = ncclGetErrorString(static_cast<ncclResult_t>(result));
    if (text != nullptr && *text != '\0') texts.insert(text);
  }
  Expect(texts.size() == ncclNumResults + 1, "each result, and an unknown one, has its own text");
}

void CheckBadQueries(ncclComm_t comm) {
  Step("bad queries");
  int value = 0;
  ncclResult_t state = ncclSuccess;
  ExpectRefused(ncclGetVersion(nullptr), "version");
  ExpectRefused(ncclGetUniqueId(nullptr), "uniqueId");
  ExpectRefused(ncclCommCount(nullptr, &value), "comm");
  ExpectRefused(ncclCommCount(comm, nullptr), "count");
  ExpectRefused(ncclCommUserRank(nullptr, &value), "comm");
  ExpectRefused(ncclCommUserRank(comm, nullptr), "rank");
  ExpectRefused(ncclCommCuDevice(nullptr, &value), "comm");
  ExpectRefused(ncclCommCuDevice(comm, nullptr), "device");
  ExpectRefused(ncclCommGetAsyncError(nullptr, &state), "comm");
  ExpectRefused(ncclCommGetAsyncError(comm, nullptr), "asyncError");
}

// The arguments of any call that communicates, all good until one is changed.
struct Arguments {
  void* send;
  void* receive;
  ncclComm_t comm;
  void* stream;
  std::byte* bias;
  size_t count = 1;
  ncclDataType_t type = ncclFloat32;
  ncclRedOp_t op = ncclSum;
  int root = 0;
};

struct Function {
  const char* name;
  ncclResult_t (*call)(const Arguments&);
  bool reduces = false;
  bool rooted = false;
  const char* count_name = "count";
  const char* send_name = "sendbuff";
  const char* receive_name = "recvbuff";
  const char* root_name = "root";
};

constexpr size_t kOffsets[] = {0, 1};

constexpr Function kFunctions[] = {
    {"ncclAllReduce",
     [](const Arguments& a) {
       return ncclAllReduce(a.send, a.receive, a.count, a.type, a.op, a.comm, a.stream);
     },
     true},
    {"ncclReduce",
     [](const Arguments& a) {
       return ncclReduce(a.send, a.receive, a.count, a.type, a.op, a.root, a.comm, a.stream);
     },
     true, true},
    {"ncclReduceScatter",
     [](const Arguments& a) {
       return ncclReduceScatter(a.send, a.receive, a.count, a.type, a.op, a.comm, a.stream);
     },
     true, false, "recvcount"},
    {"ncclBroadcast",
     [](const Arguments& a) {
       return ncclBroadcast(a.send, a.receive, a.count, a.type, a.root, a.comm, a.stream);
     },
     false, true},
    {"ncclBcast",
     [](const Arguments& a) {
       return ncclBcast(a.receive == nullptr ? nullptr : a.send, a.count, a.type, a.root, a.comm,
                        a.stream);
     },
     false, true, "count", "buff", "buff"},
    {"ncclAllGather",
     [](const Arguments& a) {
       return ncclAllGather(a.send, a.receive, a.count, a.type, a.comm, a.stream);
     },
     false, false, "sendcount"},
    {"ncclAlltoAll",
     [](const Arguments& a) {
       return ncclAlltoAll(a.send, a.receive, a.count, a.type, a.comm, a.stream);
     }},
    {"ncclAlltoAllv",
     [](const Arguments& a) {
       const size_t sent[] = {a.count, a.count};
       const size_t received[] = {a.count, 1};
       return ncclAlltoAllv(a.send, sent, kOffsets, a.receive, received, kOffsets, a.type, a.comm,
                            a.stream);
     },
     false, false, "sendcounts"},
    {"ncclGather",
     [](const Arguments& a) {
       return ncclGather(a.send, a.receive, a.count, a.type, a.root, a.comm, a.stream);
     },
     false, true},
    {"ncclScatter",
     [](const Arguments& a) {
       return ncclScatter(a.send, a.receive, a.count, a.type, a.root, a.comm, a.stream);
     },
     false, true},
    {"ncclAllReduceWithBias",
     [](const Arguments& a) {
       return ncclAllReduceWithBias(a.send, a.receive, a.count, a.type, a.op, a.comm, a.stream,
                                    a.bias);
     },
     true},
    {"ncclReduceConfig",
     [](const Arguments& a) {
       const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
       return ncclReduceConfig(a.send, a.receive, a.count, a.type, a.op, a.root, a.comm, a.stream,
                               &config);
     },
     true, true},
    {"ncclSend",
     [](const Arguments& a) {
       return ncclSend(a.receive == nullptr ? nullptr : a.send, a.count, a.type, 1 - a.root, a.comm,
                       a.stream);
     },
     false, true, "count", "sendbuff", "sendbuff", "peer"},
    {"ncclRecv",
     [](const Arguments& a) {
       return ncclRecv(a.send == nullptr ? nullptr : a.receive, a.count, a.type, 1 - a.root, a.comm,
                       a.stream);
     },
     false, true, "count", "recvbuff", "recvbuff", "peer"},
};

// For rank 0 of 2.
void CheckBadCollectives(const Arguments& good, bool on_gpu) {
  for (const Function& function : kFunctions) {
    Step(absl::StrCat("bad arguments of ", function.name));
    const auto with = [&](auto field, auto value) {
      Arguments arguments = good;
      arguments.*field = value;
      return function.call(arguments);
    };
    ExpectRefused(with(&Arguments::comm, nullptr), "comm");
    ExpectRefused(with(&Arguments::send, nullptr), function.send_name);
    ExpectRefused(with(&Arguments::receive, nullptr), function.receive_name);
    ExpectRefused(with(&Arguments::count, SIZE_MAX / 2), function.count_name);
    ExpectRefused(with(&Arguments::type, ncclNumTypes), "datatype");
    if (function.reduces) {
      ExpectRefused(with(&Arguments::op, ncclNumOps), "op");
      ExpectRefused(with(&Arguments::op, ncclMaxRedOp), "op");
    }
    if (function.rooted) {
      ExpectRefused(with(&Arguments::root, -1), function.root_name);
      ExpectRefused(with(&Arguments::root, 2), function.root_name);
    }
    if (!on_gpu) ExpectRefused(with(&Arguments::stream, good.send), "stream");
  }

  Step("bad biases");
  const auto with_bias = [&](const void* bias) {
    return ncclAllReduceWithBias(good.send, good.receive, 4, good.type, good.op, good.comm,
                                 good.stream, bias);
  };
  ExpectRefused(with_bias(nullptr), "acc");
  ExpectRefused(with_bias(good.bias + 1), "acc");
  ExpectRefused(with_bias(good.receive), "acc");
  ExpectRefused(with_bias(static_cast<float*>(good.receive) + 3), "acc");
  const float on_host[4] = {};
  if (on_gpu) ExpectRefused(with_bias(on_host), "acc");

  Step("null arrays, and values that no enumeration has");
  constexpr const char* kArrayNames[] = {"sendcounts", "sdispls", "recvcounts", "rdispls"};
  for (int null = 0; null < 4; ++null) {
    const auto array = [&](int index) { return index == null ? nullptr : kOffsets; };
    ExpectRefused(ncclAlltoAllv(good.send, array(0), array(1), good.receive, array(2), array(3),
                                good.type, good.comm, good.stream),
                  kArrayNames[null]);
  }
  ExpectRefused(ncclAllReduce(good.send, good.receive, 1, FromInt<ncclDataType_t>(-1), ncclSum,
                              good.comm, good.stream),
                "datatype");
  ExpectRefused(ncclAllReduce(good.send, good.receive, 1, good.type, FromInt<ncclRedOp_t>(-1),
                              good.comm, good.stream),
                "op");
}

void CheckBadOperators(const Arguments& good, ncclComm_t other_comm) {
  Step("bad operators");
  float scalar = 2;
  ncclRedOp_t op = ncclSum;
  ncclComm_t comm = good.comm;
  constexpr ncclScalarResidence_t kHost = ncclScalarHostImmediate;
  ExpectRefused(ncclRedOpCreatePreMulSum(nullptr, &scalar, ncclFloat32, kHost, comm), "op");
  ExpectRefused(ncclRedOpCreatePreMulSum(&op, nullptr, ncclFloat32, kHost, comm), "scalar");
  ExpectRefused(ncclRedOpCreatePreMulSum(&op, &scalar, ncclNumTypes, kHost, comm), "datatype");
  ExpectRefused(
      ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat32, FromInt<ncclScalarResidence_t>(2), comm),
      "residence");
  ExpectRefused(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat32, kHost, nullptr), "comm");
  ExpectRefused(ncclRedOpDestroy(ncclSum, comm), "op");
  ExpectRefused(ncclRedOpDestroy(ncclMaxRedOp, comm), "op");

  Require(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat32, kHost, comm));
  const auto reduce = [&](ncclDataType_t type, ncclComm_t on) {
    return ncclAllReduce(good.send, good.receive, 1, type, op, on, good.stream);
  };
  ExpectRefused(reduce(ncclFloat16, comm), "op");
  ExpectRefused(reduce(ncclFloat32, other_comm), "op");
  ExpectRefused(ncclRedOpDestroy(op, other_comm), "op");
  ExpectRefused(ncclRedOpDestroy(op, nullptr), "comm");
  Require(ncclRedOpDestroy(op, comm));
  ExpectRefused(ncclRedOpDestroy(op, comm), "op");
  ExpectRefused(reduce(ncclFloat32, comm), "op");
}

void CheckBadCollectiveConfigs(const Arguments& good) {
  for (const reference::Call& call : CallMaker(1, 2, 8, 1).EachCollective(8)) {
    if (call.collective == reference::Collective::kAlltoAllv) continue;
    Step(absl::StrCat("bad configs of ", Describe(call)));
    const auto with = [&](auto field, auto value) {
      ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
      config.maxCTAs = 4;
      config.*field = value;
      return CallWithConfig(
          call, {good.send, good.receive, good.comm, static_cast<gpu::Stream>(good.stream)},
          &config);
    };
    using Config = ncclCollConfig_t;
    ExpectRefused(with(&Config::magic, 0U), "magic");
    ExpectRefused(with(&Config::size, size_t{8}), "size");
    ExpectRefused(with(&Config::minCTAs, 0), "minCTAs");
    ExpectRefused(with(&Config::minCTAs, 5), "minCTAs");
    ExpectRefused(with(&Config::maxCTAs, 0), "maxCTAs");
    ExpectRefused(with(&Config::nvlsCTAs, 0), "nvlsCTAs");
    ExpectRefused(with(&Config::cgaClusterSize, -1), "cgaClusterSize");
    ExpectRefused(with(&Config::algSelection, "ring"), "algSelection");
    ExpectRefused(with(&Config::forceAlgSelection, 2), "forceAlgSelection");
    ExpectRefused(with(&Config::CTAPolicy, -1), "CTAPolicy");
  }
}

void CheckBadRegistrations(const Arguments& good, ncclComm_t other_comm) {
  Step("bad registrations");
  void* handle = nullptr;
  ExpectRefused(ncclCommRegister(nullptr, good.send, 8, &handle), "comm");
  ExpectRefused(ncclCommRegister(good.comm, nullptr, 8, &handle), "buff");
  ExpectRefused(ncclCommRegister(good.comm, good.send, 8, nullptr), "handle");
  Require(ncclCommRegister(good.comm, good.send, 8, &handle));
  ExpectRefused(ncclCommDeregister(nullptr, handle), "comm");
  ExpectResult(ncclCommDeregister(good.comm, good.send), ncclInvalidUsage);
  // A null handle is allowed, and is then no mistake anywhere.
  const ncclResult_t unknown = handle == nullptr ? ncclSuccess : ncclInvalidUsage;
  ExpectResult(ncclCommDeregister(other_comm, handle), unknown);
  Require(ncclCommDeregister(good.comm, handle));
  ExpectResult(ncclCommDeregister(good.comm, handle), unknown);
  Require(ncclCommDeregister(good.comm, nullptr));
}

void CheckBadAllocations(const Device& device) {
  Step("bad allocations");
  device.MakeCurrent();
  void* memory = static_cast<void*>(&memory);
  ExpectRefused(ncclMemAlloc(nullptr, 8), "ptr");
  Require(ncclMemAlloc(&memory, 0));
  Expect(memory == nullptr, "a size of 0 gives NULL");
  Require(ncclMemFree(nullptr));
  ExpectResult(ncclMemAlloc(&memory, size_t{1} << 44), ncclSystemError);
  ExpectMentions(ncclGetLastError(nullptr), {absl::StrCat(size_t{1} << 44)});
  Expect(ncclMemAlloc(&memory, SIZE_MAX) != ncclSuccess, "a size that rounds up to 0 is refused");
  Expect(memory == nullptr, "a failed allocation gives no memory");

  Require(ncclMemAlloc(&memory, 5));
  Expect(reinterpret_cast<uintptr_t>(memory) % NCCL_WIN_REQUIRED_ALIGNMENT == 0,
         "the memory is aligned for a window");
  ExpectResult(ncclMemFree(static_cast<std::byte*>(memory) + 1), ncclInvalidArgument);
  ExpectResult(ncclMemFree(device.memory()), ncclInvalidArgument);
  Require(ncclMemFree(memory));
  ExpectResult(ncclMemFree(memory), ncclInvalidArgument);
}

// Ends this rank's use of `window`, which begins at good.send.
void CheckBadWindows(const Arguments& good, ncclComm_t other_comm, ncclWindow_t window) {
  Step("bad windows");
  ncclWindow_t made = nullptr;
  ExpectRefused(ncclCommWindowRegister(nullptr, good.send, 4096, &made, 0), "comm");
  ExpectRefused(ncclCommWindowRegister(good.comm, nullptr, 4096, &made, 0), "buff");
  ExpectRefused(ncclCommWindowRegister(good.comm, good.send, 0, &made, 0), "size");
  ExpectRefused(ncclCommWindowRegister(good.comm, good.send, SIZE_MAX, &made, 0), "size");
  ExpectRefused(ncclCommWindowRegister(good.comm, good.send, 4096, nullptr, 0), "win");
  for (const int flags : {16, -1}) {
    ExpectRefused(ncclCommWindowRegister(good.comm, good.send, 4096, &made, flags), "winFlags");
  }
  Expect(made == nullptr, "a failed registration gives no window");

  void* buffer = nullptr;
  const auto expect_unknown = [&](ncclComm_t comm, ncclWindow_t unknown) {
    ExpectRefused(ncclWinGetUserPtr(comm, unknown, &buffer), "win");
    ExpectRefused(ncclCommWindowDeregister(comm, unknown), "win");
  };
  ExpectRefused(ncclWinGetUserPtr(nullptr, window, &buffer), "comm");
  ExpectRefused(ncclWinGetUserPtr(good.comm, nullptr, &buffer), "win");
  ExpectRefused(ncclWinGetUserPtr(good.comm, window, nullptr), "outUserPtr");
  ExpectRefused(ncclCommWindowDeregister(nullptr, window), "comm");
  expect_unknown(good.comm, static_cast<ncclWindow_t>(good.send));
  expect_unknown(other_comm, window);
  ExpectResult(ncclCommDeregister(good.comm, window), ncclInvalidUsage);
  Require(ncclWinGetUserPtr(good.comm, window, &buffer));
  Expect(buffer == good.send, "the window is still there");
  Require(ncclCommWindowDeregister(good.comm, window));
  expect_unknown(good.comm, window);
  Require(ncclCommWindowDeregister(good.comm, nullptr));
}

void CheckBadSuspensions(ncclComm_t comm) {
  Step("bad suspensions and statistics");
  uint64_t value = 0;
  ExpectRefused(ncclCommSuspend(nullptr, NCCL_SUSPEND_MEM), "comm");
  for (const int flags : {0, 2, 3, -1}) ExpectRefused(ncclCommSuspend(comm, flags), "flags");
  ExpectRefused(ncclCommResume(nullptr), "comm");
  ExpectResult(ncclCommResume(comm), ncclInvalidUsage);
  ExpectRefused(ncclCommMemStats(nullptr, ncclStatGpuMemTotal, &value), "comm");
  ExpectRefused(ncclCommMemStats(comm, ncclStatGpuMemTotal, nullptr), "value");
  for (const int stat : {4, 99, -1}) {
    ExpectRefused(ncclCommMemStats(comm, FromInt<ncclCommMemStat_t>(stat), &value), "stat");
  }
}

// For rank 0 of 2. Were the handle cleared, nobody could free the communicator.
void CheckBadChildrenInTheParentsPlace(ncclComm_t parent) {
  Step("bad children whose newcomm is the variable that holds comm");
  ncclComm_t comm = parent;
  const auto expect_kept = [&](ncclResult_t result, std::string_view name,
                               Where where = Where::current()) {
    ExpectRefused(result, name, where);
    Expect(std::exchange(comm, parent) == parent, "the variable keeps the parent", where);
  };
  ncclConfig_t bad = NCCL_CONFIG_INITIALIZER;
  bad.blocking = 2;
  int ranks[] = {0, 1, 2};
  expect_kept(ncclCommSplit(comm, 0, 0, &comm, &bad), "blocking");
  expect_kept(ncclCommSplit(comm, NCCL_SPLIT_NOCOLOR, 0, &comm, &bad), "blocking");
  expect_kept(ncclCommShrink(comm, nullptr, 1, &comm, nullptr, 0), "excludeRanksList");
  expect_kept(ncclCommShrink(comm, &ranks[0], 1, &comm, nullptr, 0), "excludeRanksList");
  expect_kept(ncclCommShrink(comm, &ranks[2], 1, &comm, nullptr, 0), "excludeRanksList");
  expect_kept(ncclCommShrink(comm, &ranks[1], 1, &comm, nullptr, 2), "shrinkFlags");
  expect_kept(ncclCommShrink(comm, &ranks[1], 1, &comm, &bad, 0), "blocking");
  expect_kept(ncclCommGrow(comm, 2, nullptr, -1, &comm, nullptr), "nRanks");
  expect_kept(ncclCommGrow(comm, 3, nullptr, 0, &comm, nullptr), "rank");
  expect_kept(ncclCommGrow(comm, 3, nullptr, -1, &comm, &bad), "blocking");
}

void CheckArguments(Rank& rank) {
  const Member member = rank.Join();
  const Member other = rank.Join();
  ncclWindow_t window = RegisterWindow(member, rank.device());
  CheckQueries(rank, member.comm);
  rank.Barrier();
  if (rank.index() == 0) {
    const Device& device = rank.device();
    const Arguments good = {device.memory(), device.memory() + 256, member.comm, device.stream(),
                            device.memory() + 512};
    CheckBadQueries(member.comm);
    CheckBadCollectives(good, rank.options().has_streams());
    CheckBadOperators(good, other.comm);
    CheckBadCollectiveConfigs(good);
    CheckBadRegistrations(good, other.comm);
    CheckBadAllocations(device);
    CheckBadWindows(good, other.comm, window);
    CheckBadSuspensions(member.comm);
    CheckBadChildrenInTheParentsPlace(member.comm);
    Step("an empty call, which needs neither buffers nor peers");
    Require(ncclAllReduce(nullptr, nullptr, 0, ncclFloat32, ncclSum, member.comm, good.stream));
  }
  // None of that has reached the other rank, or hurt the communicator.
  rank.Barrier();
  RunCalls(rank, member, MakerFor(rank).EachCollective(1000));
  Script script(rank, rank.device());
  script.AddRing(member, 1000);
  script.Run(Grouping::kSections);
  RegisterWindow(member, rank.device());
  rank.Destroy(other);
  rank.Destroy(member);
}

void CheckBadInits(const ncclUniqueId& id, bool on_gpu) {
  Step("bad arguments of the init functions");
  ncclComm_t comm = nullptr;
  ExpectRefused(ncclCommInitRank(nullptr, 1, id, 0), "comm");
  ExpectRefused(ncclCommInitRank(&comm, 0, id, 0), "nranks");
  ExpectRefused(ncclCommInitRank(&comm, -1, id, 0), "nranks");
  ExpectRefused(ncclCommInitRank(&comm, 2, id, -1), "rank");
  ExpectRefused(ncclCommInitRank(&comm, 2, id, 2), "rank");
  ExpectRefused(ncclCommInitRank(&comm, 2, ncclUniqueId{}, 1), "commId");
  ExpectRefused(ncclCommInitRankConfig(nullptr, 1, id, 0, nullptr), "comm");
  ExpectRefused(ncclCommInitAll(nullptr, 1, nullptr), "comms");
  ExpectRefused(ncclCommInitAll(&comm, 0, nullptr), "ndev");
  ExpectRefused(ncclCommInitAll(&comm, -1, nullptr), "ndev");
  if (on_gpu) {
    for (const int device : {-1, 1000}) {
      ExpectRefused(ncclCommInitAll(&comm, 1, &device), "devlist");
    }
  }
  Expect(comm == nullptr, "a failed init gives no communicator");
}

void CheckBadConfigs(const ncclUniqueId& id) {
  Step("bad configs");
  const auto init = [&](auto field, auto value) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 4;
    config.*field = value;
    ncclComm_t comm = nullptr;
    return ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  };
  using Config = ncclConfig_t;
  ExpectRefused(init(&Config::magic, 0U), "magic");
  ExpectRefused(init(&Config::blocking, 2), "blocking");
  ExpectRefused(init(&Config::cgaClusterSize, -1), "cgaClusterSize");
  ExpectRefused(init(&Config::minCTAs, 0), "minCTAs");
  ExpectRefused(init(&Config::minCTAs, 5), "minCTAs");
  ExpectRefused(init(&Config::maxCTAs, 0), "maxCTAs");
  ExpectRefused(init(&Config::splitShare, 2), "splitShare");
  ExpectRefused(init(&Config::collnetEnable, 2), "collnetEnable");
  ExpectRefused(init(&Config::CTAPolicy, -1), "CTAPolicy");
  ExpectRefused(init(&Config::shrinkShare, -1), "shrinkShare");
  ExpectRefused(init(&Config::nvlsCTAs, 0), "nvlsCTAs");
  ExpectRefused(init(&Config::nChannelsPerNetPeer, 0), "nChannelsPerNetPeer");
  ExpectRefused(init(&Config::nvlinkCentricSched, 2), "nvlinkCentricSched");
  ExpectRefused(init(&Config::graphUsageMode, 3), "graphUsageMode");
  ExpectRefused(init(&Config::numRmaCtx, -1), "numRmaCtx");
  ExpectRefused(init(&Config::maxP2pPeers, 0), "maxP2pPeers");
  ExpectRefused(init(&Config::graphStreamOrdering, 2), "graphStreamOrdering");
}

// A config as a program built with another release's header has it: `size_bytes` long, with
// rubbish after the `known_bytes` of its fields that this header has too.
void CheckConfigOfRelease(Rank& rank, unsigned version, size_t known_bytes, size_t size_bytes) {
  Step(absl::StrCat("a config of release ", version));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.size = size_bytes;
  config.version = version;
  config.blocking = 1;
  config.minCTAs = 1;
  config.maxCTAs = 3;
  config.commName = "a \"name\" with %s";
  std::vector<std::byte> bytes(size_bytes, std::byte{0x81});
  std::memcpy(bytes.data(), &config, known_bytes);
  const Member member = rank.Join(reinterpret_cast<ncclConfig_t*>(bytes.data()));
  RunCalls(rank, member, MakerFor(rank).EachCollective(50'000));
  rank.Destroy(member);
}

void CheckEndOfLife(Rank& rank) {
  Step("null communicators");
  Require(ncclCommFinalize(nullptr));
  Require(ncclCommDestroy(nullptr));
  Require(ncclCommAbort(nullptr));

  // Finalize and Destroy both complete the work in flight.
  const Device& device = rank.device();
  for (const bool finalize : {true, false}) {
    const Member member = rank.Join();
    Batch batch(device);
    batch.Add(member, {.count = rank.max_bytes() / 8, .seed = rank.seed()});
    batch.Upload();
    batch.IssueAll();
    rank.Barrier();
    Step(finalize ? "finalizing" : "destroying with work in flight");
    if (finalize) {
      Require(ncclCommFinalize(member.comm));
      ExpectResult(ncclCommFinalize(member.comm), ncclInvalidArgument);
      Expect(
          ncclBcast(device.memory(), 1, ncclInt8, 0, member.comm, device.stream()) != ncclSuccess,
          "a finalized communicator takes no calls");
    }
    Require(ncclCommDestroy(member.comm));
    batch.Verify();
  }

  Step("aborting a healthy communicator");
  const Member member = rank.Join();
  rank.Barrier();
  Require(ncclCommAbort(member.comm));
}

void CheckLife(Rank& rank) {
  if (rank.index() == 0) {
    ncclUniqueId id;
    Require(ncclGetUniqueId(&id));
    CheckBadInits(id, rank.options().has_streams());
    CheckBadConfigs(id);
    Step("using the id that those calls were given");
    ncclComm_t comm = nullptr;
    Require(ncclCommInitRankConfig(&comm, 1, id, 0, nullptr));
    Require(ncclCommDestroy(comm));
  }
  CheckConfigOfRelease(rank, NCCL_VERSION(2, 14, 3), offsetof(ncclConfig_t, cgaClusterSize), 24);
  CheckConfigOfRelease(rank, NCCL_VERSION(2, 17, 1), offsetof(ncclConfig_t, splitShare), 40);
  CheckConfigOfRelease(rank, NCCL_VERSION(2, 30, 4), offsetof(ncclConfig_t, graphStreamOrdering),
                       96);
  CheckConfigOfRelease(rank, NCCL_VERSION_CODE, sizeof(ncclConfig_t), sizeof(ncclConfig_t));
  CheckConfigOfRelease(rank, NCCL_VERSION(2, 99, 0), sizeof(ncclConfig_t), 200);
  CheckEndOfLife(rank);
}

}  // namespace

void AddArgumentJobs(const Options& options, std::vector<Job>& jobs) {
  jobs.push_back(MakeJob("Api.NamesBadArguments", CheckArguments, 2, options.launches.front()));
  jobs.back().environment = {{"NCCL_CHECK_POINTERS", "1"}};
  jobs.push_back(MakeJob("Api.MakesAndEndsCommunicators", CheckLife, 2, options.launches.back()));
}

}  // namespace rccl::test
