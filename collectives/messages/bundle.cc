#include "collectives/messages/bundle.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {
namespace {

Message MessageOf(const Call& call) {
  // A send's data is only read.
  return {call.collective == Collective::kSendTo ? const_cast<std::byte*>(call.input) : call.output,
          call.size_bytes()};
}

Queue QueueFor(const Call& call, const Placement& placement, int rank) {
  const std::span<const int> neighbours = placement.neighbours(rank);
  const int count = static_cast<int>(neighbours.size());
  const int peer = call.root;
  const int before =
      static_cast<int>(std::ranges::lower_bound(neighbours, peer) - neighbours.begin());
  const bool near = before < count && neighbours[before] == peer;
  const bool sends = call.collective == Collective::kSendTo;
  const int distance = (before - placement.local_index(rank)) * (sends ? 1 : -1);
  return {.first = 0,
          .count = 0,
          .peer = peer,
          .link = static_cast<uint8_t>(near ? before : count),
          .direction = sends ? kSend : kReceive,
          .reach = peer == rank ? Queue::kSelf
                   : near       ? Queue::kNear
                                : Queue::kFar,
          .turn = static_cast<uint8_t>((distance + count) % count * 256 / count)};
}

// Leaves one queue of the two that a rank has with itself.
absl::Status PairWithSelf(Bundle& bundle) {
  const auto own = std::ranges::find(bundle.queues, Queue::kSelf, &Queue::reach);
  if (own == bundle.queues.end()) return absl::OkStatus();
  uint32_t counts[2] = {};
  for (auto queue = own; queue != bundle.queues.end() && queue->reach == Queue::kSelf; ++queue) {
    counts[queue->direction] = queue->count;
  }
  if (counts[kSend] != counts[kReceive]) {
    return absl::FailedPreconditionError(absl::StrCat(
        "rank ", own->peer, " has ", counts[kSend], " sends to itself and ", counts[kReceive],
        " receives from itself; each needs the other in the same group"));
  }
  for (uint32_t i = own->first; i < own->first + own->count; ++i) {
    const uint64_t sent = bundle.messages[i].size_bytes;
    const uint64_t received = bundle.messages[i + own->count].size_bytes;
    if (sent == received) continue;
    return absl::FailedPreconditionError(absl::StrCat("rank ", own->peer, " sends ", sent,
                                                      " bytes to itself, but receives ", received));
  }
  bundle.queues.erase(own + 1);
  return absl::OkStatus();
}

// 0 within a host.
int Distance(const Call& call, const Placement& placement, int rank) {
  const int peer = NetAddress::RankOf(call.root);
  if (placement.host_of(peer) == placement.host_of(rank)) return 0;
  const int ahead = call.collective == Collective::kSendTo ? peer - rank : rank - peer;
  return (ahead + placement.rank_count()) % placement.rank_count();
}

// Of calls that are sorted by pair.
absl::Status Fill(Bundle& bundle, std::span<const Call> calls, const Placement& placement, int rank,
                  Bundle::Offers offers) {
  const auto pair_of = [](const Call& call) { return std::pair(call.root, call.collective); };
  bundle.messages.reserve(calls.size());
  uint8_t far_queues[2] = {};  // By Direction.
  for (uint32_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    if (i == 0 || pair_of(call) != pair_of(calls[i - 1])) {
      Queue& added = bundle.queues.emplace_back(QueueFor(call, placement, rank));
      added.first = bundle.messages.size();
      if (added.reach == Queue::kFar) added.link += far_queues[added.direction]++;
    }
    Queue& queue = bundle.queues.back();
    const Message message = MessageOf(call);
    if (queue.reach == Queue::kNear && queue.direction == kReceive &&
        bundle.messages.size() + (calls.size() - i) < kMaxMessages) {
      if (const std::optional<Message> offer = offers(queue.link, message)) {
        bundle.messages.push_back(*offer);
      }
    }
    bundle.messages.push_back(message);
    queue.count = bundle.messages.size() - queue.first;
  }
  return PairWithSelf(bundle);
}

// std::stable_sort allocates, however little there is to sort.
template <typename Order>
void SortStably(std::span<Call> calls, const Order& order) {
  constexpr size_t kFew = 32;
  auto next = std::ranges::is_sorted_until(calls, {}, order);
  if (next != calls.end() && calls.size() > kFew) {
    std::ranges::stable_sort(calls, {}, order);
    return;
  }
  for (; next != calls.end(); ++next) {
    std::rotate(std::ranges::upper_bound(calls.begin(), next, order(*next), {}, order), next,
                next + 1);
  }
}

}  // namespace

absl::Status Bundle::Append(std::span<Call> calls, const Placement& placement, int rank,
                            Offers offers, std::vector<Bundle>& bundles) {
  const auto distance = [&](const Call& call) { return Distance(call, placement, rank); };
  const auto order = [&](const Call& call) {
    return std::tuple(distance(call), call.root, call.collective);
  };
  SortStably(calls, order);
  while (!calls.empty()) {
    // A distance has one peer in each direction, and they stay together.
    size_t count = 0;
    for (int distances = 0, last = 0; count < calls.size(); ++count) {
      const int own = distance(calls[count]);
      if (std::exchange(last, own) != own && ++distances > kMaxFarQueues) break;
    }
    RETURN_IF_ERROR(Fill(bundles.emplace_back(), calls.first(count), placement, rank, offers));
    calls = calls.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace rccl
