#include "collectives/communicator/errands.h"

#include <algorithm>
#include <new>

#include "absl/synchronization/notification.h"
#include "base/status.h"
#include "base/thread.h"

namespace rccl {
namespace {

absl::Status RunThoseOf(Communicator& communicator, std::vector<Errand>& errands) try {
  RETURN_IF_ERROR(communicator.AwaitReady());
  for (Errand& errand : errands) {
    if (errand.communicator.get() == &communicator) RETURN_IF_ERROR(errand.run(communicator));
  }
  return absl::OkStatus();
} catch (const std::bad_alloc&) {
  return absl::ResourceExhaustedError("no memory");
}

}  // namespace

absl::Status RunErrands(std::vector<Errand> errands) {
  std::vector<Communicator*> communicators;
  for (const Errand& errand : errands) {
    if (std::ranges::count(communicators, errand.communicator.get()) == 0) {
      communicators.push_back(errand.communicator.get());
    }
  }
  std::vector<absl::Status> results(communicators.size());
  // They wait for each other, so none begins unless all can.
  absl::Status status;
  absl::Notification go;
  std::vector<Thread> threads;
  threads.reserve(communicators.size());
  for (size_t i = 1; i < communicators.size() && status.ok(); ++i) {
    absl::StatusOr<Thread> thread = Thread::Start("rccl-errand", [&, i] {
      go.WaitForNotification();
      if (status.ok()) results[i] = RunThoseOf(*communicators[i], errands);
    });
    status = thread.status();
    if (thread.ok()) threads.push_back(*std::move(thread));
  }
  go.Notify();
  if (status.ok()) results[0] = RunThoseOf(*communicators[0], errands);
  threads.clear();
  for (const absl::Status& result : results) status.Update(result);
  return status;
}

}  // namespace rccl
