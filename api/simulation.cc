// ncclGroupSimulateEnd.

#include <cstddef>
#include <optional>

#include "api/results.h"

namespace rccl {
namespace {

absl::Status CheckSimInfo(const ncclSimInfo_t* info) {
  constexpr ncclSimInfo_t kFresh = NCCL_SIM_INFO_INITIALIZER;
  if (info == nullptr) return BadArgument("simInfo is NULL");
  if (info->size >= offsetof(ncclSimInfo_t, estimatedTime) + sizeof info->estimatedTime &&
      info->magic == kFresh.magic) {
    return absl::OkStatus();
  }
  return BadArgument("simInfo has a wrong size or magic; start it from NCCL_SIM_INFO_INITIALIZER");
}

}  // namespace
}  // namespace rccl

ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t* simInfo) {
  return rccl::Serve("ncclGroupSimulateEnd", [&]() -> absl::StatusOr<rccl::Completion> {
    // The group ends all the same.
    absl::Status valid = rccl::CheckSimInfo(simInfo);
    rccl::ThisGroup().Fail(valid);
    std::optional<double> microseconds;
    absl::StatusOr<rccl::Completion> ended = rccl::ThisGroup().Simulate(microseconds);
    if (!valid.ok()) return valid;
    if (microseconds) simInfo->estimatedTime = static_cast<float>(*microseconds);
    return ended;
  });
}
RCCL_EXPORT(ncclGroupSimulateEnd);
