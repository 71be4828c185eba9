// One collective call, and where its data lies on a rank.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/data_type.h"

namespace rccl::perf {

enum class Collective : uint8_t {
  kAllReduce,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kAllToAllV,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kSendRecv,  // To the next rank, and from the one before.
};

// The first five have ncclRedOp_t's values. kNone is for collectives that only copy.
enum class Op : uint8_t { kSum, kProduct, kMax, kMin, kAverage, kPreMulSum, kNone };

enum class Mode : uint8_t { kEager, kGraph };

// nccl-tests' names, in the order of the enumerators.
inline constexpr std::array<std::string_view, 10> kCollectiveNames = {
    "all_reduce", "all_gather", "reduce_scatter", "alltoall", "alltoallv",
    "broadcast",  "reduce",     "gather",         "scatter",  "sendrecv"};
inline constexpr std::array<std::string_view, 6> kOpNames = {"sum", "prod", "max",
                                                             "min", "avg",  "mulsum"};
inline constexpr std::array<std::string_view, 12> kTypeNames = {
    "int8", "uint8", "int32",  "uint32",   "int64",  "uint64",
    "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"};
inline constexpr std::array<std::string_view, 2> kModeNames = {"eager", "graph"};

inline std::string_view Label(Collective collective) {
  return kCollectiveNames[static_cast<size_t>(collective)];
}
inline std::string_view Label(Op op) {
  return op == Op::kNone ? "none" : kOpNames[static_cast<size_t>(op)];
}
inline std::string_view Label(DataType type) { return kTypeNames[static_cast<size_t>(type)]; }
inline std::string_view Label(Mode mode) { return kModeNames[static_cast<size_t>(mode)]; }

bool Reduces(Collective collective);
bool HasRoot(Collective collective);
bool WorksInPlace(Collective collective);

// Bus bandwidth divided by algorithm bandwidth.
double BusFactor(Collective collective, int ranks);

struct Call {
  Collective collective = Collective::kAllReduce;
  DataType type = DataType::kFloat32;
  Op op = Op::kSum;
  int root = -1;
  size_t count = 0;  // As the C API takes it. For all-to-all-v, the mean over pairs.
  bool in_place = false;
};

// The count whose larger buffer fits in `size_bytes`; possibly 0. As in nccl-tests, a rank's block
// of 16 bytes or more is a multiple of 16.
size_t CountFor(Collective collective, DataType type, size_t size_bytes, int ranks);

// The size of the call's larger buffer.
size_t CallBytes(const Call& call, int ranks);

// False where a receive may overwrite what is still to be sent.
bool HasKnownResult(const Call& call);

// Stands for all ranks' inputs, reduced.
inline constexpr int kReduced = -1;

// Consecutive elements of a buffer.
struct Stretch {
  int peer = 0;  // Whose input they come from, or who receives them.
  size_t offset = 0;
  size_t count = 0;
  size_t peer_offset = 0;  // For output: where they lie in that peer's input.
};

// All in elements.
struct Layout {
  // In place, where the input and the output begin in the one buffer. Otherwise 0.
  size_t input_start = 0;
  size_t output_start = 0;
  size_t input_count = 0;
  std::vector<Stretch> output;  // In rank order.
  // In rank order, for the collectives that are pairs of sends and receives: all-to-all, gather,
  // scatter and sendrecv.
  std::vector<Stretch> sends;
};

Layout LayoutOf(const Call& call, int rank, int ranks);

}  // namespace rccl::perf
