#include "api/handles.h"

#include <utility>

#include "api/handle_table.h"
#include "base/status.h"

namespace rccl {
namespace {

using Communicators = HandleTable<Communicator, kMaxCommunicators>;
using Streams = HandleTable<HostStream, kMaxHostStreams>;

constinit Communicators communicators;
constinit Streams streams;
constexpr Communicators::Words kCommunicatorWords = {"comm", "communicator",
                                                     "destroyed or aborted"};
constexpr Streams::Words kStreamWords = {"stream", "host stream", "destroyed"};

}  // namespace

absl::StatusOr<ncclComm_t> MakeHandle(std::shared_ptr<Communicator> communicator) {
  ASSIGN_OR_RETURN(void* const handle,
                   communicators.Make(std::move(communicator), kCommunicatorWords));
  return static_cast<ncclComm_t>(handle);
}

absl::StatusOr<std::shared_ptr<Communicator>> Lookup(ncclComm_t comm) {
  return communicators.Find(comm, kCommunicatorWords);
}

[[gnu::flatten]] absl::StatusOr<std::shared_ptr<Communicator>> LookupReady(ncclComm_t comm) {
  absl::StatusOr<std::shared_ptr<Communicator>> found =
      communicators.Find(comm, kCommunicatorWords);
  if (!found.ok()) return found;
  if (absl::Status ready = (*found)->CheckReady(); !ready.ok()) found = std::move(ready);
  return found;
}

bool IsHandleOf(ncclComm_t comm, const Communicator& communicator) {
  return communicators.Names(comm, communicator);
}

void DropHandle(ncclComm_t comm) { Communicators::Drop(comm); }

absl::StatusOr<std::shared_ptr<const Window>> LookupWindow(const Communicator& communicator,
                                                           ncclWindow_t win, const char* name) {
  if (communicator.made()) {
    auto window = communicator.engine().wiring().windows->Find(reinterpret_cast<uintptr_t>(win));
    if (window != nullptr) return window;
  }
  return absl::InvalidArgumentError(
      absl::StrCat(name, win == nullptr ? " is NULL" : " is not a window of this communicator"));
}

absl::StatusOr<rcclStream_t> MakeStreamHandle(std::shared_ptr<HostStream> stream) {
  return streams.Make(std::move(stream), kStreamWords);
}

bool IsStreamHandle(rcclStream_t stream) { return streams.Has(stream); }

absl::StatusOr<std::shared_ptr<HostStream>> LookupStream(rcclStream_t stream) {
  return streams.Find(stream, kStreamWords);
}

void DropStreamHandle(rcclStream_t stream) { Streams::Drop(stream); }

}  // namespace rccl
