// The words for how all ranks of a communicator stand.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "collectives/watch/call_history.h"
#include "collectives/watch/standing.h"

namespace rccl {

// What one rank has learnt from a roll call.
struct Report {
  // Who holds the others up, such as "rank 2 (host a, process 7) is late for collective number 5,
  // ncclAllReduce of ...". Empty if no rank waits and all have answered.
  std::string Verdict(absl::FunctionRef<std::string(int rank)> describe) const;
  // An indented line for each group of ranks that stand alike, and then the rank's own last calls.
  // Each starts with a line end. Their number and length are bounded.
  std::string Details() const;

  int rank = 0;
  std::map<int, Standing> standings = {};
  // The other ranks, in order.
  std::vector<int> silent = {};
  std::vector<int> departed = {};
  std::vector<PastCall> own_calls = {};
};

}  // namespace rccl
