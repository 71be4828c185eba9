#include "tests/harness/batch.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "tests/reference/samples.h"

namespace rccl::test {
namespace {

using reference::Call;
using reference::Mix;
using reference::Operator;
using reference::Part;

constexpr size_t kGuardBytes = 256;  // Also the best alignment that a buffer gets.

size_t AfterGuard(size_t offset) {
  return (offset + 2 * kGuardBytes - 1) / kGuardBytes * kGuardBytes;
}

uint64_t ElementAt(const std::byte* address, size_t element_bytes) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, element_bytes);
  return bits;
}

// Says where `offset` is, in elements from a buffer's start.
std::string Locate(size_t offset, const char* name, std::optional<size_t> start, size_t size_bytes,
                   size_t element_bytes) {
  if (!start) return absl::StrCat(name, " is null");
  return absl::StrCat("element ",
                      static_cast<int64_t>(offset - *start) / static_cast<int64_t>(element_bytes),
                      " of ", name, " (", size_bytes / element_bytes, " elements, ",
                      *start % kGuardBytes, " bytes off alignment)");
}

Call AsBroadcast(const Message& message) {
  int datatype = static_cast<int>(Mix(message.seed, 1) % reference::kDataTypeCount);
  if (message.size_bytes % reference::kTypes[datatype].size_bytes != 0) datatype = ncclUint8;
  return {.collective = reference::Collective::kBroadcast,
          .count = message.size_bytes / reference::kTypes[datatype].size_bytes,
          .datatype = datatype,
          .root = message.from,
          .seed = message.seed};
}

}  // namespace

ncclResult_t CallWithConfig(const Call& call, const Operands& operands,
                            const ncclCollConfig_t* config) {
  using enum reference::Collective;
  const auto [send, receive, comm, stream, op] = operands;
  const auto type = static_cast<ncclDataType_t>(call.datatype);
  switch (call.collective) {
    case kAllReduce:
      return ncclAllReduceConfig(send, receive, call.count, type, op, comm, stream, config);
    case kReduce:
      return ncclReduceConfig(send, receive, call.count, type, op, call.root, comm, stream, config);
    case kReduceScatter:
      return ncclReduceScatterConfig(send, receive, call.count, type, op, comm, stream, config);
    case kBroadcast:
      return ncclBroadcastConfig(send, receive, call.count, type, call.root, comm, stream, config);
    case kAllGather:
      return ncclAllGatherConfig(send, receive, call.count, type, comm, stream, config);
    case kAlltoAll:
      return ncclAlltoAllConfig(send, receive, call.count, type, comm, stream, config);
    case kGather:
      return ncclGatherConfig(send, receive, call.count, type, call.root, comm, stream, config);
    case kScatter:
      return ncclScatterConfig(send, receive, call.count, type, call.root, comm, stream, config);
    case kAlltoAllv:
      break;
  }
  GiveUp("ncclAlltoAllv has no Config form");
}

std::string Batch::Entry::Describe() const {
  if (role == Role::kCollective) return reference::Describe(call);
  return absl::StrCat(role == Role::kSend ? "Send to rank " : "Recv from rank ", peer, " of ",
                      call.count, " ", reference::kTypes[call.datatype].name, ", message seed ",
                      call.seed, ", round ", call.round);
}

bool Batch::Place(Entry entry) {
  const Member& member = *entry.member;
  const Call& call = entry.call;
  entry.begin = used_bytes();
  const Part part = entry.part();
  const uint64_t shape = Mix(call.seed, call.count);
  const uint64_t choices = member.symmetric ? 0 : Mix(shape, member.rank);
  size_t end = entry.begin + sizeof(uint64_t);
  const auto place = [&](size_t size_bytes) {
    const size_t skew = shape % 3 == 0 ? 0 : Mix(choices, end) % 32 * part.type().size_bytes;
    const size_t start = AfterGuard(end) + skew;
    end = start + size_bytes;
    return start;
  };
  if (entry.role != Role::kCollective) {
    if (call.count > 0 || choices % 2 == 0) {
      (entry.role == Role::kSend ? entry.send : entry.receive) = place(part.SendBytes());
    }
  } else if (part.in_place() ||
             (member.symmetric && call.placement == reference::Placement::kInPlace)) {
    const size_t outer = place(std::max(part.SendBytes(), part.ReceiveBytes()));
    const size_t inner = outer + part.InPlaceOffsetBytes();
    const bool gathers = part.SendBytes() < part.ReceiveBytes();
    entry.send = gathers ? inner : outer;
    entry.receive = gathers ? outer : inner;
  } else {
    if (part.sends() || choices % 2 == 0) entry.send = place(part.SendBytes());
    if (part.receives() || choices % 2 == 0) entry.receive = place(part.ReceiveBytes());
    if (member.symmetric && Mix(shape, member.rank) % 2 == 0) {
      if (!part.sends()) entry.send.reset();
      if (!part.receives()) entry.receive.reset();
    }
  }
  if (call.biased) entry.bias = place(part.ReceiveBytes());
  entry.end = AfterGuard(end);
  if (entry.end > device_.mirror().size()) return false;
  entries_.push_back(entry);
  return true;
}

