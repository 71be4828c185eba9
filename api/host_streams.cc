// The C functions of host_stream.h.

#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"
#include "rccl/host_stream.h"

using rccl::Completion;
using rccl::LookupStream;
using rccl::Serve;

ncclResult_t rcclHostStreamCreate(rcclStream_t* stream) {
  return Serve("rcclHostStreamCreate", [&]() -> absl::Status {
    RETURN_IF_ERROR(rccl::CheckNotNull(stream, "stream"));
    *stream = nullptr;
    ASSIGN_OR_RETURN(auto made, rccl::HostStream::Create());
    ASSIGN_OR_RETURN(*stream, rccl::MakeStreamHandle(std::move(made)));
    return absl::OkStatus();
  });
}

ncclResult_t rcclHostStreamDestroy(rcclStream_t stream) {
  if (stream == nullptr) return ncclSuccess;
  return Serve("rcclHostStreamDestroy", [&]() -> absl::Status {
    RETURN_IF_ERROR(LookupStream(stream).status());
    rccl::DropStreamHandle(stream);
    return absl::OkStatus();
  });
}

// Here and below, the null stream never has work left.
ncclResult_t rcclHostStreamSynchronize(rcclStream_t stream) {
  if (stream == nullptr) return ncclSuccess;
  return Serve("rcclHostStreamSynchronize", [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto found, LookupStream(stream));
    rccl::Turns& turns = found->order()->turns();
    turns.Await(turns.taken());
    return found->order()->TakeFailure();
  });
}

ncclResult_t rcclHostStreamQuery(rcclStream_t stream) {
  if (stream == nullptr) return ncclSuccess;
  return Serve("rcclHostStreamQuery", [&]() -> absl::StatusOr<Completion> {
    ASSIGN_OR_RETURN(const auto found, LookupStream(stream));
    if (!found->order()->turns().idle()) return Completion::kInProgress;
    RETURN_IF_ERROR(found->order()->TakeFailure());
    return Completion::kDone;
  });
}
