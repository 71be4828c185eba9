// The C functions that allocate and register buffers, and suspend a communicator's own.

#include <bit>
#include <cstdint>
#include <span>

#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"
#include "collectives/communicator/join_request.h"
#include "memmgr/user_memory.h"

namespace rccl {
namespace {

using Result = absl::StatusOr<Completion>;

constexpr int kWindowFlags =
    NCCL_WIN_COLL_SYMMETRIC | NCCL_WIN_STRICT_ORDERING | NCCL_WIN_GIN_ONLY | NCCL_WIN_CFT_COUNTED;

absl::Status CheckSize(size_t size) {
  if (size <= kMaxBufferBytes) return absl::OkStatus();
  return BadArgument("size is ", size, ", past the limit of 2^48 bytes in a buffer");
}

// A registration may be in the group that makes its communicator.
absl::StatusOr<std::shared_ptr<Communicator>> LookupForRegistration(ncclComm_t comm) {
  ASSIGN_OR_RETURN(auto communicator, Lookup(comm));
  if (!ThisGroup().Makes(*communicator)) RETURN_IF_ERROR(communicator->CheckReady());
  return communicator;
}

absl::Status Allocate(void** ptr, size_t size) {
  RETURN_IF_ERROR(CheckNotNull(ptr, "ptr"));
  *ptr = nullptr;
  if (size == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(const JoinRequest request, JoinRequest::ForDevice(std::nullopt));
  ASSIGN_OR_RETURN(*ptr, AllocateUserMemory(request.driver, size, request.settings.virtual_memory));
  return absl::OkStatus();
}

absl::Status Register(ncclComm_t comm, void* buff, size_t size, void** handle) {
  ASSIGN_OR_RETURN(const auto communicator, LookupForRegistration(comm));
  RETURN_IF_ERROR(CheckNotNull(handle, "handle"));
  *handle = nullptr;
  if (size == 0) return absl::OkStatus();
  RETURN_IF_ERROR(CheckNotNull(buff, "buff"));
  RETURN_IF_ERROR(CheckSize(size));
  *handle =
      std::bit_cast<void*>(communicator->Register({static_cast<const std::byte*>(buff), size}));
  return absl::OkStatus();
}

absl::Status Deregister(ncclComm_t comm, void* handle) {
  ASSIGN_OR_RETURN(const auto communicator, Lookup(comm));
  if (handle == nullptr || communicator->Deregister(reinterpret_cast<uintptr_t>(handle))) {
    return absl::OkStatus();
  }
  return absl::FailedPreconditionError("handle is not registered with this communicator");
}

Result RegisterWindow(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win, int flags) {
  RETURN_IF_ERROR(CheckNotNull(win, "win"));
  *win = nullptr;
  ASSIGN_OR_RETURN(auto communicator, LookupForRegistration(comm));
  RETURN_IF_ERROR(CheckNotNull(buff, "buff"));
  if (size == 0) return BadArgument("size is 0, but a window cannot be empty");
  RETURN_IF_ERROR(CheckSize(size));
  if ((flags & ~kWindowFlags) != 0) {
    return BadArgument("winFlags is ", flags, ", which has a bit that is no NCCL_WIN_ flag");
  }
  const auto open = [=](Communicator& ready) -> absl::Status {
    ASSIGN_OR_RETURN(const uintptr_t handle,
                     ready.OpenWindow({static_cast<std::byte*>(buff), size},
                                      (flags & NCCL_WIN_COLL_SYMMETRIC) != 0));
    *win = std::bit_cast<ncclWindow_t>(handle);
    return absl::OkStatus();
  };
  return ThisGroup().Attend({std::move(communicator), open});
}

Result DeregisterWindow(ncclComm_t comm, ncclWindow_t win) {
  ASSIGN_OR_RETURN(auto communicator, Lookup(comm));
  if (win == nullptr) return Completion::kDone;
  RETURN_IF_ERROR(LookupWindow(*communicator, win, "win").status());
  // Puts that a group holds have addresses in the window.
  return ThisGroup().AfterCalls([communicator = std::move(communicator), win]() -> Result {
    communicator->engine().wiring().windows->Close(reinterpret_cast<uintptr_t>(win));
    return Completion::kDone;
  });
}

absl::Status GetUserPointer(ncclComm_t comm, ncclWindow_t win, void** out) {
  ASSIGN_OR_RETURN(const auto communicator, Lookup(comm));
  RETURN_IF_ERROR(CheckNotNull(out, "outUserPtr"));
  ASSIGN_OR_RETURN(const auto window, LookupWindow(*communicator, win, "win"));
  *out = window->parts[window->self].data;
  return absl::OkStatus();
}

Result Attend(ncclComm_t comm, absl::Status (Communicator::*errand)()) {
  ASSIGN_OR_RETURN(auto communicator, LookupReady(comm));
  return ThisGroup().Attend({std::move(communicator), errand});
}

absl::Status GetStatistic(ncclComm_t comm, int stat, uint64_t* value) {
  ASSIGN_OR_RETURN(const auto communicator, LookupReady(comm));
  RETURN_IF_ERROR(CheckNotNull(value, "value"));
  const Totals::ByLifetime own = communicator->engine().ledger().totals().own;
  switch (stat) {
    case ncclStatGpuMemSuspend:
      *value = own.releasable_bytes();
      break;
    case ncclStatGpuMemSuspended:
      *value = communicator->suspended() ? 1 : 0;
      break;
    case ncclStatGpuMemPersist:
      *value = own.persistent_bytes;
      break;
    case ncclStatGpuMemTotal:
      *value = own.all_bytes();
      break;
    default:
      return BadArgument("stat is ", stat, "; it must be from 0 to 3");
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace rccl

using rccl::Communicator;
using rccl::Serve;

ncclResult_t pncclMemAlloc(void** ptr, size_t size) {
  return Serve("ncclMemAlloc", [&] { return rccl::Allocate(ptr, size); });
}
RCCL_EXPORT(ncclMemAlloc);

ncclResult_t pncclMemFree(void* ptr) {
  if (ptr == nullptr) return ncclSuccess;
  return Serve("ncclMemFree", [&] { return rccl::FreeUserMemory(ptr); });
}
RCCL_EXPORT(ncclMemFree);

ncclResult_t pncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  return Serve("ncclCommRegister", [&] { return rccl::Register(comm, buff, size, handle); });
}
RCCL_EXPORT(ncclCommRegister);

ncclResult_t pncclCommDeregister(ncclComm_t comm, void* handle) {
  return Serve("ncclCommDeregister", [&] { return rccl::Deregister(comm, handle); });
}
RCCL_EXPORT(ncclCommDeregister);

ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                     int winFlags) {
  return Serve("ncclCommWindowRegister",
               [&] { return rccl::RegisterWindow(comm, buff, size, win, winFlags); });
}
RCCL_EXPORT(ncclCommWindowRegister);

ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win) {
  return Serve("ncclCommWindowDeregister", [&] { return rccl::DeregisterWindow(comm, win); });
}
RCCL_EXPORT(ncclCommWindowDeregister);

ncclResult_t pncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr) {
  return Serve("ncclWinGetUserPtr", [&] { return rccl::GetUserPointer(comm, win, outUserPtr); });
}
RCCL_EXPORT(ncclWinGetUserPtr);

ncclResult_t pncclCommSuspend(ncclComm_t comm, int flags) {
  return Serve("ncclCommSuspend", [&]() -> rccl::Result {
    if (flags != NCCL_SUSPEND_MEM) {
      return rccl::BadArgument("flags is ", flags, "; it must be NCCL_SUSPEND_MEM, 1");
    }
    return rccl::Attend(comm, &Communicator::Suspend);
  });
}
RCCL_EXPORT(ncclCommSuspend);

ncclResult_t pncclCommResume(ncclComm_t comm) {
  return Serve("ncclCommResume", [&] { return rccl::Attend(comm, &Communicator::Resume); });
}
RCCL_EXPORT(ncclCommResume);

ncclResult_t pncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  return Serve("ncclCommMemStats",
               [&] { return rccl::GetStatistic(comm, rccl::NumberOf(stat), value); });
}
RCCL_EXPORT(ncclCommMemStats);
