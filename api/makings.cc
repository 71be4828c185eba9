// The C functions that make communicators.

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>
#include <span>
#include <vector>

#include "api/config.h"
#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"
#include "collectives/communicator/join_request.h"
#include "collectives/communicator/making.h"

namespace rccl {
namespace {

using Result = absl::StatusOr<Completion>;

// Another thread may be watching the handle, to abort the communicator.
void Publish(ncclComm_t* place, ncclComm_t handle) {
  std::atomic_ref(*place).store(handle, std::memory_order_release);
}

// A failure leaves NULL there, or `parent` if the caller keeps that in the same variable.
absl::Status Clear(ncclComm_t* place, const char* name, ncclComm_t parent = nullptr) {
  RETURN_IF_ERROR(CheckNotNull(place, name));
  if (parent == nullptr || *place != parent) Publish(place, nullptr);
  return absl::OkStatus();
}

Result MakeInto(ncclComm_t* place, Making making) {
  ASSIGN_OR_RETURN(ncclComm_t handle, MakeHandle(making.child));
  ncclComm_t before = *place;
  Publish(place, handle);
  making.retract = [place, handle, before] {
    Publish(place, before);
    DropHandle(handle);
  };
  return ThisGroup().Make(std::move(making));
}

absl::StatusOr<Making::Config> ReadChildConfig(const ncclConfig_t* config) {
  if (config == nullptr) return std::nullopt;
  return ReadConfig(config);
}

absl::Status MakeId(ncclUniqueId* id, absl::StatusOr<UniqueId> (*make)()) {
  RETURN_IF_ERROR(CheckNotNull(id, "uniqueId"));
  ASSIGN_OR_RETURN(const UniqueId made, make());
  *id = std::bit_cast<ncclUniqueId>(made);
  return absl::OkStatus();
}

Result InitRank(ncclComm_t* comm, int nranks, int rank, int id_count, const ncclUniqueId* ids,
                const ncclConfig_t* config) {
  RETURN_IF_ERROR(Clear(comm, "comm"));
  if (nranks < 1) return BadArgument("nranks is ", nranks, "; it must be at least 1");
  if (nranks > kMaxTeamSize) {
    return BadArgument("nranks is ", nranks, "; the limit is ", kMaxTeamSize);
  }
  if (rank < 0 || rank >= nranks) {
    return BadArgument("rank is ", rank, "; it must be from 0 to ", nranks - 1);
  }
  if (id_count < 1 || id_count > nranks) {
    return BadArgument("nId is ", id_count, "; it must be from 1 to ", nranks);
  }
  RETURN_IF_ERROR(CheckNotNull(ids, "commIds"));
  ASSIGN_OR_RETURN(const CommunicatorConfig options, ReadConfig(config));
  ASSIGN_OR_RETURN(JoinRequest request, JoinRequest::ForDevice(std::nullopt));
  request.config = options;
  std::vector<UniqueId> own_ids(id_count);
  std::ranges::transform(std::span(ids, id_count), own_ids.begin(),
                         [](const ncclUniqueId& id) { return std::bit_cast<UniqueId>(id); });
  return MakeInto(comm, Making::Init(std::move(request), std::move(own_ids), rank, nranks));
}

Result InitAll(ncclComm_t* comms, int ndev, const int* devlist) {
  RETURN_IF_ERROR(CheckNotNull(comms, "comms"));
  if (ndev < 1 || ndev > kMaxLocalRanks) {
    return BadArgument("ndev is ", ndev, "; it must be from 1 to ", kMaxLocalRanks);
  }
  std::fill_n(comms, ndev, nullptr);
  std::vector<JoinRequest> requests;
  for (int rank = 0; rank < ndev; ++rank) {
    absl::StatusOr<JoinRequest> request = JoinRequest::ForDevice(devlist ? devlist[rank] : rank);
    RETURN_IF_ERROR(WithContext(request.status(), devlist ? absl::StrCat("devlist[", rank, "]")
                                                          : absl::StrCat("ndev is ", ndev)));
    requests.push_back(*std::move(request));
  }
  ASSIGN_OR_RETURN(const UniqueId id, MakeUniqueId());
  ThisGroup().Start();
  for (int rank = 0; rank < ndev; ++rank) {
    ThisGroup().Fail(
        MakeInto(comms + rank, Making::Init(std::move(requests[rank]), {id}, rank, ndev)).status());
  }
  return ThisGroup().End();
}

Result Split(ncclComm_t comm, int color, int key, ncclComm_t* newcomm, const ncclConfig_t* config) {
  RETURN_IF_ERROR(Clear(newcomm, "newcomm", comm));
  ASSIGN_OR_RETURN(const auto parent, LookupReady(comm));
  ASSIGN_OR_RETURN(const Making::Config options, ReadChildConfig(config));
  if (color == NCCL_SPLIT_NOCOLOR) {
    Publish(newcomm, nullptr);
    return ThisGroup().Make(Making::Split(parent, options, std::nullopt, key));
  }
  return MakeInto(newcomm, Making::Split(parent, options, color, key));
}

Result Shrink(ncclComm_t comm, const int* excluded, int count, ncclComm_t* newcomm,
              const ncclConfig_t* config, int flags) {
  RETURN_IF_ERROR(Clear(newcomm, "newcomm", comm));
  ASSIGN_OR_RETURN(const auto parent, LookupReady(comm));
  RETURN_IF_ERROR(CheckNotNull(excluded, "excludeRanksList"));
  if (count < 1) return BadArgument("excludeRanksCount is ", count, "; it must be at least 1");
  if (flags != NCCL_SHRINK_DEFAULT && flags != NCCL_SHRINK_ABORT) {
    return BadArgument("shrinkFlags is ", flags, "; it must be 0 or 1");
  }
  ASSIGN_OR_RETURN(const Making::Config options, ReadChildConfig(config));
  std::vector<bool> goes(parent->size());
  for (const int rank : std::span(excluded, count)) {
    if (rank < 0 || rank >= parent->size()) {
      return BadArgument("excludeRanksList has ", rank, "; ranks are from 0 to ",
                         parent->size() - 1);
    }
    if (rank == parent->rank()) {
      return BadArgument("excludeRanksList has the caller, rank ", rank, "; only the others call");
    }
    goes[rank] = true;
  }
  std::vector<int> survivors;
  for (int rank = 0; rank < parent->size(); ++rank) {
    if (!goes[rank]) survivors.push_back(rank);
  }
  return MakeInto(
      newcomm, Making::Shrink(parent, options, std::move(survivors), flags == NCCL_SHRINK_ABORT));
}

Result Grow(ncclComm_t comm, int nranks, const ncclUniqueId* id, int rank, ncclComm_t* newcomm,
            const ncclConfig_t* config) {
  RETURN_IF_ERROR(Clear(newcomm, "newcomm", comm));
  if (comm == nullptr) {
    RETURN_IF_ERROR(CheckNotNull(id, "a newcomer's uniqueId"));
    if (rank < 1) {
      return BadArgument("rank is ", rank, ", but a newcomer's follows those of the members");
    }
    return InitRank(newcomm, nranks, rank, 1, id, config);
  }
  ASSIGN_OR_RETURN(const auto parent, LookupReady(comm));
  if (nranks <= parent->size() || nranks > kMaxTeamSize) {
    return BadArgument("nRanks is ", nranks, "; it must be from ", parent->size() + 1, " to ",
                       kMaxTeamSize);
  }
  if (rank != -1) {
    return BadArgument("rank is ", rank, ", but a member passes -1 and keeps its own");
  }
  ASSIGN_OR_RETURN(const Making::Config options, ReadChildConfig(config));
  return MakeInto(newcomm, Making::Grow(parent, options,
                                        id == nullptr ? std::nullopt
                                                      : std::optional(std::bit_cast<UniqueId>(*id)),
                                        nranks));
}

// A failure to make a communicator is logged whatever NCCL_DEBUG says.
template <typename Body>
ncclResult_t ServeAloud(const char* function, const Body& body) {
  return Serve(function, body, LogLevel::kError);
}

}  // namespace
}  // namespace rccl

