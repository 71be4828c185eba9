// What each rank gives to a collective, and what it must get back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tests/reference/arithmetic.h"

namespace rccl::reference {

enum class Collective : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kBroadcast,
  kAllGather,
  kAlltoAll,
  kAlltoAllv,
  kGather,
  kScatter,
};
inline constexpr int kCollectiveCount = 9;
inline constexpr int kReducingCollectiveCount = 3;  // The first ones.

// The first five have ncclRedOp_t's values.
enum class Operator : uint8_t { kSum, kProd, kMax, kMin, kAvg, kPreMulHost, kPreMulDevice };
inline constexpr int kOperatorCount = 7;

inline constexpr int kDataTypeCount = 12;

// With kMixed every other rank is in place, except in an all-to-all, where all are.
enum class Placement : uint8_t { kApart, kInPlace, kMixed };

// One collective, as all of its ranks see it.
struct Call {
  Collective collective = Collective::kAllReduce;
  size_t count = 0;  // The count argument; for all-to-all-v, the most that a pair exchanges.
  int datatype = 7;  // An ncclDataType_t.
  Operator op = Operator::kSum;
  int root = 0;
  Placement placement = Placement::kApart;
  uint64_t seed = 0;    // Decides the data and all that the fields above leave open.
  int round = 0;        // Another round has other data and device scalars, and nothing else new.
  bool biased = false;  // For an all-reduce: each rank combines the result with values of its own.
};

std::string Describe(const Call& call);

// Where a communicator's ranks are.
struct World {
  int rank_count = 0;
  std::vector<std::vector<int>> hosts;  // As for FoldTree().
  bool fnuz = false;                    // What the fp8 types mean.
};

// A rank's blocks in an all-to-all-v buffer, in elements. They are out of order and have gaps.
struct Blocks {
  std::vector<size_t> counts;
  std::vector<size_t> offsets;
  size_t end = 0;
};

// One rank's part in a call. `world` must outlive it.
class Part {
 public:
  Part(const Call& call, const World& world, int rank) : call_(call), world_(&world), rank_(rank) {}

  const Type& type() const;
  bool in_place() const;
  // Whether the call reads this rank's send buffer, and writes its receive buffer.
  bool sends() const;
  bool receives() const;
  // The sizes that the buffers have if they are used. In place the smaller lies within the larger,
  // InPlaceOffsetBytes() from its start.
  size_t SendBytes() const;
  size_t ReceiveBytes() const;
  size_t InPlaceOffsetBytes() const;
  Blocks SendBlocks() const { return BlocksOf(rank_, true); }
  Blocks ReceiveBlocks() const { return BlocksOf(rank_, false); }
  // The bits of this rank's PreMulSum scalar.
  uint64_t Scalar() const { return ScalarOf(rank_); }

  void WriteInput(std::span<std::byte> send) const;
  void WriteBias(std::span<std::byte> bias) const;
  // Writes the bytes that the call must write, and no others.
  void WriteResult(std::span<std::byte> receive) const;

 private:
  Blocks BlocksOf(int rank, bool sending) const;
  uint64_t ScalarOf(int rank) const;
  uint64_t InputOf(int rank, size_t index) const;
  uint64_t BiasAt(size_t index) const { return InputOf(world_->rank_count + rank_, index); }
  void CopyInput(int rank, size_t first, size_t count, std::span<std::byte> to) const;
  void WriteReduction(size_t first, std::span<std::byte> to) const;

  Call call_;
  const World* world_;
  int rank_;
};

}  // namespace rccl::reference
