#include "tools/perf/call.h"

namespace rccl::perf {
namespace {

// Whether the larger buffer has a block for each rank.
bool HasBlocks(Collective collective) {
  return collective != Collective::kAllReduce && collective != Collective::kBroadcast &&
         collective != Collective::kReduce && collective != Collective::kSendRecv;
}

// All-to-all-v sends half a block and one and a half by turns, so that every rank still sends and
// receives `ranks` blocks in all.
size_t PairCount(const Call& call, int from, int to, int ranks) {
  if (call.collective == Collective::kAllToAll) return call.count;
  const int distance = (to - from + ranks) % ranks;
  if (distance % 2 == 1) return call.count + call.count / 2;
  return distance + 1 < ranks ? call.count - call.count / 2 : call.count;
}

Layout ExchangeLayout(const Call& call, int rank, int ranks) {
  Layout layout;
  size_t received = 0;
  for (int peer = 0; peer < ranks; ++peer) {
    layout.sends.push_back({peer, layout.input_count, PairCount(call, rank, peer, ranks)});
    layout.input_count += layout.sends.back().count;
    size_t peer_offset = 0;
    for (int before = 0; before < rank; ++before) {
      peer_offset += PairCount(call, peer, before, ranks);
    }
    layout.output.push_back({peer, received, PairCount(call, peer, rank, ranks), peer_offset});
    received += layout.output.back().count;
  }
  return layout;
}

std::vector<Stretch> BlockForEachRank(size_t count, int ranks) {
  std::vector<Stretch> blocks(ranks);
  for (int peer = 0; peer < ranks; ++peer) blocks[peer] = {peer, peer * count, count};
  return blocks;
}

}  // namespace

bool Reduces(Collective collective) {
  return collective == Collective::kAllReduce || collective == Collective::kReduceScatter ||
         collective == Collective::kReduce;
}

bool HasRoot(Collective collective) {
  return collective >= Collective::kBroadcast && collective <= Collective::kScatter;
}

bool WorksInPlace(Collective collective) {
  return collective != Collective::kAllToAll && collective != Collective::kAllToAllV;
}

double BusFactor(Collective collective, int ranks) {
  const double remote_share = (ranks - 1.0) / ranks;
  if (collective == Collective::kAllReduce) return 2 * remote_share;
  return HasBlocks(collective) ? remote_share : 1;
}

size_t CountFor(Collective collective, DataType type, size_t size_bytes, int ranks) {
  if (!HasBlocks(collective)) return size_bytes / SizeBytes(type);
  const size_t block_bytes = size_bytes / ranks;
  return (block_bytes < 16 ? block_bytes : block_bytes / 16 * 16) / SizeBytes(type);
}

size_t CallBytes(const Call& call, int ranks) {
  return call.count * SizeBytes(call.type) * (HasBlocks(call.collective) ? ranks : 1);
}

bool HasKnownResult(const Call& call) {
  return !call.in_place || call.collective != Collective::kSendRecv;
}

Layout LayoutOf(const Call& call, int rank, int ranks) {
  const size_t count = call.count;
  const size_t own_block = call.in_place ? rank * count : 0;
  const bool is_root = rank == call.root;
  Layout layout;
  switch (call.collective) {
    case Collective::kAllReduce:
    case Collective::kReduce:
      layout.input_count = count;
      if (is_root || !HasRoot(call.collective)) layout.output = {{kReduced, 0, count}};
      break;
    case Collective::kAllGather:
    case Collective::kGather:
      layout.input_start = own_block;
      layout.input_count = count;
      if (is_root || !HasRoot(call.collective)) layout.output = BlockForEachRank(count, ranks);
      if (HasRoot(call.collective)) layout.sends = {{call.root, 0, count}};
      break;
    case Collective::kReduceScatter:
      layout.output_start = own_block;
      layout.input_count = ranks * count;
      layout.output = {{kReduced, 0, count, rank * count}};
      break;
    case Collective::kAllToAll:
    case Collective::kAllToAllV:
      return ExchangeLayout(call, rank, ranks);
    case Collective::kBroadcast:
      layout.input_count = is_root ? count : 0;
      layout.output = {{call.root, 0, count}};
      break;
    case Collective::kScatter:
      layout.output_start = own_block;
      layout.input_count = is_root ? ranks * count : 0;
      layout.output = {{call.root, 0, count, rank * count}};
      if (is_root) layout.sends = BlockForEachRank(count, ranks);
      break;
    case Collective::kSendRecv:
      layout.input_count = count;
      layout.sends = {{(rank + 1) % ranks, 0, count}};
      layout.output = {{(rank + ranks - 1) % ranks, 0, count}};
      break;
  }
  return layout;
}

}  // namespace rccl::perf
