#include "api/arguments.h"

#include <atomic>

#include "api/config.h"
#include "api/handles.h"
#include "api/results.h"
#include "base/status.h"

namespace rccl {
namespace {

absl::Status SetOperator(int op, Communicator& communicator, Call& call) {
  if (op >= 0 && op < ncclNumOps) {
    call.op = static_cast<ReduceOp>(op);
    return absl::OkStatus();
  }
  const std::optional<Operators::PreMulSum> made = communicator.operators().Find(op);
  if (!made) return BadArgument("op is ", op, ", which is no operator of this communicator");
  if (made->type != call.type) {
    return BadArgument("op was made for ", Name(made->type), ", but datatype is ", Name(call.type));
  }
  call.op = ReduceOp::kPreMulSum;
  call.scalar = made->scalar;
  return absl::OkStatus();
}

absl::Status CheckBuffer(const void* buffer, const char* name, const Call& call,
                         const Communicator& communicator) {
  RETURN_IF_ERROR(CheckNotNull(buffer, name));
  if (Reduces(call.collective) &&
      (reinterpret_cast<uintptr_t>(buffer) & (SizeBytes(call.type) - 1)) != 0) {
    return BadArgument(name, " is not aligned for ", Name(call.type));
  }
  if (!communicator.MayAccess(buffer)) {
    return BadArgument(name, " is not memory that the GPU can use");
  }
  return absl::OkStatus();
}

// Returns whether any block is not empty.
absl::StatusOr<bool> CheckBlocks(const size_t* counts, const char* counts_name,
                                 const size_t* offsets, const char* offsets_name, DataType type,
                                 int ranks) {
  RETURN_IF_ERROR(CheckNotNull(counts, counts_name));
  RETURN_IF_ERROR(CheckNotNull(offsets, offsets_name));
  const uint64_t most = kMaxBufferBytes / SizeBytes(type);
  bool any = false;
  for (int rank = 0; rank < ranks; ++rank) {
    if (counts[rank] == 0) continue;
    any = true;
    if (counts[rank] > most || offsets[rank] > most - counts[rank]) {
      return BadArgument(counts_name, "[", rank, "] and ", offsets_name, "[", rank,
                         "] reach past the limit of 2^48 bytes");
    }
  }
  return any;
}

// Benchmarks time such calls and ignore their results, so this is no error.
void WarnOfOverlap(const PairCounts& pairs, int ranks) {
  static std::atomic_flag said;
  for (int in = 0; in < ranks && !said.test(); ++in) {
    for (int out = 0; out < ranks; ++out) {
      const size_t from = pairs.send_offsets[in];
      const size_t to = pairs.receive_offsets[out];
      const size_t sent = pairs.send_counts[in];
      const size_t received = pairs.receive_counts[out];
      const bool overlap = sent > 0 && received > 0 && from < to + received && to < from + sent;
      if (!overlap || (in == out && from == to && sent == received) || said.test_and_set()) {
        continue;
      }
      Log(LogLevel::kError,
          absl::StrCat("ncclAlltoAllv: the result is undefined, since the block sent to rank ", in,
                       " overlaps the one received from rank ", out,
                       "; in place, each rank's two blocks must be the same"));
    }
  }
}

absl::Status CheckPairs(const Call& call, const Communicator& communicator) {
  const PairCounts& pairs = call.pairs;
  const int ranks = communicator.size();
  const int self = communicator.rank();
  ASSIGN_OR_RETURN(const bool sends, CheckBlocks(pairs.send_counts, "sendcounts",
                                                 pairs.send_offsets, "sdispls", call.type, ranks));
  ASSIGN_OR_RETURN(const bool receives,
                   CheckBlocks(pairs.receive_counts, "recvcounts", pairs.receive_offsets, "rdispls",
                               call.type, ranks));
  if (pairs.send_counts[self] != pairs.receive_counts[self]) {
    return BadArgument("sendcounts[", self, "] is ", pairs.send_counts[self], " but recvcounts[",
                       self, "] is ", pairs.receive_counts[self],
                       "; they are this rank's block to itself");
  }
  if (sends) RETURN_IF_ERROR(CheckBuffer(call.input, "sendbuff", call, communicator));
  if (receives) RETURN_IF_ERROR(CheckBuffer(call.output, "recvbuff", call, communicator));
  if (call.input == call.output) WarnOfOverlap(pairs, ranks);
  return absl::OkStatus();
}

absl::Status SetBias(const void* acc, Call& call, const Communicator& communicator) {
  RETURN_IF_ERROR(CheckBuffer(acc, "acc", call, communicator));
  const auto bias = reinterpret_cast<uintptr_t>(acc);
  const auto output = reinterpret_cast<uintptr_t>(call.output);
  if (bias < output + call.size_bytes() && output < bias + call.size_bytes()) {
    return BadArgument("acc overlaps recvbuff, which is written before acc is read");
  }
  call.bias = static_cast<const std::byte*>(acc);
  return absl::OkStatus();
}

absl::Status CompleteCall(const Arguments& arguments, Communicator& communicator, Call& call) {
  const Collective collective = arguments.collective;
  const int ranks = communicator.size();
  ASSIGN_OR_RETURN(call.type, CheckDataType(arguments.datatype, communicator));
  RETURN_IF_ERROR(SetOperator(arguments.op, communicator, call));
  if (call.root < 0 || call.root >= ranks) {
    return BadArgument(IsMessage(collective) ? "peer" : "root", " is ", call.root,
                       "; it must be from 0 to ", ranks - 1);
  }
  const JoinRequest& request = communicator.request();
  int policy = request.config.cta_policy;
  if (arguments.config != nullptr) RETURN_IF_ERROR(ReadCollConfig(arguments.config, call, policy));
  call.prefers_copy_engines =
      (request.settings.cta_policy.value_or(policy) & NCCL_CTA_POLICY_ZERO) != 0;
  RETURN_IF_ERROR(CheckStream(call.stream, communicator));
  if (communicator.engine().gpu() == nullptr) {
    if (call.launch_event != nullptr) {
      return BadArgument("config->launchCompletionEvent is set, but this rank runs on the CPU");
    }
    call.max_blocks = 0;
  }
  if (arguments.acc) RETURN_IF_ERROR(CheckNotNull(*arguments.acc, "acc"));
  if (collective == Collective::kAllToAllV) return CheckPairs(call, communicator);
  if (call.count == 0) return absl::OkStatus();

  const bool blocks = InputHasBlocks(collective) || OutputHasBlocks(collective);
  if (uint64_t bytes = 0;
      __builtin_mul_overflow(call.count, uint64_t{SizeBytes(call.type)} * (blocks ? ranks : 1),
                             &bytes) ||
      bytes > kMaxBufferBytes) {
    return BadArgument(collective == Collective::kAllGather       ? "sendcount"
                       : collective == Collective::kReduceScatter ? "recvcount"
                                                                  : "count",
                       " is ", call.count, ", past the limit of 2^48 bytes in a buffer");
  }
  if (arguments.buffer_name != nullptr) {
    return CheckBuffer(call.output, arguments.buffer_name, call, communicator);
  }
  const bool is_root = communicator.rank() == call.root;
  if (is_root || !FromRoot(collective)) {
    RETURN_IF_ERROR(CheckBuffer(call.input, "sendbuff", call, communicator));
  }
  if (is_root || !ToRoot(collective)) {
    RETURN_IF_ERROR(CheckBuffer(call.output, "recvbuff", call, communicator));
  }
  return arguments.acc ? SetBias(*arguments.acc, call, communicator) : absl::OkStatus();
}

absl::Status CheckAndSubmit(std::shared_ptr<Communicator>&& communicator,
                            const Arguments& arguments) {
  Call call = {.collective = arguments.collective,
               .root = arguments.root,
               .input = static_cast<const std::byte*>(arguments.sendbuff),
               .output = static_cast<std::byte*>(arguments.recvbuff),
               .count = arguments.count,
               .pairs = arguments.pairs,
               .stream = arguments.stream};
  RETURN_IF_ERROR(CompleteCall(arguments, *communicator, call));
  return SubmitCall(std::move(communicator), call);
}

bool IsDataType(int datatype) { return datatype >= 0 && datatype < ncclNumTypes; }

}  // namespace

absl::StatusOr<DataType> CheckDataType(int datatype, const Communicator& communicator) {
  if (!IsDataType(datatype)) {
    return BadArgument("datatype is ", datatype, "; it must be from 0 to ", ncclNumTypes - 1);
  }
  return communicator.DeviceType(static_cast<DataType>(datatype));
}

absl::Status CheckStream(void* stream, const Communicator& communicator) {
  if (communicator.engine().gpu() != nullptr) {
    if (IsStreamHandle(stream)) {
      return BadArgument("stream is a host stream, but this rank runs on a GPU");
    }
  } else if (stream != nullptr && !IsStreamHandle(stream)) {
    return BadArgument("stream is not NULL or a host stream, but this rank runs on the CPU");
  }
  return absl::OkStatus();
}

absl::Status SubmitCall(std::shared_ptr<Communicator>&& communicator, Call& call) {
  std::shared_ptr<HostStream> stream;
  if (call.stream != nullptr && IsStreamHandle(call.stream)) {
    ASSIGN_OR_RETURN(stream, LookupStream(call.stream));
  }
  return ThisGroup().Submit(std::move(communicator), call, std::move(stream));
}

ncclResult_t Submit(ncclComm_t comm, const Arguments& arguments) {
  return Serve(Name(arguments.collective), [&]() -> absl::Status {
    ASSIGN_OR_RETURN(auto communicator, LookupReady(comm));
    return CheckAndSubmit(std::move(communicator), arguments);
  });
}

ncclResult_t SubmitMessage(Direction direction, void* buffer, size_t count, int datatype, int peer,
                           ncclComm_t comm, void* stream) {
  const bool sends = direction == kSend;
  const Collective call = sends ? Collective::kSendTo : Collective::kReceiveFrom;
  return Serve(Name(call), [&]() -> absl::Status {
    // The group checks the rest of a short one. Whatever is amiss is reported the long way.
    const bool plain =
        stream == nullptr && buffer != nullptr && IsDataType(datatype) && count <= kMaxBufferBytes;
    const ShortMessage message{static_cast<std::byte*>(buffer),
                               plain ? count * SizeBytes(static_cast<DataType>(datatype)) : 0, peer,
                               direction};
    Group& group = ThisGroup();
    if (plain && group.exchanger() != nullptr && IsHandleOf(comm, *group.exchanger()) &&
        group.ExtendExchange(message)) {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(auto communicator, LookupReady(comm));
    if (plain && group.BeginExchange(communicator, message)) {
      if (group.is_open()) return absl::OkStatus();
      group.Start();
      return group.End().status();
    }
    Arguments arguments{call, buffer, buffer, stream, datatype, count, peer};
    arguments.buffer_name = sends ? "sendbuff" : "recvbuff";
    return CheckAndSubmit(std::move(communicator), arguments);
  });
}

}  // namespace rccl
