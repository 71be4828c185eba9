// Calls that are in flight together, each with its own guarded buffers, checked bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rccl/rccl.h"
#include "tests/harness/device.h"
#include "tests/harness/rank.h"
#include "tests/harness/report.h"
#include "tests/reference/collectives.h"

namespace rccl::test {

// A send and its receive.
struct Message {
  int from = 0;
  int to = 0;
  size_t size_bytes = 0;
  uint64_t seed = 0;  // Decides the data, and a type that fits the size.
};

// What a collective is given beside the fields of its reference::Call.
struct Operands {
  void* send = nullptr;
  void* receive = nullptr;
  ncclComm_t comm = nullptr;
  gpu::Stream stream = nullptr;
  ncclRedOp_t op = ncclSum;
};

// Calls the collective's Config form. All-to-all-v has none.
ncclResult_t CallWithConfig(const reference::Call& call, const Operands& operands,
                            const ncclCollConfig_t* config);

// Use: Add() the calls, Upload(), Issue() each, Verify(); then perhaps NextRound() and again from
// Upload(). A batch takes its device's memory from the start, so a device has one at a time.
//
// A call's seed decides how each rank aligns its buffers, whether it passes null for one that is
// unused, and which spelling of the function it calls.
class Batch {
 public:
  explicit Batch(const Device& device) : device_(device) {}

  // False if the memory is full. `member` must outlive the batch.
  bool TryAdd(const Member& member, const reference::Call& call);
  void Add(const Member& member, const reference::Call& call, Where where = Where::current());
  // `member` is the message's sender, or its receiver.
  void AddSend(const Member& member, const Message& message, Where where = Where::current());
  void AddReceive(const Member& member, const Message& message, Where where = Where::current());
  size_t size() const { return entries_.size(); }

  // Enqueues the copy of the inputs, and makes the PreMulSum operators.
  void Upload(int stream = 0);
  // Makes call `index`, then destroys its operator.
  void Issue(size_t index, int stream = 0, Where where = Where::current());
  // The same for a call that may fail.
  ncclResult_t TryIssue(size_t index, int stream = 0);
  // The same with a collective's Config form.
  void IssueWithConfig(size_t index, const ncclCollConfig_t* config,
                       Where where = Where::current());
  void IssueAll(Where where = Where::current());
  // Waits for the stream; then the outputs must be right, and every other byte as it was.
  void Verify(int stream = 0, Where where = Where::current());
  // The same, but no call may have run.
  void VerifyUntouched(Where where = Where::current());
  void NextRound();

 private:
  enum class Role : uint8_t { kCollective, kSend, kReceive };

  // Offsets are in the device's memory, and in its mirror. A message has the data of a broadcast
  // from its sender, and each of its ends has one of the two buffers.
  struct Entry {
    const Member* member = nullptr;
    reference::Call call;
    Role role = Role::kCollective;
    int peer = 0;
    size_t begin = 0;  // The device scalar lies here.
    size_t end = 0;
    std::optional<size_t> send = {};
    std::optional<size_t> receive = {};
    std::optional<size_t> bias = {};
    std::optional<ncclRedOp_t> custom_op = {};

    reference::Part part() const { return {call, member->world, member->rank}; }
    std::string Describe() const;
  };

  bool Place(Entry entry);
  size_t used_bytes() const { return entries_.empty() ? 0 : entries_.back().end; }
  // Writes what the entry's memory holds before or after the call.
  static void Render(const Entry& entry, bool after, std::span<std::byte> image);
  static void DestroyOperator(Entry& entry);
  Operands OperandsOf(const Entry& entry, int stream) const;
  ncclResult_t Enqueue(const Entry& entry, int stream_index) const;
  void Compare(bool after, int stream, Where where) const;

  const Device& device_;
  std::vector<Entry> entries_;
};

// Runs and checks `calls`, with as many in flight as the memory holds. With `delays` each rank
// sleeps before some of them, at random.
void RunCalls(Rank& rank, const Member& member, std::span<const reference::Call> calls,
              bool delays = false, Where where = Where::current());

}  // namespace rccl::test