using rccl::InitRank;
using rccl::ServeAloud;

ncclResult_t pncclGetUniqueId(ncclUniqueId* uniqueId) {
  return ServeAloud("ncclGetUniqueId", [&] { return rccl::MakeId(uniqueId, rccl::MakeIdForJob); });
}
RCCL_EXPORT(ncclGetUniqueId);

ncclResult_t pncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId) {
  return ServeAloud("ncclCommGetUniqueId", [&]() -> absl::Status {
    RETURN_IF_ERROR(rccl::LookupReady(comm).status());
    return rccl::MakeId(uniqueId, rccl::MakeUniqueId);
  });
}
RCCL_EXPORT(ncclCommGetUniqueId);

ncclResult_t pncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank) {
  return ServeAloud("ncclCommInitRank",
                    [&] { return InitRank(comm, nranks, rank, 1, &commId, nullptr); });
}
RCCL_EXPORT(ncclCommInitRank);

ncclResult_t pncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                     ncclConfig_t* config) {
  return ServeAloud("ncclCommInitRankConfig",
                    [&] { return InitRank(comm, nranks, rank, 1, &commId, config); });
}
RCCL_EXPORT(ncclCommInitRankConfig);

ncclResult_t pncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                       ncclUniqueId* commIds, ncclConfig_t* config) {
  return ServeAloud("ncclCommInitRankScalable",
                    [&] { return InitRank(newcomm, nranks, myrank, nId, commIds, config); });
}
RCCL_EXPORT(ncclCommInitRankScalable);

ncclResult_t pncclCommInitAll(ncclComm_t* comms, int ndev, const int* devlist) {
  return ServeAloud("ncclCommInitAll", [&] { return rccl::InitAll(comms, ndev, devlist); });
}
RCCL_EXPORT(ncclCommInitAll);

ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                            ncclConfig_t* config) {
  return ServeAloud("ncclCommSplit",
                    [&] { return rccl::Split(comm, color, key, newcomm, config); });
}
RCCL_EXPORT(ncclCommSplit);

ncclResult_t pncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                             ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags) {
  return ServeAloud("ncclCommShrink", [&] {
    return rccl::Shrink(comm, excludeRanksList, excludeRanksCount, newcomm, config, shrinkFlags);
  });
}
RCCL_EXPORT(ncclCommShrink);

ncclResult_t pncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank,
                           ncclComm_t* newcomm, ncclConfig_t* config) {
  return ServeAloud("ncclCommGrow",
                    [&] { return rccl::Grow(comm, nRanks, uniqueId, rank, newcomm, config); });
}
RCCL_EXPORT(ncclCommGrow);
