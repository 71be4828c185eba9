// A list of messages and collectives that all ranks write alike, and of which each runs its part.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "tests/harness/batch.h"
#include "tests/harness/device.h"
#include "tests/harness/rank.h"
#include "tests/harness/report.h"
#include "tests/reference/collectives.h"

namespace rccl::test {

// How a rank groups its part. In a group it lists its peers in a random order of its own.
enum class Grouping : uint8_t {
  // Only a message to itself is a group.
  kNone,
  // Each section is a group. A group runs its collectives first, so if a section has one after a
  // message, or has several communicators, all ranks must choose this.
  kSections,
  // Groups of the rank's own choosing, which go with kNone. For one communicator.
  kRandom,
};

enum class Streams : uint8_t { kFirst, kAny };

// All ranks follow one order, so a script completes even if every send waits for its receive. It
// takes its device's memory as a Batch does, and members must outlive it.
class Script {
 public:
  // Scripts of one job that differ in `variant` draw other data and shapes.
  Script(const Rank& rank, const Device& device, uint64_t variant = 0);

  void AddCall(const Member& member, const reference::Call& call);
  void AddMessage(const Member& member, int from, int to, size_t size_bytes);
  // A message from each rank to the one `distance` after it.
  void AddRing(const Member& member, size_t size_bytes, int distance = 1);
  // `count` messages and collectives of any kind, with about `total_bytes` at most among them.
  void AddRandom(const Member& member, int count, size_t total_bytes);
  void EndSection() { ++section_; }

  // Puts new data in place, and waits for that.
  void Upload();
  void Issue(Grouping grouping, Streams streams = Streams::kFirst, Where where = Where::current());
  // As a Batch's, behind all streams.
  void Verify(Where where = Where::current());
  void VerifyUntouched(Where where = Where::current()) { batch_.VerifyUntouched(where); }
  // Uploads, issues and verifies.
  void Run(Grouping grouping, Streams streams = Streams::kFirst, Where where = Where::current());

 private:
  struct Operation {
    size_t index;  // In the batch.
    int section;
    ncclComm_t comm;
    int queue;  // Operations of one communicator and queue must keep their order.
    bool joins_previous = false;
  };

  uint64_t Draw(uint64_t bound);
  uint64_t DrawAlone(uint64_t bound);
  bool BeginsGroup(size_t position, Grouping grouping);
  std::vector<Operation> Shuffle(std::span<const Operation> group);

  const Device& device_;
  Batch batch_;
  uint64_t common_state_;  // Advances alike on all ranks.
  uint64_t own_state_;
  int section_ = 0;
  std::vector<Operation> operations_;
};

}  // namespace rccl::test