bool Batch::TryAdd(const Member& member, const Call& call) { return Place({&member, call}); }

void Batch::Add(const Member& member, const Call& call, Where where) {
  if (!TryAdd(member, call)) GiveUp(absl::StrCat("no room for ", Describe(call)), where);
}

void Batch::AddSend(const Member& member, const Message& message, Where where) {
  const Entry entry = {&member, AsBroadcast(message), Role::kSend, message.to};
  if (!Place(entry)) GiveUp(absl::StrCat("no room for ", entry.Describe()), where);
}

void Batch::AddReceive(const Member& member, const Message& message, Where where) {
  const Entry entry = {&member, AsBroadcast(message), Role::kReceive, message.from};
  if (!Place(entry)) GiveUp(absl::StrCat("no room for ", entry.Describe()), where);
}

void Batch::Render(const Entry& entry, bool after, std::span<std::byte> image) {
  const Part part = entry.part();
  // Each rank has its own guard, so that one that is carried to a peer shows.
  std::memset(image.data(), 0xa5 + entry.member->rank, image.size());
  const uint64_t scalar = part.Scalar();
  std::memcpy(image.data(), &scalar, part.type().size_bytes);
  if (entry.send) part.WriteInput(image.subspan(*entry.send - entry.begin, part.SendBytes()));
  if (entry.bias) part.WriteBias(image.subspan(*entry.bias - entry.begin, part.ReceiveBytes()));
  if (after && entry.receive) {
    part.WriteResult(image.subspan(*entry.receive - entry.begin, part.ReceiveBytes()));
  }
}

void Batch::Upload(int stream) {
  for (Entry& entry : entries_) {
    Render(entry, false, device_.mirror().subspan(entry.begin, entry.end - entry.begin));
    if (entry.call.op < Operator::kPreMulHost || entry.custom_op) continue;
    // The device scalar is not there yet, and the host scalar will be gone when the call is made.
    uint64_t scalar = entry.part().Scalar();
    const bool on_device = entry.call.op == Operator::kPreMulDevice;
    Require(ncclRedOpCreatePreMulSum(
        &entry.custom_op.emplace(),
        on_device ? static_cast<void*>(device_.memory() + entry.begin) : &scalar,
        static_cast<ncclDataType_t>(entry.call.datatype),
        on_device ? ncclScalarDevice : ncclScalarHostImmediate, entry.member->comm));
  }
  device_.Upload(used_bytes(), stream);
}

Operands Batch::OperandsOf(const Entry& entry, int stream) const {
  return {.send = entry.send ? device_.memory() + *entry.send : nullptr,
          .receive = entry.receive ? device_.memory() + *entry.receive : nullptr,
          .comm = entry.member->comm,
          .stream = device_.stream(stream),
          .op = entry.custom_op ? *entry.custom_op : static_cast<ncclRedOp_t>(entry.call.op)};
}

ncclResult_t Batch::Enqueue(const Entry& entry, int stream_index) const {
  using enum reference::Collective;
  const Call& call = entry.call;
  const auto [send, receive, comm, stream, op] = OperandsOf(entry, stream_index);
  const auto type = static_cast<ncclDataType_t>(call.datatype);
  const bool other_spelling = Mix(call.seed, entry.member->rank) % 2 == 0;
  if (entry.role == Role::kSend) return ncclSend(send, call.count, type, entry.peer, comm, stream);
  if (entry.role == Role::kReceive) {
    return ncclRecv(receive, call.count, type, entry.peer, comm, stream);
  }
  if (entry.bias) {
    return ncclAllReduceWithBias(send, receive, call.count, type, op, comm, stream,
                                 device_.memory() + *entry.bias);
  }
  switch (call.collective) {
    case kAllReduce:
      return (other_spelling ? pncclAllReduce : ncclAllReduce)(send, receive, call.count, type, op,
                                                               comm, stream);
    case kReduce:
      return ncclReduce(send, receive, call.count, type, op, call.root, comm, stream);
    case kReduceScatter:
      return ncclReduceScatter(send, receive, call.count, type, op, comm, stream);
    case kBroadcast:
      return other_spelling && send == receive
                 ? ncclBcast(receive, call.count, type, call.root, comm, stream)
                 : ncclBroadcast(send, receive, call.count, type, call.root, comm, stream);
    case kAllGather:
      return ncclAllGather(send, receive, call.count, type, comm, stream);
    case kAlltoAll:
      return (other_spelling ? ncclAllToAll : ncclAlltoAll)(send, receive, call.count, type, comm,
                                                            stream);
    case kGather:
      return ncclGather(send, receive, call.count, type, call.root, comm, stream);
    case kScatter:
      return ncclScatter(send, receive, call.count, type, call.root, comm, stream);
    case kAlltoAllv:
      break;
  }
  // The arrays are gone before a group ends or a graph runs.
  const reference::Blocks out = entry.part().SendBlocks();
  const reference::Blocks in = entry.part().ReceiveBlocks();
  return (other_spelling ? ncclAllToAllv : ncclAlltoAllv)(
      send, out.counts.data(), out.offsets.data(), receive, in.counts.data(), in.offsets.data(),
      type, comm, stream);
}

