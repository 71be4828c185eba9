// How code in a job's child says what it is doing and what went wrong. Thread-safe.
#pragma once

#include <initializer_list>
#include <source_location>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "rccl/rccl.h"
#include "tests/harness/board.h"

namespace rccl::test {

using Where = std::source_location;

// Every thread that reports calls this first.
void ReportAs(Board& board, int rank);
// The board that this thread reports to.
Board& CurrentBoard();

// Names what the rank does next, for failures, and shows the parent that it is alive.
void Step(std::string_view text);

// These record a failure and go on, unless the job has too many.
void Fail(std::string_view what, Where where = Where::current());
void Expect(bool holds, std::string_view claim, Where where = Where::current());
void ExpectResult(ncclResult_t actual, ncclResult_t expected, Where where = Where::current());
// Ignores case, spaces and punctuation: "rank 1" matches "Rank=1".
void ExpectMentions(std::string_view message, std::initializer_list<std::string_view> phrases,
                    Where where = Where::current());

// These end the job on a failure, since its ranks would no longer be in step.
[[noreturn]] void GiveUp(std::string_view what, Where where = Where::current());
void Require(ncclResult_t result, Where where = Where::current());
void Require(const absl::Status& status, Where where = Where::current());
template <class T>
T Require(absl::StatusOr<T> result, Where where = Where::current()) {
  Require(result.status(), where);
  return *std::move(result);
}

// The communicator's state, at once or once it is no longer ncclSuccess.
ncclResult_t AsyncError(ncclComm_t comm, Where where = Where::current());
ncclResult_t AwaitAsyncError(ncclComm_t comm, Where where = Where::current());

// Ends the job, whose test is then skipped.
[[noreturn]] void SkipForMissingHardware(std::string_view reason);

}  // namespace rccl::test
