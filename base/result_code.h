// Statuses as the numbers of ncclResult_t, by the table in base/status.h.
#pragma once

#include <utility>

#include "absl/status/status.h"

namespace rccl {

inline constexpr int kSystemErrorCode = 2;
inline constexpr std::pair<absl::StatusCode, int> kResultCodes[] = {
    {absl::StatusCode::kOk, 0},
    {absl::StatusCode::kAborted, 1},
    {absl::StatusCode::kInternal, 3},
    {absl::StatusCode::kInvalidArgument, 4},
    {absl::StatusCode::kFailedPrecondition, 5},
    {absl::StatusCode::kCancelled, 5},
    {absl::StatusCode::kUnavailable, 6},
    {absl::StatusCode::kDeadlineExceeded, 8}};

inline int ResultCodeOf(const absl::Status& status) {
  for (const auto& [code, result] : kResultCodes) {
    if (code == status.code()) return result;
  }
  return kSystemErrorCode;
}

inline absl::StatusCode StatusCodeOf(int result_code) {
  for (const auto& [code, result] : kResultCodes) {
    if (result == result_code) return code;
  }
  return absl::StatusCode::kUnknown;
}

}  // namespace rccl
