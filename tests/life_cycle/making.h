// The calls that make a communicator, each with the outcome that it must have.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "rccl/rccl.h"
#include "tests/life_cycle/comm.h"
#include "tests/life_cycle/participant.h"

namespace rccl::test {

// One rank's part; for a rank that has none, every step does nothing. The factories that pass ids
// around are collective over the job. A parent must outlive the making.
class Making {
 public:
  static Making Init(Participant& me, const Ranks& members, int id_maker);
  static Making Scalable(Participant& me, const Ranks& members, const Ranks& id_makers);
  // `colors`, `keys` and `excluded` go by the parent's ranks.
  static Making Split(const Participant& me, const Comm& parent, const std::vector<int>& colors,
                      const std::vector<int>& keys);
  static Making Shrink(const Participant& me, const Comm& parent, Ranks excluded,
                       int flags = NCCL_SHRINK_DEFAULT);
  // The newcomers and `id_maker`, a member, pass the id. So do the others if `all_pass_id`.
  static Making Grow(Participant& me, const Comm& parent, const Ranks& newcomers, int id_maker,
                     bool all_pass_id = false);

  bool has_part() const { return call_ != nullptr; }
  // The library keeps the address of its handle until the call, or its group, has ended.
  Comm& made() { return made_; }

  // Only the call.
  ncclResult_t Start(ncclConfig_t* config = nullptr);
  // Waits for a call or group that has returned `returned`, and which must succeed.
  Comm Finish(ncclResult_t returned, Where where = Where::current());
  Comm Make(ncclConfig_t* config = nullptr, Where where = Where::current()) {
    return Finish(Start(config), where);
  }

 private:
  const Comm* parent_ = nullptr;  // Where this rank passes one.
  std::function<ncclResult_t(ncclComm_t*, ncclConfig_t*)> call_;
  Comm made_;
};

// The members of the communicator that a split gives to `color`.
Ranks MembersOfColor(const Comm& parent, const std::vector<int>& colors,
                     const std::vector<int>& keys, int color);

// Collective over the job. A communicator of `members`, by default all.
Comm Join(Participant& me, bool blocking = true, Ranks members = {},
          Where where = Where::current());

enum class Way : uint8_t { kInit, kScalable, kSplit, kShrink, kGrow };
inline constexpr Way kWays[] = {Way::kInit, Way::kScalable, Way::kSplit, Way::kShrink, Way::kGrow};
const char* Name(Way way);

// Collective over the job, for tests of what all ways have in common. Makes `parent` if the way
// needs one. The last rank is the one that is excluded, or new.
Making Prepare(Participant& me, Way way, Comm& parent, bool blocking_parent);

}  // namespace rccl::test
