// A communicator as a test knows it, and the waits and endings that apply to any.
#pragma once

#include <algorithm>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "rccl/rccl.h"
#include "tests/harness/report.h"

namespace rccl::test {

using Ranks = std::vector<int>;

struct Comm {
  ncclComm_t handle = nullptr;  // Null where the rank is no member, or has freed it.
  Ranks members;                // Their indices in the job, in the communicator's order.
  bool blocking = true;

  int size() const { return static_cast<int>(members.size()); }
  // size() for one that is no member.
  int RankOf(int index) const {
    return static_cast<int>(std::ranges::find(members, index) - members.begin());
  }
  bool Has(int index) const { return RankOf(index) < size(); }
};

inline ncclConfig_t Config(bool blocking) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking ? 1 : 0;
  return config;
}

inline ncclResult_t State(const Comm& comm, Where where = Where::current()) {
  ncclResult_t state = ncclInternalError;
  Require(ncclCommGetAsyncError(comm.handle, &state), where);
  return state;
}

// Polls until the state is not `passing`.
inline ncclResult_t StateAfter(ncclResult_t passing, const Comm& comm,
                               Where where = Where::current()) {
  for (;; absl::SleepFor(absl::Microseconds(200))) {
    if (const ncclResult_t state = State(comm, where); state != passing) return state;
  }
}

// The final result of a call on `comm` that has returned `returned`.
inline ncclResult_t Settle(const Comm& comm, ncclResult_t returned,
                           Where where = Where::current()) {
  if (comm.blocking || returned != ncclInProgress) return returned;
  return StateAfter(ncclInProgress, comm, where);
}

// Far more than the library's second, yet less than the default of RCCL_DESTROY_TIMEOUT.
inline constexpr absl::Duration kPromptly = absl::Seconds(4);

enum class Ending : uint8_t { kAbort, kRevoke, kDestroy };
inline constexpr Ending kEndings[] = {Ending::kAbort, Ending::kRevoke, Ending::kDestroy};

inline const char* Name(Ending ending) {
  return ending == Ending::kAbort ? "abort" : ending == Ending::kRevoke ? "revoke" : "destroy";
}

// One call, which any thread may make, and which the rank's own then judges.
struct EndingCall {
  void Make(ncclComm_t handle) {
    const absl::Time start = absl::Now();
    result = ending == Ending::kAbort    ? ncclCommAbort(handle)
             : ending == Ending::kRevoke ? ncclCommRevoke(handle, NCCL_REVOKE_DEFAULT)
                                         : ncclCommDestroy(handle);
    took = absl::Now() - start;
  }

  // Forgets the handle if the call has freed it.
  void Judge(Comm& comm, Where where = Where::current()) const {
    Expect(took < kPromptly, "the call returns promptly, not after " + absl::FormatDuration(took),
           where);
    Require(ending == Ending::kRevoke ? Settle(comm, result, where) : result, where);
    if (ending != Ending::kRevoke) comm.handle = nullptr;
  }

  Ending ending;
  ncclResult_t result = ncclInternalError;
  absl::Duration took = {};
};

// Does nothing without a handle. The other thread has never chosen a device.
inline void End(Comm& comm, Ending ending, bool from_other_thread = false,
                Where where = Where::current()) {
  if (comm.handle == nullptr) return;
  EndingCall call = {ending};
  if (from_other_thread) {
    std::thread([&] { call.Make(comm.handle); }).join();
  } else {
    call.Make(comm.handle);
  }
  call.Judge(comm, where);
}

inline void Destroy(Comm& comm, Where where = Where::current()) {
  End(comm, Ending::kDestroy, false, where);
}

}  // namespace rccl::test
