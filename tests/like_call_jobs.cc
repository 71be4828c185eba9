// Groups of small collectives of one kind, which a GPU runs as one exchange if all ranks agree.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/reference/samples.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Collective;
using reference::Mix;

// With `differently`, the last rank's groups are one call longer than the others'.
void RunLikeCalls(Rank& rank, const Member& member, Call call, size_t calls, size_t most_count,
                  bool differently) {
  Batch batch(rank.device());
  for (size_t i = 0; i < calls; ++i) {
    call.seed = Mix(call.seed, i);
    call.count = 1 + call.seed % most_count;
    call.placement = static_cast<reference::Placement>((call.seed >> 32) % 3);
    if (!batch.TryAdd(member, call)) break;
  }
  const size_t group_size = !differently ? calls : rank.index() == rank.count() - 1 ? 6 : 5;
  batch.Upload();
  for (size_t index = 0; index < batch.size(); ++index) {
    if (index % group_size == 0) Require(ncclGroupStart());
    batch.Issue(index);
    if ((index + 1) % group_size == 0 || index + 1 == batch.size()) Require(ncclGroupEnd());
  }
  batch.Verify();
}

// Each call sums what the one before it gave, in place or into the next buffer.
void LikeCallsMayFeedEachOther(Rank& rank, const Member& member) {
  constexpr size_t kCalls = 8;
  constexpr size_t kWords = 100;
  const Device& device = rank.device();
  auto* words = reinterpret_cast<uint32_t*>(device.memory());
  auto* mirror = reinterpret_cast<uint32_t*>(device.mirror().data());
  for (const size_t step : {size_t{0}, kWords}) {
    std::fill_n(mirror, (kCalls + 1) * kWords, 1);
    device.Upload((kCalls + 1) * kWords * sizeof(uint32_t));
    uint32_t expected = 1;
    Require(ncclGroupStart());
    for (size_t i = 0; i < kCalls; ++i, expected *= rank.count()) {
      Require(ncclAllReduce(words + i * step, words + (i + 1) * step, kWords, ncclUint32, ncclSum,
                            member.comm, device.stream()));
    }
    Require(ncclGroupEnd());
    device.Download((kCalls + 1) * kWords * sizeof(uint32_t));
    Expect(std::count(mirror + kCalls * step, mirror + kCalls * step + kWords, expected) == kWords,
           "each call read the result of the one before it");
  }
}

void AMismatchAmongLikeCallsIsNamed(Rank& rank, const Member& member) {
  std::byte* memory = rank.device().memory();
  Step("ranks disagree about the fifth of eight like calls");
  Require(ncclGroupStart());
  for (size_t i = 0; i < 8; ++i) {
    Require(ncclAllReduce(memory + 2000 * i, memory + 2000 * i,
                          i != 4              ? 100
                          : rank.index() == 1 ? 1235
                                              : 1234,
                          ncclUint8, ncclSum, member.comm, rank.device().stream()));
  }
  ExpectFailure(rank, member.comm, ncclGroupEnd(), ncclInvalidUsage, {"AllReduce", "1234", "1235"});
}

// The last rank makes four of the eight, and leaves.
void CheckDepartureAmongLikeCalls(Rank& rank) {
  const Member member = rank.Join();
  std::byte* memory = rank.device().memory();
  const bool leaves = rank.index() == rank.count() - 1;
  Require(ncclGroupStart());
  for (size_t i = 0; i < (leaves ? 4 : 8); ++i) {
    Require(ncclAllReduce(memory + 2000 * i, memory + 2000 * i, 1230 + i, ncclUint8, ncclSum,
                          member.comm, rank.device().stream()));
  }
  const ncclResult_t returned = ncclGroupEnd();
  if (leaves) {
    rank.device().Synchronize();
    rank.Leave();
  }
  ExpectFailure(rank, member.comm, returned, ncclRemoteError, {"rank 1", "number 5", "1234"});
}

void CheckLikeCalls(Rank& rank) {
  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  for (const Collective collective : {Collective::kAllReduce, Collective::kReduceScatter,
                                      Collective::kAllGather, Collective::kAlltoAll}) {
    for (const size_t calls : {2, 7, 70}) {
      RunLikeCalls(rank, member, maker.Make(collective, 100), calls, 40, /*differently=*/false);
    }
    RunLikeCalls(rank, member, maker.Make(collective, 100), 12, 300, /*differently=*/true);
  }
  // Enough to be reduced in slices, and to outgrow the room for packets.
  for (const size_t most_count : {600, 6000}) {
    RunLikeCalls(rank, member, {.seed = rank.seed()}, 60, most_count, /*differently=*/false);
  }
  LikeCallsMayFeedEachOther(rank, member);
  rank.Barrier();
  AMismatchAmongLikeCallsIsNamed(rank, member);
}

}  // namespace

void AddLikeCallJobs(const Options& options, std::vector<Job>& jobs) {
  if (!options.has_streams()) return;
  for (const int ranks : {2, 3, 8}) {
    jobs.push_back(MakeJob("Groups.OfLikeCalls", CheckLikeCalls, ranks, options.launches.back()));
  }
  if (LaunchesProcesses(options)) {
    jobs.push_back(MakeJob("Groups.OfLikeCallsNoticeAnExit", CheckDepartureAmongLikeCalls, 2,
                           Launch::kProcesses));
  }
  jobs.push_back(
      MakeJob("Groups.OfLikeCallsInSmallSlots", CheckLikeCalls, 3, options.launches.front()));
  jobs.back().environment = {{"NCCL_BUFFSIZE", "65536"}};
}

}  // namespace rccl::test
