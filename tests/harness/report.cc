#include "tests/harness/report.h"

#include <unistd.h>

#include <cstdio>
#include <span>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace rccl::test {
namespace {

thread_local Board* this_board = nullptr;
thread_local int this_rank = 0;

void Store(std::string_view text, std::span<char> to) {
  to[text.copy(to.data(), to.size() - 1)] = '\0';
}

[[noreturn]] void EndJob() {
  std::fflush(nullptr);
  _exit(1);
}

std::string Describe(ncclResult_t result) {
  return absl::StrCat("code ", static_cast<int>(result), " (", ncclGetErrorString(result), ")");
}

std::string LettersAndDigits(std::string_view text) {
  std::string kept = absl::AsciiStrToLower(text);
  std::erase_if(kept, [](char c) { return !absl::ascii_isalnum(c); });
  return kept;
}

}  // namespace

void ReportAs(Board& board, int rank) {
  this_board = &board;
  this_rank = rank;
}

Board& CurrentBoard() { return *this_board; }

void Step(std::string_view text) {
  Board::Seat& seat = this_board->seats[this_rank];
  Store(text, seat.step);
  // Relaxed, so that it orders nothing that ThreadSanitizer should see as a race.
  seat.steps.fetch_add(1, std::memory_order_relaxed);
}

void Fail(std::string_view what, Where where) {
  const int index = this_board->failure_count++;
  if (index >= Board::kMaxFailures) EndJob();
  Store(absl::StrCat(where.file_name(), ":", where.line(), ": rank ", this_rank, ": ", what,
                     "\n  during: ", this_board->seats[this_rank].step),
        this_board->failures[index]);
}

void Expect(bool holds, std::string_view claim, Where where) {
  if (!holds) Fail(absl::StrCat("expected that ", claim), where);
}

void ExpectResult(ncclResult_t actual, ncclResult_t expected, Where where) {
  if (actual == expected) return;
  Fail(absl::StrCat("got ", Describe(actual), " instead of ", Describe(expected),
                    "; last error: ", ncclGetLastError(nullptr)),
       where);
}

void ExpectMentions(std::string_view message, std::initializer_list<std::string_view> phrases,
                    Where where) {
  for (const std::string_view phrase : phrases) {
    if (LettersAndDigits(message).find(LettersAndDigits(phrase)) == std::string::npos) {
      Fail(absl::StrCat("\"", phrase, "\" is missing from \"", message, "\""), where);
    }
  }
}

void GiveUp(std::string_view what, Where where) {
  Fail(what, where);
  EndJob();
}

void Require(ncclResult_t result, Where where) {
  ExpectResult(result, ncclSuccess, where);
  if (result != ncclSuccess) EndJob();
}

void Require(const absl::Status& status, Where where) {
  if (!status.ok()) GiveUp(status.ToString(), where);
}

ncclResult_t AsyncError(ncclComm_t comm, Where where) {
  ncclResult_t state = ncclInternalError;
  Require(ncclCommGetAsyncError(comm, &state), where);
  return state;
}

ncclResult_t AwaitAsyncError(ncclComm_t comm, Where where) {
  while (AsyncError(comm, where) == ncclSuccess) usleep(1000);
  return AsyncError(comm, where);
}

void SkipForMissingHardware(std::string_view reason) {
  Store(reason, this_board->missing_hardware);
  EndJob();
}

}  // namespace rccl::test
