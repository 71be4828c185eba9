// A call on its own may get a GPU kernel that is made for it, where the same call in a group gets
// the general one. Ranks that differ in this must still understand each other.
#include <algorithm>
#include <cstddef>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

using reference::Call;

// Of every collective. The buffers of most are not aligned.
std::vector<Call> CommonCalls(CallMaker& maker, size_t size_bytes, size_t turn) {
  constexpr ncclDataType_t kTypes[] = {ncclBfloat16, ncclFloat32, ncclFloat16};
  std::vector<Call> calls = maker.EachCollective(size_bytes);
  for (Call& call : calls) {
    if (static_cast<int>(call.collective) >= reference::kReducingCollectiveCount) continue;
    const size_t element_bytes = reference::kTypes[call.datatype].size_bytes;
    call.datatype = kTypes[++turn % std::size(kTypes)];
    call.count = 1 + call.count * element_bytes / reference::kTypes[call.datatype].size_bytes;
    call.op = call.seed % 2 == 0 ? reference::Operator::kSum : reference::Operator::kAvg;
  }
  return calls;
}

void RunSome(Rank& rank, const Member& member, const std::vector<Call>& calls, bool grouped) {
  for (size_t done = 0; done < calls.size();) {
    Batch batch(rank.device());
    while (done < calls.size() && batch.TryAdd(member, calls[done])) ++done;
    if (batch.size() == 0) GiveUp("a call does not fit the rank's memory");
    batch.Upload();
    if (grouped) Require(ncclGroupStart());
    for (size_t index = 0; index < batch.size(); ++index) batch.Issue(index);
    if (grouped) Require(ncclGroupEnd());
    batch.Verify();
  }
}

// Rank 0 sends rank 1 a few bytes, which go as packets. Rank 1 expects too many for that.
void APairMayDisagreeAboutItsWay(Rank& rank, const Member& member) {
  const size_t many = rank.max_bytes() / 2 + 1;
  std::vector<size_t> sent(rank.count());
  std::vector<size_t> wanted(rank.count());
  const std::vector<size_t> offsets(rank.count());
  if (rank.index() == 0) sent[1] = 123;
  if (rank.index() == 1) wanted[0] = many;
  std::byte* memory = rank.device().memory();
  const ncclResult_t returned =
      ncclAlltoAllv(memory, sent.data(), offsets.data(), memory + 256, wanted.data(),
                    offsets.data(), ncclUint8, member.comm, rank.device().stream());
  ExpectFailure(rank, member.comm, returned, ncclInvalidUsage,
                {"AlltoAllv", "123", absl::StrCat(many)}, /*may_finish=*/rank.index() != 1);
}

void CheckKernelsAgree(Rank& rank) {
  const Member member = rank.Join();
  CallMaker maker = MakerFor(rank);
  size_t turn = 0;
  for (size_t size_bytes = 40; size_bytes < rank.max_bytes(); size_bytes += size_bytes / 3) {
    // Each rank in turn, and then none.
    const bool grouped = static_cast<int>(++turn % (rank.count() + 1)) == rank.index();
    RunSome(rank, member, CommonCalls(maker, size_bytes, turn), grouped);
  }
  rank.Barrier();
  APairMayDisagreeAboutItsWay(rank, member);
}

}  // namespace

void AddKernelJobs(const Options& options, std::vector<Job>& jobs) {
  if (!options.has_streams()) return;
  for (const int ranks : {2, 3, 8}) {
    Job job = MakeJob("Kernels.Agree", CheckKernelsAgree, ranks, options.launches.back());
    jobs.push_back(job);
    // Sums that are too large for packets then have from less than a tile to many rounds.
    job.name += "SmallSlots";
    job.environment = {{"NCCL_BUFFSIZE", ranks == 2 ? "4096" : "32768"}};
    job.max_bytes = std::min<size_t>(options.max_bytes, 256 << 10);
    jobs.push_back(job);
  }
}

}  // namespace rccl::test
