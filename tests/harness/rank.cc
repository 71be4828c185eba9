#include "tests/harness/rank.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "absl/time/clock.h"
#include "tests/harness/report.h"
#include "tests/reference/samples.h"

namespace rccl::test {

Rank::Rank(const Options& options, const Job& job, Board& board, gpu::Driver* driver, int index)
    : options_(options),
      job_(job),
      board_(board),
      driver_(driver),
      index_(index),
      seed_(options.seed),
      device_(MakeDevice(index)) {
  for (const char letter : job.name) seed_ = reference::Mix(seed_, letter);
}

std::unique_ptr<Device> Rank::MakeDevice(int index) const {
  const int ordinal =
      driver_ == nullptr || job_.one_gpu ? 0 : index % Require(driver_->DeviceCount());
  const size_t size_bytes = 2 * max_bytes() + (size_t{1} << 20);
  return std::make_unique<Device>(driver_, ordinal, size_bytes, size_bytes);
}

void Rank::Barrier() {
  const uint32_t reached = ++board_.seats[index_].barriers;
  for (int peer = 0; peer < count(); ++peer) {
    while (board_.seats[peer].barriers < reached) absl::SleepFor(absl::Microseconds(50 * count()));
  }
}

std::vector<int64_t> Rank::Share(int64_t number) {
  board_.seats[index_].number = number;
  Barrier();
  std::vector<int64_t> numbers(count());
  for (int peer = 0; peer < count(); ++peer) numbers[peer] = board_.seats[peer].number;
  Barrier();
  return numbers;
}

ncclUniqueId Rank::ShareId() {
  if (index_ == (ids_shared_++ % 2 == 0 ? 0 : count() - 1)) Require(ncclGetUniqueId(&board_.id));
  Barrier();
  const ncclUniqueId id = board_.id;
  Barrier();
  return id;
}

Member Rank::Candidate() const {
  Member member = {.rank = index_, .world = {count(), {}, device_->fnuz()}};
  std::vector<std::vector<int>>& hosts = member.world.hosts;
  for (int rank = 0; rank < count(); ++rank) {
    const auto host = std::ranges::find_if(hosts, [&](const std::vector<int>& ranks) {
      return job_.hosts.empty() || job_.hosts[ranks[0]] == job_.hosts[rank];
    });
    (host == hosts.end() ? hosts.emplace_back() : *host).push_back(rank);
  }
  return member;
}

Member Rank::Join(ncclConfig_t* config) {
  Member member = Candidate();
  const ncclUniqueId id = ShareId();
  device_->MakeCurrent();
  Require(config == nullptr ? ncclCommInitRank(&member.comm, count(), id, index_)
                            : ncclCommInitRankConfig(&member.comm, count(), id, index_, config));
  return member;
}

void Rank::Destroy(const Member& member) {
  Step("destroying the communicator");
  device_->SynchronizeAll();
  ExpectResult(AsyncError(member.comm), ncclSuccess);
  Barrier();
  Require(ncclCommDestroy(member.comm));
}

void Rank::Leave() {
  Step("gone");
  board_.seats[index_].barriers = Board::kLeft;
  _exit(0);
}

}  // namespace rccl::test
