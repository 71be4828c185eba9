// The communicators, windows and host streams that applications hold.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "collectives/communicator/communicator.h"
#include "collectives/cpu/host_stream.h"
#include "rccl/rccl.h"

namespace rccl {

inline constexpr int kMaxCommunicators = 16384;
inline constexpr int kMaxHostStreams = 4096;

// See HandleTable.
absl::StatusOr<ncclComm_t> MakeHandle(std::shared_ptr<Communicator> communicator);
absl::StatusOr<std::shared_ptr<Communicator>> Lookup(ncclComm_t comm);
// The same, but one that is not ready is an error.
absl::StatusOr<std::shared_ptr<Communicator>> LookupReady(ncclComm_t comm);
// Quicker, for a caller that keeps `communicator` alive.
bool IsHandleOf(ncclComm_t comm, const Communicator& communicator);
void DropHandle(ncclComm_t comm);

// `name` is the argument's.
absl::StatusOr<std::shared_ptr<const Window>> LookupWindow(const Communicator& communicator,
                                                           ncclWindow_t win, const char* name);

absl::StatusOr<rcclStream_t> MakeStreamHandle(std::shared_ptr<HostStream> stream);
bool IsStreamHandle(rcclStream_t stream);
absl::StatusOr<std::shared_ptr<HostStream>> LookupStream(rcclStream_t stream);
void DropStreamHandle(rcclStream_t stream);

}  // namespace rccl
