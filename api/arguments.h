// Checks the arguments of collectives, sends and receives, and submits them as a Call.
#pragma once

#include <cstddef>
#include <optional>

#include "absl/status/statusor.h"
#include "collectives/call/call.h"
#include "collectives/communicator/communicator.h"
#include "rccl/rccl.h"

namespace rccl {

// As the C function got them. Those that it lacks keep their defaults.
struct Arguments {
  Collective collective;
  const void* sendbuff;
  void* recvbuff;
  void* stream;
  int datatype;
  size_t count = 0;
  int root = 0;  // Or the peer.
  int op = 0;
  PairCounts pairs = {};
  const char* buffer_name = nullptr;  // If the function takes one buffer for both.
  std::optional<const void*> acc = {};
  const ncclCollConfig_t* config = nullptr;
};

absl::StatusOr<DataType> CheckDataType(int datatype, const Communicator& communicator);

absl::Status CheckStream(void* stream, const Communicator& communicator);

// Hands a checked call to the thread's group.
absl::Status SubmitCall(std::shared_ptr<Communicator>&& communicator, Call& call);

// Checks a call first. An error then names the argument as the header does.
ncclResult_t Submit(ncclComm_t comm, const Arguments& arguments);
// The same for a send or a receive.
ncclResult_t SubmitMessage(Direction direction, void* buffer, size_t count, int datatype, int peer,
                           ncclComm_t comm, void* stream);

}  // namespace rccl
