#include "tests/harness/calls.h"

#include <algorithm>
#include <bit>

#include "tests/reference/samples.h"

namespace rccl::test {

using reference::Call;
using reference::Collective;
using reference::kCollectiveCount;
using reference::kReducingCollectiveCount;
using reference::Operator;
using reference::Placement;

CallMaker::CallMaker(uint64_t seed, int rank_count, size_t max_bytes, int thinning)
    : state_(seed), rank_count_(rank_count), max_bytes_(max_bytes), thinning_(thinning) {}

uint64_t CallMaker::Draw(uint64_t bound) { return reference::Mix(state_++, 0) % bound; }

size_t CallMaker::DrawSizeBytes() {
  const size_t most = Draw(8) == 0 ? max_bytes_ : std::min<size_t>(max_bytes_, 64 << 10);
  return 1 + Draw(std::max<size_t>(most >> Draw(10), 1));
}

size_t CallMaker::CountFor(const Call& call, size_t size_bytes) const {
  const bool one_block = call.collective == Collective::kAllReduce ||
                         call.collective == Collective::kReduce ||
                         call.collective == Collective::kBroadcast;
  const size_t block_bytes = std::min(size_bytes, max_bytes_) / (one_block ? 1 : rank_count_);
  return std::max<size_t>(block_bytes / reference::kTypes[call.datatype].size_bytes, 1);
}

Call CallMaker::Make(Collective collective, size_t size_bytes) {
  Call call = {.collective = collective,
               .datatype = static_cast<int>(Draw(reference::kDataTypeCount)),
               .root = static_cast<int>(Draw(rank_count_)),
               .placement = static_cast<Placement>(Draw(3)),
               .seed = Draw(1'000'000'000)};
  if (static_cast<int>(collective) < kReducingCollectiveCount) {
    call.op = static_cast<Operator>(Draw(reference::kOperatorCount));
  }
  call.count = CountFor(call, size_bytes);
  return call;
}

CallMaker::Calls CallMaker::EachCollective(size_t size_bytes) {
  Calls calls(kCollectiveCount);
  for (int collective = 0; collective < kCollectiveCount; ++collective) {
    calls[collective] =
        Make(static_cast<Collective>(collective), size_bytes - Draw(size_bytes / 4 + 1));
  }
  return calls;
}

CallMaker::Calls CallMaker::TinyCounts() {
  Calls calls;
  for (const int count : {0, 1, 3, rank_count_ + 1}) {
    for (const Placement placement : {Placement::kApart, Placement::kInPlace, Placement::kMixed}) {
      for (Call call : EachCollective(1)) {
        call.count = count;
        call.placement = placement;
        if (Keep()) calls.push_back(call);
      }
    }
  }
  return calls;
}

CallMaker::Calls CallMaker::TypesAndOperators() {
  Calls calls;
  for (int datatype = 0; datatype < reference::kDataTypeCount; ++datatype) {
    for (int op = 0; op < reference::kOperatorCount; ++op) {
      for (const size_t size_bytes : {size_t{1000}, std::min<size_t>(max_bytes_ / 8, 600'000)}) {
        Call call = Make(static_cast<Collective>(Draw(kReducingCollectiveCount)), 0);
        call.datatype = datatype;
        call.op = static_cast<Operator>(op);
        call.count = CountFor(call, size_bytes) + Draw(8);
        if (Keep()) calls.push_back(call);
      }
    }
  }
  return calls;
}

CallMaker::Calls CallMaker::Biased() {
  Calls calls = TypesAndOperators();
  // The bias is a third buffer.
  for (size_t size_bytes = max_bytes_ / 2; size_bytes > 0; size_bytes /= 3) {
    calls.push_back(Make(Collective::kAllReduce, size_bytes));
  }
  calls.push_back({.count = 0});
  for (Call& call : calls) {
    call.collective = Collective::kAllReduce;
    call.biased = true;
  }
  return calls;
}

CallMaker::Calls CallMaker::AroundPowersOfTwo() {
  Calls calls;
  for (size_t size_bytes = 16; size_bytes <= max_bytes_; size_bytes *= 2) {
    for (int collective = 0; collective < kCollectiveCount; ++collective) {
      for (size_t above = 0; above < 3; ++above) {
        Call call = Make(static_cast<Collective>(collective), size_bytes);
        call.count = std::bit_floor(call.count) - 1 + above;
        // Large messages take most of the time, so they have one of the three counts on average.
        if (Keep() && (size_bytes <= 128 << 10 || Draw(3) == 0)) calls.push_back(call);
      }
    }
  }
  return calls;
}

CallMaker::Calls CallMaker::SameDataAtManySizes() {
  Calls calls;
  for (int datatype = 0; datatype < reference::kDataTypeCount; ++datatype) {
    if (!reference::kTypes[datatype].is_float()) continue;
    const uint64_t seed = Draw(1'000'000'000);
    for (size_t size_bytes = max_bytes_ / 2; size_bytes > 100; size_bytes /= 7) {
      Call call = {.collective = static_cast<Collective>(Draw(kReducingCollectiveCount)),
                   .datatype = datatype,
                   .seed = seed};
      call.count = CountFor(call, size_bytes);
      if (Keep()) calls.push_back(call);
    }
  }
  return calls;
}

CallMaker::Calls CallMaker::Random(int count) {
  Calls calls(std::max(count / thinning_, 1));
  for (Call& call : calls) {
    const auto collective = static_cast<Collective>(Draw(kCollectiveCount));
    call = Make(collective, DrawSizeBytes());
  }
  return calls;
}

CallMaker::Calls CallMaker::Bursts() {
  Calls calls;
  for (const size_t size_bytes : {200, 20'000}) {
    for (Call call : EachCollective(size_bytes)) {
      if (!Keep()) continue;
      for (int repeat = 0; repeat < 10; ++repeat) {
        call.seed = Draw(1'000'000'000);
        calls.push_back(call);
      }
    }
  }
  return calls;
}

CallMaker::Calls CallMaker::Enlarged(Calls calls, size_t size_bytes) {
  for (Call& call : calls) call.count = CountFor(call, size_bytes) + 1 + Draw(300);
  return calls;
}

}  // namespace rccl::test
