// Ranks that meet at NCCL_COMM_ID. All of it is in namespaces, with names of their own.
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/batch.h"
#include "tests/harness/network.h"
#include "tests/harness/report.h"
#include "tests/suites.h"

namespace rccl::test {
namespace {

// Too long to travel in an id.
std::string LongName() { return absl::StrCat(std::string(60, 'a'), ".", std::string(60, 'b')); }

// Rank 0 is on host 0, which sees its own name as Debian's hosts do.
void GiveNames(int host) {
  UseOnlyNames(absl::StrCat("127.0.0.1 localhost\n::1 localhost\n10.1.0.1 ", LongName(), "\n",
                            host == 0 ? "127.0.1.1" : "10.1.0.1", " host0\n10.1.0.2 host1\n"));
}

ncclUniqueId OwnId() {
  ncclUniqueId id;
  Require(ncclGetUniqueId(&id));
  return id;
}

void Use(Rank& rank, const Member& member, uint64_t variant) {
  const reference::Call call = {.count = 100 + variant, .seed = rank.seed() + variant};
  RunCalls(rank, member, {&call, 1});
}

void CheckMeetings(Rank& rank) {
  rank.device().MakeCurrent();
  std::vector<Member> members(7, rank.Candidate());
  const auto join = [&](int which, const ncclUniqueId& id) {
    Require(ncclCommInitRank(&members[which].comm, rank.count(), id, rank.index()));
  };
  Step("coming before rank 0");
  if (rank.index() == 0) absl::SleepFor(absl::Milliseconds(100));
  join(0, OwnId());
  Step("one after another");
  const ncclUniqueId id = OwnId();
  for (const int which : {1, 2}) join(which, id);
  Step("with an id that was passed around all the same");
  join(3, rank.ShareId());
  Step("several in a group");
  Require(ncclGroupStart());
  for (const int which : {4, 5, 6}) join(which, OwnId());
  Require(ncclGroupEnd());
  for (size_t which = 0; which < members.size(); ++which) Use(rank, members[which], which);

  Step("communicators that need no meeting, on every host at once");
  ncclComm_t own[3] = {};
  Require(ncclCommInitAll(own, 2, nullptr));
  Require(ncclCommInitRank(own + 2, 1, id, 0));
  for (ncclComm_t comm : own) Require(ncclCommDestroy(comm));
  for (const Member& member : members) rank.Destroy(member);
}

void ExpectRefusal(Rank& rank, ncclResult_t expected,
                   std::initializer_list<std::string_view> phrases,
                   Where where = Where::current()) {
  ncclUniqueId id;
  ncclComm_t comm = nullptr;
  ncclResult_t result = ncclGetUniqueId(&id);
  if (result == ncclSuccess) result = ncclCommInitRank(&comm, rank.count(), id, rank.index());
  ExpectResult(result, expected, where);
  const char* setting = std::getenv("NCCL_COMM_ID");
  const std::string quoted = absl::StrCat("NCCL_COMM_ID=", setting == nullptr ? "" : setting);
  ExpectMentions(ncclGetLastError(nullptr), {quoted}, where);
  ExpectMentions(ncclGetLastError(nullptr), phrases, where);
}

void CheckMistakes(Rank& rank) {
  const bool first = rank.index() == 0;
  const auto meet_at = [&](const char* place, const char* timeout) {
    rank.Barrier();
    Step(place);
    setenv("NCCL_COMM_ID", place, 1);
    setenv("RCCL_INIT_TIMEOUT", timeout, 1);
  };
  meet_at("host0", "60");
  ExpectRefusal(rank, ncclInvalidArgument, {"there is no port", "HOST:PORT"});
  meet_at("nonesuch:29400", "60");
  ExpectRefusal(rank, ncclInvalidArgument, {"cannot find the host nonesuch"});
  for (const char* elsewhere : {"10.1.0.2:29400", "host1:29400"}) {
    meet_at(elsewhere, "0.3");
    if (first) ExpectRefusal(rank, ncclInvalidArgument, {"rank 0 must run on that host"});
    if (!first) ExpectRefusal(rank, ncclTimeout, {"RCCL_INIT_TIMEOUT", "rank 0"});
  }

  int squatter = -1;
  if (first) {
    sockaddr_in any = {};
    any.sin_family = AF_INET;
    any.sin_port = htons(29401);
    squatter = socket(AF_INET, SOCK_STREAM, 0);
    if (squatter < 0 || bind(squatter, reinterpret_cast<sockaddr*>(&any), sizeof any) != 0 ||
        listen(squatter, 8) != 0) {
      GiveUp("cannot take the port");
    }
  }
  meet_at("host0:29401", "0.3");
  ExpectRefusal(rank, first ? ncclSystemError : ncclTimeout,
                {first ? "the port is in use" : "rank 0 does not answer"});
  if (first) close(squatter);

  // Rank 0 goes on waiting, and nothing above has spoilt anything.
  meet_at("host0:29401", "60");
  if (!first) {
    setenv("RCCL_JOB_TOKEN", "another job's", 1);
    ExpectRefusal(rank, ncclInvalidUsage, {"RCCL_JOB_TOKEN is not the same"});
    unsetenv("RCCL_JOB_TOKEN");
    ExpectRefusal(rank, ncclInvalidUsage, {"RCCL_JOB_TOKEN is not the same"});
    setenv("RCCL_JOB_TOKEN", "ours", 1);
  }
  Member member = rank.Candidate();
  Require(ncclCommInitRank(&member.comm, rank.count(), OwnId(), rank.index()));
  Use(rank, member, 0);
  rank.Destroy(member);
}

}  // namespace

void AddCommIdJobs(const Options& options, std::vector<Job>& jobs) {
  // A GPU's runtime may need the /etc that these jobs replace.
  if (options.network == Network::kPretended || options.platform == Platform::kGpu) return;
  const auto add = [&](std::string_view name, const std::string& place, Network network,
                       const std::vector<int>& hosts, void (*body)(Rank&) = CheckMeetings) {
    Job& job = jobs.emplace_back(MakeHostsJob(absl::StrCat("CommId.", name), body, hosts));
    job.network = network;
    job.max_bytes = 64 << 10;
    job.environment = {{"NCCL_COMM_ID", place}, {"NCCL_BUFFSIZE", "64K"}};
    job.prepare = [hosts](int rank) { GiveNames(hosts[rank]); };
  };
  add("IsAName", "host0:29400", Network::kCluttered, {0, 1, 0, 2});
  jobs.back().environment.emplace_back("RCCL_JOB_TOKEN", "ours");
  if (options.has_streams()) return;
  add("IsALongName", LongName() + ":29400", Network::kIpv4, {0, 1});
  add("IsLocalhost", "localhost:29400", Network::kIpv4, {0, 0});
  add("IsIpv4", "10.1.0.1:29400", Network::kIpv4, {0, 1, 1});
  add("IsIpv6", "[fd00:1::1]:29400", Network::kIpv6, {0, 1, 0});
  add("MistakesAreNamed", "", Network::kIpv4, {0, 1}, CheckMistakes);
  jobs.back().environment.emplace_back("RCCL_JOB_TOKEN", "ours");
}

}  // namespace rccl::test
