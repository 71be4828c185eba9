// The C functions of the collectives, their operators, sends and receives.

#include <cstring>

#include "api/arguments.h"
#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"

namespace {

using rccl::Collective;
using rccl::NumberOf;
using rccl::Submit;

ncclResult_t Submit(ncclComm_t comm, rccl::Arguments arguments, const ncclCollConfig_t* config) {
  arguments.config = config;
  return Submit(comm, arguments);
}

}  // namespace

ncclResult_t pncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                            ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                            rcclStream_t stream) {
  return Submit(comm, {Collective::kAllReduce, sendbuff, recvbuff, stream, NumberOf(datatype),
                       count, 0, NumberOf(op)});
}
RCCL_EXPORT(ncclAllReduce);

ncclResult_t pncclReduce(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                         rcclStream_t stream) {
  return Submit(comm, {Collective::kReduce, sendbuff, recvbuff, stream, NumberOf(datatype), count,
                       root, NumberOf(op)});
}
RCCL_EXPORT(ncclReduce);

ncclResult_t pncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                                ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                rcclStream_t stream) {
  return Submit(comm, {Collective::kReduceScatter, sendbuff, recvbuff, stream, NumberOf(datatype),
                       recvcount, 0, NumberOf(op)});
}
RCCL_EXPORT(ncclReduceScatter);

ncclResult_t pncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                            ncclDataType_t datatype, int root, ncclComm_t comm,
                            rcclStream_t stream) {
  return Submit(
      comm, {Collective::kBroadcast, sendbuff, recvbuff, stream, NumberOf(datatype), count, root});
}
RCCL_EXPORT(ncclBroadcast);

ncclResult_t pncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                            ncclDataType_t datatype, ncclComm_t comm, rcclStream_t stream) {
  return Submit(
      comm, {Collective::kAllGather, sendbuff, recvbuff, stream, NumberOf(datatype), sendcount});
}
RCCL_EXPORT(ncclAllGather);

ncclResult_t pncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclComm_t comm, rcclStream_t stream) {
  return Submit(comm,
                {Collective::kAllToAll, sendbuff, recvbuff, stream, NumberOf(datatype), count});
}
RCCL_EXPORT(ncclAlltoAll);

ncclResult_t pncclGather(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, rcclStream_t stream) {
  return Submit(comm,
                {Collective::kGather, sendbuff, recvbuff, stream, NumberOf(datatype), count, root});
}
RCCL_EXPORT(ncclGather);

ncclResult_t pncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, int root, ncclComm_t comm, rcclStream_t stream) {
  return Submit(
      comm, {Collective::kScatter, sendbuff, recvbuff, stream, NumberOf(datatype), count, root});
}
RCCL_EXPORT(ncclScatter);

ncclResult_t pncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root,
                        ncclComm_t comm, rcclStream_t stream) {
  rccl::Arguments arguments{Collective::kBroadcast, buff,  buff, stream,
                            NumberOf(datatype),     count, root};
  arguments.buffer_name = "buff";
  return Submit(comm, arguments);
}
RCCL_EXPORT(ncclBcast);

ncclResult_t pncclAlltoAllv(const void* sendbuff, const size_t sendcounts[], const size_t sdispls[],
                            void* recvbuff, const size_t recvcounts[], const size_t rdispls[],
                            ncclDataType_t datatype, ncclComm_t comm, rcclStream_t stream) {
  rccl::Arguments arguments{Collective::kAllToAllV, sendbuff, recvbuff, stream, NumberOf(datatype)};
  arguments.pairs = {sendcounts, sdispls, recvcounts, rdispls};
  return Submit(comm, arguments);
}
RCCL_EXPORT(ncclAlltoAllv);

// RCCL's older spellings.
RCCL_ALIAS(pncclAllToAll, pncclAlltoAll);
RCCL_ALIAS(ncclAllToAll, pncclAlltoAll);
RCCL_ALIAS(pncclAllToAllv, pncclAlltoAllv);
RCCL_ALIAS(ncclAllToAllv, pncclAlltoAllv);

ncclResult_t pncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                  ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                  rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kAllReduce, sendbuff, recvbuff, stream, NumberOf(datatype), count, 0,
                 NumberOf(op)},
                config);
}
RCCL_EXPORT(ncclAllReduceConfig);

ncclResult_t pncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                               ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                               rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kReduce, sendbuff, recvbuff, stream, NumberOf(datatype), count, root,
                 NumberOf(op)},
                config);
}
RCCL_EXPORT(ncclReduceConfig);

