// The C functions that query and end communicators.

#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"

namespace rccl {
namespace {

using Result = absl::StatusOr<Completion>;

ncclResult_t Query(const char* function, ncclComm_t comm, int (Communicator::*get)() const,
                   int* out, const char* name) {
  return Serve(function, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto communicator, LookupReady(comm));
    RETURN_IF_ERROR(CheckNotNull(out, name));
    *out = (*communicator.*get)();
    return absl::OkStatus();
  });
}

Result End(ncclComm_t comm, void (Communicator::*end)()) {
  ASSIGN_OR_RETURN(const auto communicator, Lookup(comm));
  (*communicator.*end)();
  DropHandle(comm);
  return Completion::kDone;
}

Result Destroy(ncclComm_t comm) { return End(comm, &Communicator::Destroy); }

Result Finalize(ncclComm_t comm) {
  ASSIGN_OR_RETURN(const auto communicator, LookupReady(comm));
  return communicator->Finalize();
}

// The calls that a group holds count as issued.
ncclResult_t AfterGroup(const char* function, ncclComm_t comm, Result (*end)(ncclComm_t)) {
  if (comm == nullptr) return ncclSuccess;
  return Serve(function, [&] { return ThisGroup().AfterCalls([=] { return end(comm); }); });
}

}  // namespace
}  // namespace rccl

using rccl::Communicator;
using rccl::LogLevel;
using rccl::Lookup;
using rccl::Serve;

ncclResult_t pncclCommFinalize(ncclComm_t comm) {
  return rccl::AfterGroup("ncclCommFinalize", comm, rccl::Finalize);
}
RCCL_EXPORT(ncclCommFinalize);

ncclResult_t pncclCommDestroy(ncclComm_t comm) {
  return rccl::AfterGroup("ncclCommDestroy", comm, rccl::Destroy);
}
RCCL_EXPORT(ncclCommDestroy);

ncclResult_t pncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return Serve("ncclCommAbort", [&] { return rccl::End(comm, &Communicator::Abort); });
}
RCCL_EXPORT(ncclCommAbort);

ncclResult_t pncclCommRevoke(ncclComm_t comm, int revokeFlags) {
  return Serve("ncclCommRevoke", [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto communicator, Lookup(comm));
    if (revokeFlags != NCCL_REVOKE_DEFAULT) {
      return rccl::BadArgument("revokeFlags is ", revokeFlags, "; it must be 0");
    }
    return communicator->Revoke();
  });
}
RCCL_EXPORT(ncclCommRevoke);

ncclResult_t pncclCommCount(ncclComm_t comm, int* count) {
  return rccl::Query("ncclCommCount", comm, &Communicator::size, count, "count");
}
RCCL_EXPORT(ncclCommCount);

ncclResult_t pncclCommCuDevice(ncclComm_t comm, int* device) {
  return rccl::Query("ncclCommCuDevice", comm, &Communicator::device, device, "device");
}
RCCL_EXPORT(ncclCommCuDevice);

ncclResult_t pncclCommUserRank(ncclComm_t comm, int* rank) {
  return rccl::Query("ncclCommUserRank", comm, &Communicator::rank, rank, "rank");
}
RCCL_EXPORT(ncclCommUserRank);

ncclResult_t pncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return Serve("ncclCommGetAsyncError", [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto communicator, Lookup(comm));
    RETURN_IF_ERROR(rccl::CheckNotNull(asyncError, "asyncError"));
    const absl::StatusOr<rccl::Completion> result = communicator->State();
    const absl::Status& state = result.status();
    // The caller's next step is ncclGetLastError, and other warnings may have come since.
    if (!state.ok() && rccl::LastWarning() != state.message()) {
      Log(LogLevel::kWarn, state.message());
    }
    *asyncError = state.ok() ? rccl::ResultOf(*result) : rccl::ResultOf(state);
    return absl::OkStatus();
  });
}
RCCL_EXPORT(ncclCommGetAsyncError);
