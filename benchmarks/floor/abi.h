// What the floors share of NCCL's ABI. abi.cc defines the functions that take no communicator.
#pragma once

#include "absl/status/statusor.h"
#include "benchmarks/floor/rendezvous.h"
#include "rccl/rccl.h"

namespace rccl::floor {

// Keeps a failure's message for this thread's ncclGetLastError.
ncclResult_t ResultOf(const absl::Status& status);

// `id` is from ncclGetUniqueId.
absl::StatusOr<Rendezvous> Join(const ncclUniqueId& id, int rank, int ranks);

inline ncclResult_t RefuseAllButFloatSums() {
  return ResultOf(absl::InvalidArgumentError("the floor only sums floats, or moves them"));
}

}  // namespace rccl::floor
