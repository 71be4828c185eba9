// Seeded lists of calls. All ranks that use one seed get the same lists.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "tests/reference/collectives.h"

namespace rccl::test {

// Each list fixes some of a call's fields, and draws the others at random. No buffer is much larger
// than `max_bytes`. A list "thinned" has a random one in `thinning` of the calls that it describes.
class CallMaker {
 public:
  using Calls = std::vector<reference::Call>;

  CallMaker(uint64_t seed, int rank_count, size_t max_bytes, int thinning);

  // One call whose larger buffer has about `size_bytes`, and at least one element.
  reference::Call Make(reference::Collective collective, size_t size_bytes);

  // Each collective once, with up to `size_bytes`.
  Calls EachCollective(size_t size_bytes);
  // Each collective in each placement with counts of 0, 1 and a few more; thinned.
  Calls TinyCounts();
  // Each type with each operator, in a small and a larger message; thinned.
  Calls TypesAndOperators();
  // The same for the all-reduce with a bias, then counts from 0 to the most that fits; thinned.
  Calls Biased();
  // Each collective with counts just below, at and just above each power of two; thinned.
  Calls AroundPowersOfTwo();
  // One set of inputs for each float type, reduced in messages of many sizes; thinned.
  Calls SameDataAtManySizes();
  // `count` calls, most of them small; thinned.
  Calls Random(int count);
  // Runs of one collective at one size, which reuse the same slots most quickly; thinned.
  Calls Bursts();
  // The same calls, with a little more than `size_bytes` in the larger buffer of each.
  Calls Enlarged(Calls calls, size_t size_bytes);

 private:
  uint64_t Draw(uint64_t bound);
  size_t DrawSizeBytes();
  bool Keep() { return Draw(thinning_) == 0; }
  size_t CountFor(const reference::Call& call, size_t size_bytes) const;

  uint64_t state_;
  int rank_count_;
  size_t max_bytes_;
  int thinning_;
};

}  // namespace rccl::test
