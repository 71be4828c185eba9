#include "tools/perf/mpi_contender.h"

#include <climits>
#include <cstring>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"

namespace rccl::perf {
namespace {

// Everything that a call takes, worked out before the clock starts.
struct Arguments {
  Call call;
  std::vector<Operands> group;
  MpiHandle type = nullptr;
  MpiHandle op = nullptr;
  Layout layout;
  std::vector<int> send_counts, send_offsets, receive_counts, receive_offsets;
};

class MpiContender final : public Contender {
 public:
  MpiContender(const Mpi& mpi, const Team& team)
      : mpi_(mpi), rank_(team.rank()), ranks_(team.size()) {
    Find(mpi.library, "MPI_Sendrecv", sendrecv_);
    Find(mpi.library, "MPI_Sendrecv_replace", sendrecv_replace_);
  }

  ContenderInfo info() const override {
    char text[8192] = {};  // The larger MPI_MAX_LIBRARY_VERSION_STRING.
    int length = 0;
    mpi_.get_library_version(text, &length);
    std::string version(text, std::strcspn(text, ",\n"));
    absl::RemoveExtraAsciiWhitespace(&version);
    return {FileOf(mpi_.library, "MPI_Init"), version, ""};
  }

  bool Supports(const Call& call) const override {
    // In place, MPI's reduce-scatter leaves its result somewhere else than NCCL's does.
    if (call.in_place && call.collective == Collective::kReduceScatter) return false;
    if (CallBytes(call, ranks_) / SizeBytes(call.type) > INT_MAX) return false;
    if (call.collective == Collective::kSendRecv) {
      return sendrecv_ != nullptr && sendrecv_replace_ != nullptr;
    }
    return call.op == Op::kNone ||
           (call.op <= Op::kMin && (IsInteger(call.type) || SizeBytes(call.type) >= 4));
  }

  absl::StatusOr<Action> Bind(const Call& call, std::vector<Operands> group) override {
    Arguments arguments;
    arguments.call = call;
    arguments.group = std::move(group);
    arguments.type = mpi_.Predefined(TypeName(call.type));
    arguments.op = mpi_.Predefined(absl::StrCat("op_", Label(call.op)));
    if (arguments.type == nullptr || (call.op != Op::kNone && arguments.op == nullptr)) {
      return absl::UnknownError(mpi_.library.name() + " lacks the data type or the operator");
    }
    arguments.layout = LayoutOf(call, rank_, ranks_);
    for (const Stretch& stretch : arguments.layout.sends) {
      arguments.send_counts.push_back(static_cast<int>(stretch.count));
      arguments.send_offsets.push_back(static_cast<int>(stretch.offset));
    }
    for (const Stretch& stretch : arguments.layout.output) {
      arguments.receive_counts.push_back(static_cast<int>(stretch.count));
      arguments.receive_offsets.push_back(static_cast<int>(stretch.offset));
    }
    return Action([this, arguments = std::move(arguments)] {
      for (const Operands& operands : arguments.group) {
        if (Issue(arguments, operands) != 0) return absl::UnknownError("the MPI call failed");
      }
      return absl::OkStatus();
    });
  }

 private:
  // MPI has no narrow floats; where nothing is reduced, an integer of their size serves.
  static std::string TypeName(DataType type) {
    if (IsInteger(type)) return absl::StrCat(Label(type), "_t");
    if (SizeBytes(type) < 4) return absl::StrCat("uint", 8 * SizeBytes(type), "_t");
    return std::string(Label(type));
  }

  int Issue(const Arguments& arguments, const Operands& operands) const {
    const Call& call = arguments.call;
    const int count = static_cast<int>(call.count);
    const bool is_root = rank_ == call.root;
    const bool in_place = call.in_place && (is_root || !HasRoot(call.collective));
    void* const send = operands.send;
    void* const to = operands.receive;
    const void* const from = in_place ? mpi_.in_place : send;
    MpiHandle type = arguments.type;
    switch (call.collective) {
      case Collective::kAllReduce:
        return mpi_.allreduce(from, to, count, type, arguments.op, mpi_.world);
      case Collective::kAllGather:
        return mpi_.allgather(from, count, type, to, count, type, mpi_.world);
      case Collective::kReduceScatter:
        return mpi_.reduce_scatter_block(from, to, count, type, arguments.op, mpi_.world);
      case Collective::kAllToAll:
        return mpi_.alltoall(from, count, type, to, count, type, mpi_.world);
      case Collective::kAllToAllV:
        return mpi_.alltoallv(from, arguments.send_counts.data(), arguments.send_offsets.data(),
                              type, to, arguments.receive_counts.data(),
                              arguments.receive_offsets.data(), type, mpi_.world);
      case Collective::kBroadcast: {
        // MPI_Bcast has one buffer. The root makes its own copy last, so that nobody waits for it.
        const int result = mpi_.bcast(is_root ? send : to, count, type, call.root, mpi_.world);
        if (is_root && !in_place) std::memcpy(to, send, call.count * SizeBytes(call.type));
        return result;
      }
      case Collective::kReduce:
        return mpi_.reduce(from, is_root ? to : nullptr, count, type, arguments.op, call.root,
                           mpi_.world);
      case Collective::kGather:
        return mpi_.gather(from, count, type, to, count, type, call.root, mpi_.world);
      case Collective::kScatter:
        return mpi_.scatter(send, count, type, in_place ? mpi_.in_place : to, count, type,
                            call.root, mpi_.world);
      case Collective::kSendRecv: {
        const int next = arguments.layout.sends.front().peer;
        const int previous = arguments.layout.output.front().peer;
        // MPI_Sendrecv forbids buffers that overlap.
        return in_place ? sendrecv_replace_(to, count, type, next, 0, previous, 0, mpi_.world,
                                            mpi_.ignored_status)
                        : sendrecv_(send, count, type, next, 0, to, count, type, previous, 0,
                                    mpi_.world, mpi_.ignored_status);
      }
    }
    return -1;
  }

  const Mpi& mpi_;
  const int rank_;
  const int ranks_;
  int (*sendrecv_)(const void*, int, MpiHandle, int, int, void*, int, MpiHandle, int, int,
                   MpiHandle, void*) = nullptr;
  int (*sendrecv_replace_)(void*, int, MpiHandle, int, int, int, int, MpiHandle, void*) = nullptr;
};

}  // namespace

std::unique_ptr<Contender> MakeMpiContender(const Mpi& mpi, const Team& team) {
  return std::make_unique<MpiContender>(mpi, team);
}

}  // namespace rccl::perf