void Batch::DestroyOperator(Entry& entry) {
  if (entry.custom_op) Require(ncclRedOpDestroy(*entry.custom_op, entry.member->comm));
  entry.custom_op.reset();
}

ncclResult_t Batch::TryIssue(size_t index, int stream) {
  Entry& entry = entries_[index];
  Step(entry.Describe());
  const ncclResult_t result = Enqueue(entry, stream);
  if (result == ncclSuccess) DestroyOperator(entry);
  return result;
}

void Batch::Issue(size_t index, int stream, Where where) {
  Require(TryIssue(index, stream), where);
}

void Batch::IssueWithConfig(size_t index, const ncclCollConfig_t* config, Where where) {
  Entry& entry = entries_[index];
  Step(absl::StrCat("the Config form of ", entry.Describe()));
  Require(CallWithConfig(entry.call, OperandsOf(entry, 0), config), where);
  DestroyOperator(entry);
}

void Batch::IssueAll(Where where) {
  for (size_t index = 0; index < size(); ++index) Issue(index, 0, where);
}

void Batch::Compare(bool after, int stream, Where where) const {
  if (entries_.empty()) return;
  Step(absl::StrCat("waiting for ", size(), " calls, from ", entries_.front().Describe(), " to ",
                    entries_.back().Describe()));
  device_.Download(used_bytes(), stream);
  std::vector<std::byte> expected;
  for (const Entry& entry : entries_) {
    expected.resize(entry.end - entry.begin);
    Render(entry, after, expected);
    const std::byte* actual = &device_.mirror()[entry.begin];
    if (std::memcmp(actual, expected.data(), expected.size()) == 0) continue;

    const Part part = entry.part();
    const size_t element_bytes = part.type().size_bytes;
    std::vector<size_t> wrong;
    for (size_t at = 0; at < expected.size(); at += element_bytes) {
      if (std::memcmp(actual + at, &expected[at], element_bytes) != 0) wrong.push_back(at);
    }
    const size_t first = entry.begin + wrong.front();
    Step(entry.Describe());
    Fail(absl::StrCat(wrong.size(), " wrong elements within ",
                      (wrong.back() - wrong.front()) / element_bytes + 1, "; the first is 0x",
                      absl::Hex(ElementAt(actual + wrong.front(), element_bytes)), " instead of 0x",
                      absl::Hex(ElementAt(&expected[wrong.front()], element_bytes)), ", at ",
                      Locate(first, "recvbuff", entry.receive, part.ReceiveBytes(), element_bytes),
                      "; ", Locate(first, "sendbuff", entry.send, part.SendBytes(), element_bytes)),
         where);
  }
}

void Batch::Verify(int stream, Where where) {
  Compare(true, stream, where);
  for (Entry& entry : entries_) DestroyOperator(entry);
}

void Batch::VerifyUntouched(Where where) { Compare(false, 0, where); }

void Batch::NextRound() {
  for (Entry& entry : entries_) ++entry.call.round;
}

void RunCalls(Rank& rank, const Member& member, std::span<const Call> calls, bool delays,
              Where where) {
  constexpr size_t kMostInFlight = 48;
  while (!calls.empty()) {
    Batch batch(rank.device());
    batch.Add(member, calls[0], where);
    while (batch.size() < std::min(calls.size(), kMostInFlight) &&
           batch.TryAdd(member, calls[batch.size()])) {
    }
    batch.Upload();
    for (size_t index = 0; index < batch.size(); ++index) {
      const uint64_t random = Mix(calls[index].seed + 1, member.rank);
      // Every other call has one late rank, on average.
      if (delays && random % (2 * static_cast<uint64_t>(rank.count())) == 0) {
        absl::SleepFor(absl::Microseconds((random >> 32) % 3000));
      }
      batch.Issue(index, 0, where);
    }
    batch.Verify(0, where);
    calls = calls.subspan(batch.size());
  }
}

}  // namespace rccl::test
