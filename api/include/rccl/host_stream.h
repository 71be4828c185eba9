/* Streams for ranks that run on the CPU. This library's own extension.
 *
 * A CPU rank's call on a host stream returns at once, and the stream's thread does the work, in the
 * order of the calls. Its buffers belong to the library until then. One communicator's calls keep
 * their order across streams, the NULL stream included. GPU ranks take no host streams. */
#ifndef RCCL_HOST_STREAM_H_
#define RCCL_HOST_STREAM_H_

#include "rccl.h"

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

ncclResult_t rcclHostStreamCreate(rcclStream_t* stream);

/* Returns at once. Work that is on the stream still gets done. NULL is allowed. */
ncclResult_t rcclHostStreamDestroy(rcclStream_t stream);

/* Waits for the work that is on the stream. Returns the first failure since the last call that
 * reported one. Work that this rank's own revoke or abort stopped is no failure, nor is work that a
 * peer's revoke released: ncclCommGetAsyncError tells of that. */
ncclResult_t rcclHostStreamSynchronize(rcclStream_t stream);

/* The same if the stream has no work left, else ncclInProgress. */
ncclResult_t rcclHostStreamQuery(rcclStream_t stream);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
} /* extern "C" */
#endif

#endif /* RCCL_HOST_STREAM_H_ */
