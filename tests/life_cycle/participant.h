// What a case's body is given: one rank's lanes, and ways to meet the others outside the library.
#pragma once

#include <cstddef>
#include <numeric>
#include <span>

#include "tests/harness/rank.h"
#include "tests/life_cycle/comm.h"
#include "tests/life_cycle/lane.h"

namespace rccl::test {

// All ranks of the job make the same calls.
class Meeting {
 public:
  virtual ~Meeting() = default;
  virtual void Barrier() = 0;
  // At most as many bytes as a unique id has.
  virtual void Broadcast(std::span<std::byte> bytes, int root) = 0;
};

class Participant {
 public:
  static constexpr size_t kSmall = 33;

  Participant(Rank& rank, Meeting& meeting)
      : rank_(rank),
        meeting_(meeting),
        lane_(rank.device(), 0, rank.index()),
        side_lane_(rank.device(), 1, rank.index()) {}

  Rank& rank() const { return rank_; }
  int index() const { return rank_.index(); }
  int count() const { return rank_.count(); }
  // The most elements that a lane takes.
  size_t large() const { return rank_.max_bytes() / Lane::kBuffers / sizeof(float); }
  Lane& lane() { return lane_; }
  Lane& side_lane() { return side_lane_; }

  Ranks Everyone() const {
    Ranks ranks(count());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }

  void Barrier() { meeting_.Barrier(); }
  template <class T>
  T Broadcast(T value, int root) {
    meeting_.Broadcast(std::as_writable_bytes(std::span(&value, 1)), root);
    return value;
  }

  // All members call it. The communicator must know its shape, reduce, and pass messages around.
  void Use(const Comm& comm, size_t count = kSmall, Where where = Where::current()) {
    if (comm.handle == nullptr) return;
    int number = -1;
    Require(ncclCommCount(comm.handle, &number), where);
    Expect(number == comm.size(), "the communicator has the right size", where);
    Require(ncclCommUserRank(comm.handle, &number), where);
    Expect(number == comm.RankOf(index()), "the rank has the right number", where);
    Require(ncclCommCuDevice(comm.handle, &number), where);
    Expect(number == rank_.device().ordinal(), "the rank is on its device", where);
    for (const Work work : {Work::kAllReduce, Work::kRing}) {
      lane_.Start(comm, work, count, where);
      lane_.Verify(comm, work, where);
    }
    ExpectResult(State(comm, where), ncclSuccess, where);
  }

 private:
  Rank& rank_;
  Meeting& meeting_;
  Lane lane_;
  Lane side_lane_;
};

}  // namespace rccl::test