ncclResult_t pncclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount,
                                      ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                      rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kReduceScatter, sendbuff, recvbuff, stream, NumberOf(datatype),
                 recvcount, 0, NumberOf(op)},
                config);
}
RCCL_EXPORT(ncclReduceScatterConfig);

ncclResult_t pncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                  ncclDataType_t datatype, int root, ncclComm_t comm,
                                  rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(
      comm, {Collective::kBroadcast, sendbuff, recvbuff, stream, NumberOf(datatype), count, root},
      config);
}
RCCL_EXPORT(ncclBroadcastConfig);

ncclResult_t pncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount,
                                  ncclDataType_t datatype, ncclComm_t comm, rcclStream_t stream,
                                  const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kAllGather, sendbuff, recvbuff, stream, NumberOf(datatype), sendcount},
                config);
}
RCCL_EXPORT(ncclAllGatherConfig);

ncclResult_t pncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclComm_t comm, rcclStream_t stream,
                                 const ncclCollConfig_t* config) {
  return Submit(
      comm, {Collective::kAllToAll, sendbuff, recvbuff, stream, NumberOf(datatype), count}, config);
}
RCCL_EXPORT(ncclAlltoAllConfig);

ncclResult_t pncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kGather, sendbuff, recvbuff, stream, NumberOf(datatype), count, root},
                config);
}
RCCL_EXPORT(ncclGatherConfig);

ncclResult_t pncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                                ncclDataType_t datatype, int root, ncclComm_t comm,
                                rcclStream_t stream, const ncclCollConfig_t* config) {
  return Submit(comm,
                {Collective::kScatter, sendbuff, recvbuff, stream, NumberOf(datatype), count, root},
                config);
}
RCCL_EXPORT(ncclScatterConfig);

ncclResult_t pncclAllReduceWithBias(const void* sendbuff, void* recvbuff, size_t count,
                                    ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                    rcclStream_t stream, const void* acc) {
  rccl::Arguments arguments{Collective::kAllReduce, sendbuff, recvbuff, stream,
                            NumberOf(datatype),     count,    0,        NumberOf(op)};
  arguments.acc = acc;
  return Submit(comm, arguments);
}
RCCL_EXPORT(ncclAllReduceWithBias);

ncclResult_t pncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, rcclStream_t stream) {
  return rccl::SubmitMessage(rccl::kSend, const_cast<void*>(sendbuff), count, NumberOf(datatype),
                             peer, comm, stream);
}
RCCL_EXPORT(ncclSend);

ncclResult_t pncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                       ncclComm_t comm, rcclStream_t stream) {
  return rccl::SubmitMessage(rccl::kReceive, recvbuff, count, NumberOf(datatype), peer, comm,
                             stream);
}
RCCL_EXPORT(ncclRecv);

ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                       ncclScalarResidence_t residence, ncclComm_t comm) {
  return rccl::Serve("ncclRedOpCreatePreMulSum", [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto communicator, rccl::LookupReady(comm));
    RETURN_IF_ERROR(rccl::CheckNotNull(op, "op"));
    RETURN_IF_ERROR(rccl::CheckNotNull(scalar, "scalar"));
    ASSIGN_OR_RETURN(const rccl::DataType type,
                     rccl::CheckDataType(NumberOf(datatype), *communicator));
    rccl::Scalar factor;
    if (NumberOf(residence) == ncclScalarHostImmediate) {
      std::memcpy(&factor.bits, scalar, SizeBytes(type));
    } else if (NumberOf(residence) != ncclScalarDevice) {
      return rccl::BadArgument("residence is ", NumberOf(residence), "; it must be 0 or 1");
    } else if (!communicator->MayAccess(scalar)) {
      return rccl::BadArgument("scalar is not memory that the GPU can use");
    } else {
      factor.address = scalar;
    }
    *op = static_cast<ncclRedOp_t>(communicator->operators().Add({type, factor}));
    return absl::OkStatus();
  });
}
RCCL_EXPORT(ncclRedOpCreatePreMulSum);

ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return rccl::Serve("ncclRedOpDestroy", [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto communicator, rccl::LookupReady(comm));
    if (communicator->operators().Remove(NumberOf(op))) return absl::OkStatus();
    return rccl::BadArgument("op is ", NumberOf(op), ", which this communicator did not make");
  });
}
RCCL_EXPORT(ncclRedOpDestroy);
