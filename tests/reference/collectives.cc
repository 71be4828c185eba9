#include "tests/reference/collectives.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "tests/reference/samples.h"

namespace rccl::reference {
namespace {

using enum Collective;

// Inputs repeat after this many elements, so that a large message costs no more arithmetic than a
// small one. It is prime: no piece that is misplaced by a power of two lands on its like.
constexpr size_t kPeriod = 251;

// Fills `to` with value(0), value(1) and so on, which must repeat with kPeriod.
template <class Value>
void Tile(std::span<std::byte> to, size_t element_bytes, Value value) {
  size_t filled = std::min(to.size(), kPeriod * element_bytes);
  for (size_t i = 0; i < filled / element_bytes; ++i) {
    const uint64_t bits = value(i);
    std::memcpy(&to[i * element_bytes], &bits, element_bytes);
  }
  for (; filled < to.size(); filled *= 2) {
    std::memcpy(&to[filled], to.data(), std::min(filled, to.size() - filled));
  }
}

}  // namespace

std::string Describe(const Call& call) {
  constexpr const char* kCollectives[] = {"AllReduce", "Reduce",    "ReduceScatter",
                                          "Broadcast", "AllGather", "AlltoAll",
                                          "AlltoAllv", "Gather",    "Scatter"};
  constexpr const char* kOperators[] = {
      "sum", "prod", "max", "min", "avg", "PreMulSum(host)", "PreMulSum(device)"};
  constexpr const char* kPlacements[] = {"out of place", "in place", "in place on some ranks"};
  const auto collective = static_cast<int>(call.collective);
  return absl::StrCat(
      kCollectives[collective], call.biased ? "WithBias" : "", " of ", call.count, " ",
      kTypes[call.datatype].name, ", ",
      collective < kReducingCollectiveCount ? kOperators[static_cast<int>(call.op)] : "no operator",
      ", root ", call.root, ", ", kPlacements[static_cast<int>(call.placement)], ", call seed ",
      call.seed, ", round ", call.round);
}

const Type& Part::type() const {
  const bool fp8 = kTypes[call_.datatype].is_float() && kTypes[call_.datatype].size_bytes == 1;
  return kTypes[call_.datatype + (fp8 && world_->fnuz ? 2 : 0)];
}

bool Part::in_place() const {
  if ((call_.collective == kGather || call_.collective == kScatter) && rank_ != call_.root) {
    return false;
  }
  if (call_.placement != Placement::kMixed) return call_.placement == Placement::kInPlace;
  return call_.collective == kAlltoAll || call_.collective == kAlltoAllv ||
         (call_.seed + rank_) % 2 == 0;
}

bool Part::sends() const {
  return rank_ == call_.root || (call_.collective != kBroadcast && call_.collective != kScatter);
}

bool Part::receives() const {
  return rank_ == call_.root || (call_.collective != kReduce && call_.collective != kGather);
}

size_t Part::SendBytes() const {
  if (call_.collective == kAlltoAllv) return SendBlocks().end * type().size_bytes;
  const bool blocks = call_.collective == kReduceScatter || call_.collective == kAlltoAll ||
                      call_.collective == kScatter;
  return call_.count * (blocks ? world_->rank_count : 1) * type().size_bytes;
}

size_t Part::ReceiveBytes() const {
  if (call_.collective == kAlltoAllv) return ReceiveBlocks().end * type().size_bytes;
  const bool blocks = call_.collective == kAllGather || call_.collective == kAlltoAll ||
                      call_.collective == kGather;
  return call_.count * (blocks ? world_->rank_count : 1) * type().size_bytes;
}

size_t Part::InPlaceOffsetBytes() const {
  return SendBytes() == ReceiveBytes() ? 0 : rank_ * call_.count * type().size_bytes;
}

Blocks Part::BlocksOf(int rank, bool sending) const {
  const int rank_count = world_->rank_count;
  const bool symmetric = call_.placement != Placement::kApart;
  const uint64_t order = Mix(call_.seed, 2 * rank + (sending || symmetric ? 1 : 0));
  Blocks blocks = {std::vector<size_t>(rank_count), std::vector<size_t>(rank_count)};
  for (int step = 0; step < rank_count; ++step) {
    const auto peer = static_cast<int>((order % rank_count + step) % rank_count);
    const bool outward = symmetric ? rank < peer : sending;
    const uint64_t pair = Mix(Mix(call_.seed, outward ? rank : peer), outward ? peer : rank);
    const size_t choices[] = {0, call_.count, pair / 4 % (call_.count + 1),
                              pair / 4 % (call_.count / 64 + 1)};
    blocks.counts[peer] = choices[pair % 4];
    blocks.offsets[peer] = blocks.end + Mix(order, peer) % 3;
    blocks.end = blocks.offsets[peer] + blocks.counts[peer];
  }
  return blocks;
}

uint64_t Part::ScalarOf(int rank) const {
  const int round = call_.op == Operator::kPreMulDevice ? call_.round : 0;
  return OrdinarySample(type(), Mix(call_.seed + round, rank));
}

uint64_t Part::InputOf(int rank, size_t index) const {
  return Sample(type(), Mix(call_.seed, call_.round), rank, index % kPeriod);
}

void Part::CopyInput(int rank, size_t first, size_t count, std::span<std::byte> to) const {
  Tile(to.first(count * type().size_bytes), type().size_bytes,
       [&](size_t i) { return InputOf(rank, first + i); });
}

void Part::WriteInput(std::span<std::byte> send) const {
  CopyInput(rank_, 0, send.size() / type().size_bytes, send);
}

void Part::WriteBias(std::span<std::byte> bias) const {
  Tile(bias, type().size_bytes, [&](size_t i) { return BiasAt(i); });
}

void Part::WriteReduction(size_t first, std::span<std::byte> to) const {
  const int rank_count = world_->rank_count;
  const bool average = call_.op == Operator::kAvg;
  const bool pre_multiply = call_.op > Operator::kAvg;
  std::vector<uint64_t> weights;
  for (int rank = 0; rank < rank_count; ++rank) {
    if (pre_multiply) weights.push_back(Widen(type(), ScalarOf(rank)));
    if (average && type().is_float()) weights.push_back(Encode(WideType(type()), 1.0 / rank_count));
  }
  const Op op = average || pre_multiply ? Op::kSum : static_cast<Op>(call_.op);
  std::vector<uint64_t> values(rank_count);
  const auto reduce = [&](size_t i) {
    for (int rank = 0; rank < rank_count; ++rank) values[rank] = InputOf(rank, first + i);
    if (rank_count == 1 && !pre_multiply) return values[0];
    const uint64_t total = FoldTree(type(), op, world_->hosts, values, weights);
    return average && !type().is_float() ? Divide(type(), total, rank_count) : total;
  };
  Tile(to, type().size_bytes, [&](size_t i) {
    const uint64_t reduced = reduce(i);
    return call_.biased ? FoldNode(type(), op, std::array{reduced, BiasAt(i)}) : reduced;
  });
}

void Part::WriteResult(std::span<std::byte> receive) const {
  if (!receives()) return;
  const size_t count = call_.count;
  const size_t element_bytes = type().size_bytes;
  switch (call_.collective) {
    case kAllReduce:
    case kReduce:
      return WriteReduction(0, receive);
    case kReduceScatter:
      return WriteReduction(rank_ * count, receive);
    case kBroadcast:
      return CopyInput(call_.root, 0, count, receive);
    case kScatter:
      return CopyInput(call_.root, rank_ * count, count, receive);
    case kAllGather:
    case kGather:
    case kAlltoAll:
      for (int peer = 0; peer < world_->rank_count; ++peer) {
        CopyInput(peer, call_.collective == kAlltoAll ? rank_ * count : 0, count,
                  receive.subspan(peer * count * element_bytes));
      }
      return;
    case kAlltoAllv:
      const Blocks blocks = ReceiveBlocks();
      for (int peer = 0; peer < world_->rank_count; ++peer) {
        CopyInput(peer, BlocksOf(peer, true).offsets[rank_], blocks.counts[peer],
                  receive.subspan(blocks.offsets[peer] * element_bytes));
      }
  }
}

}  // namespace rccl::reference
