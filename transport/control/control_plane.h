// Rendezvous, and the links over which all teams of a process talk.
#pragma once

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "base/cancellation.h"
#include "transport/control/link_options.h"
#include "transport/control/team.h"

namespace rccl {

// One thread and one set of listeners, shared by every team of a process. Thread-safe; while
// nothing happens it only exchanges pulses. It must outlive its teams. A process may hold several
// (tests do).
class ControlPlane {
 public:
  // `interfaces` is NCCL_SOCKET_IFNAME.
  static absl::StatusOr<std::unique_ptr<ControlPlane>> Start(std::string_view interfaces);
  static absl::StatusOr<std::unique_ptr<ControlPlane>> Start(std::string_view interfaces,
                                                             const LinkOptions& options);

  // An id whose rank 0 will listen at `comm_id` (NCCL_COMM_ID) for ranks with the same `token`
  // (RCCL_JOB_TOKEN). Each process may make its own, and it serves one team after another. It may
  // wait for the resolver. A bad form or an unknown name is kInvalidArgument.
  static absl::StatusOr<UniqueId> MakeIdAt(std::string_view comm_id, std::string_view token);
  // Whether `id` came from MakeIdAt.
  static bool IsReusable(const UniqueId& id);

  virtual ~ControlPlane() = default;

  // Opens a rendezvous in this process, which need not become a rank.
  virtual absl::StatusOr<UniqueId> MakeId() = 0;
  // Closes the rendezvous of an id that no rank will use, if it was made here. An id that is
  // garbage is kInvalidArgument.
  virtual absl::Status DiscardId(const UniqueId& id) = 0;
  // Whether an id made here still waits for its ranks, or has not yet answered them all.
  virtual bool HasOpenRendezvous() const = 0;

  // Waits until `size` ranks have joined with `id`. Every rank learns every `card`. An id that is
  // garbage is kInvalidArgument; ranks that claim one number or disagree on the size get
  // kFailedPrecondition, all of them; at the deadline the error lists the missing ranks.
  virtual absl::StatusOr<std::unique_ptr<Team>> Join(const UniqueId& id, int rank, int size,
                                                     std::string_view card,
                                                     const WaitLimit& limit) = 0;
};

}  // namespace rccl
