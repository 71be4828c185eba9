#include "tests/script.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "tests/harness/calls.h"
#include "tests/reference/samples.h"

namespace rccl::test {
namespace {

using reference::Mix;

constexpr int kCollectiveQueue = -1;
constexpr uint64_t kSeedBound = 1'000'000'000;

}  // namespace

Script::Script(const Rank& rank, const Device& device, uint64_t variant)
    : device_(device),
      batch_(device),
      common_state_(Mix(rank.seed(), variant)),
      own_state_(Mix(common_state_, rank.index())) {}

uint64_t Script::Draw(uint64_t bound) { return Mix(common_state_++, 0) % bound; }

uint64_t Script::DrawAlone(uint64_t bound) { return Mix(own_state_++, 0) % bound; }

void Script::AddCall(const Member& member, const reference::Call& call) {
  operations_.push_back({batch_.size(), section_, member.comm, kCollectiveQueue});
  batch_.Add(member, call);
}

void Script::AddMessage(const Member& member, int from, int to, size_t size_bytes) {
  const Message message = {from, to, size_bytes, Draw(kSeedBound)};
  if (member.rank == from) {
    operations_.push_back({batch_.size(), section_, member.comm, 2 * to});
    batch_.AddSend(member, message);
  }
  if (member.rank == to) {
    operations_.push_back({batch_.size(), section_, member.comm, 2 * from + 1, from == to});
    batch_.AddReceive(member, message);
  }
}

void Script::AddRing(const Member& member, size_t size_bytes, int distance) {
  const int rank_count = member.world.rank_count;
  for (int from = 0; from < rank_count; ++from) {
    AddMessage(member, from, (from + distance) % rank_count, size_bytes);
  }
}

void Script::AddRandom(const Member& member, int count, size_t total_bytes) {
  const int rank_count = member.world.rank_count;
  CallMaker maker(Draw(kSeedBound), rank_count, total_bytes, 1);
  for (int added = 0; added < count; ++added) {
    // Empty, tiny, small, where small messages end, and large.
    const size_t sizes[] = {0, Draw(64), Draw(4000), (32 << 10) - 20 + Draw(40),
                            Draw(total_bytes / 3 + 1)};
    const size_t size_bytes = std::min(sizes[Draw(std::size(sizes))], total_bytes / 2);
    total_bytes -= size_bytes;
    if (Draw(5) == 0) {
      const auto collective = static_cast<reference::Collective>(Draw(reference::kCollectiveCount));
      AddCall(member, maker.Make(collective, size_bytes));
    } else {
      const auto from = static_cast<int>(Draw(rank_count));
      AddMessage(member, from, static_cast<int>(Draw(rank_count)), size_bytes);
    }
  }
}

void Script::Upload() {
  batch_.NextRound();
  batch_.Upload();
  device_.Synchronize();
}

bool Script::BeginsGroup(size_t position, Grouping grouping) {
  const Operation& previous = operations_[position - 1];
  const Operation& operation = operations_[position];
  if (operation.joins_previous) return false;
  if (grouping == Grouping::kSections) return operation.section != previous.section;
  if (grouping == Grouping::kNone) return true;
  return (operation.queue == kCollectiveQueue && previous.queue != kCollectiveQueue) ||
         DrawAlone(5) == 0;
}

std::vector<Script::Operation> Script::Shuffle(std::span<const Operation> group) {
  std::map<std::pair<ncclComm_t, int>, std::deque<Operation>> queues;
  for (const Operation& each : group) queues[{each.comm, each.queue}].push_back(each);
  std::vector<Operation> order(group.begin(), group.end());
  for (size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[DrawAlone(left)]);
  }
  // A place keeps the queue that it drew, and takes that queue's next operation.
  for (Operation& place : order) {
    std::deque<Operation>& queue = queues[{place.comm, place.queue}];
    place = queue.front();
    queue.pop_front();
  }
  return order;
}

void Script::Issue(Grouping grouping, Streams streams, Where where) {
  const uint64_t stream_count = streams == Streams::kAny ? Device::kStreamCount : 1;
  for (size_t begin = 0, end = 1; begin < operations_.size(); begin = end++) {
    while (end < operations_.size() && !BeginsGroup(end, grouping)) ++end;
    const bool grouped = end - begin > 1;
    if (grouped) Require(ncclGroupStart(), where);
    for (const Operation& each : Shuffle(std::span(operations_).subspan(begin, end - begin))) {
      const bool nested = grouping != Grouping::kNone && DrawAlone(8) == 0;
      if (nested) Require(ncclGroupStart(), where);
      batch_.Issue(each.index, static_cast<int>(DrawAlone(stream_count)), where);
      if (nested) Require(ncclGroupEnd(), where);
    }
    if (grouped) Require(ncclGroupEnd(), where);
  }
}

void Script::Verify(Where where) {
  device_.SynchronizeAll();
  batch_.Verify(0, where);
}

void Script::Run(Grouping grouping, Streams streams, Where where) {
  Upload();
  Issue(grouping, streams, where);
  Verify(where);
}

}  // namespace rccl::test
