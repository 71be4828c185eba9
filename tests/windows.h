// What the jobs on registered memory have in common.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "rccl/rccl.h"
#include "tests/harness/device.h"
#include "tests/harness/job.h"
#include "tests/harness/rank.h"
#include "tests/harness/report.h"
#include "tests/reference/collectives.h"

namespace rccl::test {

// A receive of more than this is written in place.
inline constexpr size_t kLargestStagedMessage = 32 << 10;
// Enough for any collective or receive to run in place.
inline constexpr size_t kLargeBytes = 300 << 10;

// Gives the job a log, and memory for several large calls. Few of its calls are staged, so it also
// gets small slots, which the fake GPU clears much sooner.
Job OnWindows(Job job, bool small_slots = true);

// Collective. The second takes all of the device's memory.
ncclWindow_t RegisterWindow(const Member& member, std::span<std::byte> bytes,
                            int flags = NCCL_WIN_COLL_SYMMETRIC, Where where = Where::current());
ncclWindow_t RegisterWindow(const Member& member, const Device& device,
                            int flags = NCCL_WIN_COLL_SYMMETRIC, Where where = Where::current());
// All of the device's memory.
void* Register(const Member& member, const Device& device, Where where = Where::current());

// A call of bytes, out of place, that has kLargeBytes in its larger buffer.
reference::Call LargeCall(const Rank& rank, reference::Collective collective, int root = 0);

// The least that a collective's larger buffer must have for it to run in place.
size_t InPlaceBytes(const Options& options);
// How many of `calls` run in place if all buffers are shared.
int64_t CountInPlace(const Options& options, const Member& member,
                     std::span<const reference::Call> calls);

// What a rank says in its log when it is destroyed.
struct Tally {
  int64_t collectives = 0;  // In place, replays included.
  int64_t receives = 0;     // Likewise.
  int64_t copy_engine_calls = 0;

  bool operator==(const Tally&) const = default;
};

// Of a job that keeps its log.
std::string ReadLog();
// The latest that the process's log has for `rank` after its first `log_bytes`, once there is one.
size_t LogBytes();
Tally AwaitTally(int rank, size_t log_bytes);
void ExpectTally(const Tally& actual, const Tally& expected, Where where = Where::current());
// Collective. These destroy the communicator.
Tally DestroyAndCount(Rank& rank, const Member& member);
void DestroyAndExpect(Rank& rank, const Member& member, const Tally& expected,
                      Where where = Where::current());

}  // namespace rccl::test
