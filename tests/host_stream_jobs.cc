// The streams of CPU ranks: their handles, their end, and how they report a failure.
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/host_stream.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

rcclStream_t NewStream() {
  rcclStream_t stream = nullptr;
  Require(rcclHostStreamCreate(&stream));
  return stream;
}

ncclResult_t Sum(const Member& member, int32_t& value, rcclStream_t stream) {
  return ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, member.comm, stream);
}

ncclResult_t Poll(rcclStream_t stream) {
  ncclResult_t state = ncclInProgress;
  while ((state = rcclHostStreamQuery(stream)) == ncclInProgress) {
    absl::SleepFor(absl::Milliseconds(1));
  }
  return state;
}

void BadHandlesAreRefused(const Member& member) {
  Step("bad stream handles");
  ExpectResult(rcclHostStreamCreate(nullptr), ncclInvalidArgument);
  Require(rcclHostStreamDestroy(nullptr));
  rcclStream_t destroyed = NewStream();
  Require(rcclHostStreamQuery(destroyed));
  Require(rcclHostStreamSynchronize(destroyed));
  Require(rcclHostStreamDestroy(destroyed));
  // It must not bring the old handle back to life.
  rcclStream_t successor = NewStream();
  int32_t value = 1;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto unmapped = reinterpret_cast<rcclStream_t>(uintptr_t{0xdead0});
  for (rcclStream_t bad : {destroyed, unmapped, static_cast<rcclStream_t>(&value),
                           static_cast<rcclStream_t>(member.comm)}) {
    ExpectResult(rcclHostStreamQuery(bad), ncclInvalidArgument);
    ExpectResult(rcclHostStreamSynchronize(bad), ncclInvalidArgument);
    ExpectResult(rcclHostStreamDestroy(bad), ncclInvalidArgument);
    ExpectResult(Sum(member, value, bad), ncclInvalidArgument);
    Require(ncclGroupStart());
    ExpectResult(ncclSend(&value, 1, ncclInt32, 1, member.comm, bad), ncclInvalidArgument);
    ExpectResult(ncclGroupEnd(), ncclInvalidArgument);
  }
  Require(rcclHostStreamDestroy(successor));
}

// Rank 0 destroys its stream before any peer has joined the calls, the last of them in an open
// group.
void ADestroyedStreamFinishesItsWork(Rank& rank, const Member& member) {
  Step("destroying a busy stream");
  int32_t value = 1;
  if (rank.index() == 0) {
    rcclStream_t stream = NewStream();
    Require(Sum(member, value, stream));
    ExpectResult(rcclHostStreamQuery(stream), ncclInProgress);
    Require(ncclGroupStart());
    Require(Sum(member, value, stream));
    Require(rcclHostStreamDestroy(stream));
    Require(ncclGroupEnd());
  }
  rank.Barrier();
  for (int call = rank.index() == 0 ? 2 : 0; call < 3; ++call) Require(Sum(member, value, nullptr));
  Expect(value == rank.count() * rank.count() * rank.count(), "all three calls ran, in order");
}

void AGroupWithTheNullStreamIsCompleteAtItsEnd(Rank& rank, const Member& member) {
  Step("a group on a host stream and the null stream");
  rcclStream_t stream = NewStream();
  int32_t value = 1;
  if (rank.index() == 1) absl::SleepFor(absl::Milliseconds(10));
  Require(Sum(member, value, stream));
  Require(ncclGroupStart());
  Require(Sum(member, value, rank.index() == 0 ? stream : nullptr));
  Require(Sum(member, value, rank.index() == 0 ? nullptr : stream));
  Require(ncclGroupEnd());
  Expect(value == rank.count() * rank.count() * rank.count(), "all three calls ran, in order");
  Require(rcclHostStreamDestroy(stream));
}

// Rank 0 polls, and the others wait.
void AFailureIsReportedOnce(Rank& rank, const Member& healthy) {
  const Member failing = rank.Join();
  rcclStream_t stream = NewStream();
  std::array<int32_t, 2> values = {};
  int32_t value = 1;
  Step("a mismatch on a host stream, and a call of another communicator behind it");
  // The odd rank comes last, since a rank that knows of the failure refuses the call.
  const bool odd = rank.index() == 1;
  if (odd) rank.Barrier();
  Require(ncclAllReduce(values.data(), values.data(), odd ? 2 : 1, ncclInt32, ncclSum, failing.comm,
                        stream));
  if (!odd) rank.Barrier();
  Require(Sum(healthy, value, stream));
  ExpectResult(rank.index() == 0 ? Poll(stream) : rcclHostStreamSynchronize(stream),
               ncclInvalidUsage);
  Expect(value == rank.count(), "the stream went on after the failure");
  Require(rcclHostStreamQuery(stream));
  Require(rcclHostStreamSynchronize(stream));

  ncclResult_t state = ncclSuccess;
  Require(ncclCommGetAsyncError(failing.comm, &state));
  ExpectResult(state, ncclInvalidUsage);
  ExpectResult(Sum(failing, value, stream), ncclInvalidUsage);
  rank.Barrier();
  Require(ncclCommAbort(failing.comm));
  Require(rcclHostStreamDestroy(stream));
}

void AnAbortDrainsTheStream(Rank& rank, const Member& healthy) {
  const Member stuck = rank.Join();
  rcclStream_t stream = NewStream();
  int32_t lost = 0;
  int32_t value = 1;
  Step("aborting calls that no peer joins");
  if (rank.index() == 0) {
    Require(ncclRecv(&lost, 1, ncclInt32, 1, stuck.comm, stream));
    Require(Sum(stuck, lost, stream));
  }
  Require(Sum(healthy, value, stream));
  if (rank.index() == 0) {
    ExpectResult(rcclHostStreamQuery(stream), ncclInProgress);
    Require(ncclCommAbort(stuck.comm));
  }
  Require(rcclHostStreamSynchronize(stream));
  Expect(value == rank.count(), "the stream went on after the abort");
  if (rank.index() != 0) Require(ncclCommAbort(stuck.comm));
  Require(rcclHostStreamDestroy(stream));
}

void CheckHostStreams(Rank& rank) {
  rank.device().MakeAsynchronous();
  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  CheckStreamOrder(rank, member, maker);
  RunCalls(rank, member, maker.Random(100), /*delays=*/true);
  if (rank.index() == 0) BadHandlesAreRefused(member);
  ADestroyedStreamFinishesItsWork(rank, member);
  AGroupWithTheNullStreamIsCompleteAtItsEnd(rank, member);
  AFailureIsReportedOnce(rank, member);
  AnAbortDrainsTheStream(rank, member);
  rank.Destroy(member);
}

void CheckRefusalOnAGpu(Rank& rank) {
  const Member member = rank.Join();
  rcclStream_t stream = NewStream();
  std::byte* memory = rank.device().memory();
  ExpectResult(ncclAllReduce(memory, memory + 256, 1, ncclInt32, ncclSum, member.comm, stream),
               ncclInvalidArgument);
  ExpectResult(rcclHostStreamQuery(rank.device().stream()), ncclInvalidArgument);
  Require(rcclHostStreamDestroy(stream));
  RunCalls(rank, member, MakerFor(rank).EachCollective(100));
  rank.Destroy(member);
}

}  // namespace

void AddHostStreamJobs(const Options& options, std::vector<Job>& jobs) {
  if (options.has_streams()) {
    jobs.push_back({"HostStreams.AreNotForGpuRanks", CheckRefusalOnAGpu});
    return;
  }
  constexpr std::string_view kName = "HostStreams.AreAsynchronousAndOrdered";
  for (const Launch launch : options.launches) {
    jobs.push_back(MakeJob(kName, CheckHostStreams, 3, launch));
  }
  if (LaunchesProcesses(options)) {
    jobs.push_back(MakeHostsJob(absl::StrCat(kName, "AcrossHosts"), CheckHostStreams, {0, 1}));
  }
}

}  // namespace rccl::test
