#include "tools/perf/nccl_contender.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "rccl/rccl.h"
#include "tools/perf/loading.h"
#include "tools/perf/pattern.h"

namespace rccl::perf {
namespace {

struct Functions {
  decltype(&ncclGetVersion) get_version;
  decltype(&ncclGetErrorString) get_error_string;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init;
  decltype(&ncclCommDestroy) destroy;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
  // These may be null.
  decltype(&ncclGetLastError) get_last_error;
  decltype(&ncclRedOpCreatePreMulSum) create_op;
  decltype(&ncclRedOpDestroy) destroy_op;
  decltype(&ncclAllReduce) all_reduce;
  decltype(&ncclAllGather) all_gather;
  decltype(&ncclReduceScatter) reduce_scatter;
  decltype(&ncclAlltoAll) all_to_all;
  decltype(&ncclAlltoAllv) all_to_all_v;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclReduce) reduce;
  decltype(&ncclGather) gather;
  decltype(&ncclScatter) scatter;
  ncclResult_t (*send)(const void*, size_t, ncclDataType_t, int, ncclComm_t, rcclStream_t);
  ncclResult_t (*receive)(void*, size_t, ncclDataType_t, int, ncclComm_t, rcclStream_t);
  // These are null unless the kind of buffers needs them.
  ncclResult_t (*mem_alloc)(void**, size_t);
  ncclResult_t (*mem_free)(void*);
  decltype(&ncclCommRegister) register_buffer;
  decltype(&ncclCommDeregister) deregister_buffer;
  ncclResult_t (*register_window)(ncclComm_t, void*, size_t, ncclWindow_t*, int);
  ncclResult_t (*deregister_window)(ncclComm_t, ncclWindow_t);
};

absl::Status FindMemoryFunctions(const DynamicLibrary& library, BufferKind kind, Functions& api) {
  if (kind == BufferKind::kPlain) return absl::OkStatus();
  RETURN_IF_ERROR(Require(library, "ncclMemAlloc", api.mem_alloc));
  RETURN_IF_ERROR(Require(library, "ncclMemFree", api.mem_free));
  if (kind == BufferKind::kRegistered) {
    RETURN_IF_ERROR(Require(library, "ncclCommRegister", api.register_buffer));
    return Require(library, "ncclCommDeregister", api.deregister_buffer);
  }
  RETURN_IF_ERROR(Require(library, "ncclCommWindowRegister", api.register_window));
  return Require(library, "ncclCommWindowDeregister", api.deregister_window);
}

absl::StatusOr<Functions> FindFunctions(const DynamicLibrary& library, BufferKind kind) {
  Functions api = {};
  RETURN_IF_ERROR(Require(library, "ncclGetVersion", api.get_version));
  RETURN_IF_ERROR(Require(library, "ncclGetErrorString", api.get_error_string));
  RETURN_IF_ERROR(Require(library, "ncclGetUniqueId", api.get_unique_id));
  RETURN_IF_ERROR(Require(library, "ncclCommInitRankConfig", api.init));
  RETURN_IF_ERROR(Require(library, "ncclCommDestroy", api.destroy));
  RETURN_IF_ERROR(Require(library, "ncclGroupStart", api.group_start));
  RETURN_IF_ERROR(Require(library, "ncclGroupEnd", api.group_end));
  Find(library, "ncclGetLastError", api.get_last_error);
  Find(library, "ncclRedOpCreatePreMulSum", api.create_op);
  Find(library, "ncclRedOpDestroy", api.destroy_op);
  Find(library, "ncclAllReduce", api.all_reduce);
  Find(library, "ncclAllGather", api.all_gather);
  Find(library, "ncclReduceScatter", api.reduce_scatter);
  Find(library, "ncclAlltoAll", api.all_to_all);
  if (api.all_to_all == nullptr) Find(library, "ncclAllToAll", api.all_to_all);
  Find(library, "ncclAlltoAllv", api.all_to_all_v);
  if (api.all_to_all_v == nullptr) Find(library, "ncclAllToAllv", api.all_to_all_v);
  Find(library, "ncclBroadcast", api.broadcast);
  Find(library, "ncclReduce", api.reduce);
  Find(library, "ncclGather", api.gather);
  Find(library, "ncclScatter", api.scatter);
  Find(library, "ncclSend", api.send);
  Find(library, "ncclRecv", api.receive);
  RETURN_IF_ERROR(
      WithContext(FindMemoryFunctions(library, kind, api), absl::StrCat("-R ", Label(kind))));
  return api;
}

// A library reads its environment once for all communicators, so a contender's own settings go in
// its configuration. The environment would override them.
absl::StatusOr<std::optional<int>> CtaSetting(const char* name, std::optional<int> own) {
  const char* text = std::getenv(name);
  int shared = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &shared) || shared <= 0) return own;
  if (own.value_or(shared) != shared) {
    return absl::InvalidArgumentError(absl::StrCat(
        name, "=", shared, " in the environment would override a library's own value: unset it"));
  }
  return shared;
}

absl::StatusOr<ncclConfig_t> ConfigFor(const ContenderSpec& spec) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  if (!spec.min_ctas && !spec.max_ctas) return config;
  ASSIGN_OR_RETURN(const std::optional<int> least, CtaSetting("NCCL_MIN_CTAS", spec.min_ctas));
  ASSIGN_OR_RETURN(const std::optional<int> most, CtaSetting("NCCL_MAX_CTAS", spec.max_ctas));
  // The ABI wants minCTAs <= maxCTAs, and an unset field is INT_MIN. NCCL uses at most 64 blocks.
  config.minCTAs = least.value_or(NCCL_CONFIG_UNDEF_INT);
  config.maxCTAs = most.value_or(std::max(config.minCTAs, 64));
  return config;
}

// The report names the policy, so the library must not pass over it.
absl::Status CheckPolicyHolds(CtaPolicy policy, const ContenderInfo& info, int version_code) {
  constexpr int kFirstVersions[] = {0, NCCL_VERSION(2, 27, 0), NCCL_VERSION(2, 28, 0)};
  const int value = static_cast<int>(policy);
  if (version_code < kFirstVersions[value]) {
    return absl::InvalidArgumentError(absl::StrCat("-x ", Label(policy), ": ", info.path, " (",
                                                   info.version, ") is older than this policy"));
  }
  const char* text = std::getenv("NCCL_CTA_POLICY");
  if (text == nullptr || *text == '\0' || text == absl::StrCat(value) ||
      absl::EqualsIgnoreCase(text, Label(policy))) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      "NCCL_CTA_POLICY in the environment would override -x: unset it");
}

// Everything that a call takes, worked out before the clock starts.
struct Arguments {
  Call call;
  std::vector<Operands> group;
  ncclRedOp_t op = ncclSum;
  Layout layout;
  std::vector<size_t> send_counts, send_offsets, receive_counts, receive_offsets;
};

class NcclContender final : public Contender, public Registrar {
 public:
  NcclContender(const Functions& api, const Team& team)
      : api_(api), rank_(team.rank()), ranks_(team.size()) {}

  ~NcclContender() override {
    if (comm_ != nullptr) api_.destroy(comm_);
  }

  absl::Status Connect(const ContenderSpec& spec, std::optional<CtaPolicy> policy, std::string path,
                       Team& team) {
    info_.path = std::move(path);
    if (spec.min_ctas) absl::StrAppend(&info_.settings, ",NCCL_MIN_CTAS=", *spec.min_ctas);
    if (spec.max_ctas) absl::StrAppend(&info_.settings, ",NCCL_MAX_CTAS=", *spec.max_ctas);
    if (spec.shift > 0) absl::StrAppend(&info_.settings, ",shift=", spec.shift);
    if (spec.fewer > 0) absl::StrAppend(&info_.settings, ",fewer=", spec.fewer);
    info_.settings.erase(0, 1);
    int code = 0;
    RETURN_IF_ERROR(Check(api_.get_version(&code), "ncclGetVersion"));
    info_.version = absl::StrCat(code / 10000, ".", code / 100 % 100, ".", code % 100);

    ASSIGN_OR_RETURN(ncclConfig_t config, ConfigFor(spec));
    if (policy) {
      RETURN_IF_ERROR(CheckPolicyHolds(*policy, info_, code));
      config.CTAPolicy = static_cast<int>(*policy);
    }
    ncclUniqueId id = {};
    if (rank_ == 0) RETURN_IF_ERROR(Check(api_.get_unique_id(&id), "ncclGetUniqueId"));
    id = team.Gather<ncclUniqueId>({&id, 1}).front();
    ncclComm_t comm = nullptr;
    RETURN_IF_ERROR(Check(api_.init(&comm, ranks_, id, rank_, &config), "ncclCommInitRankConfig"));
    comm_ = comm;
    return absl::OkStatus();
  }

  ContenderInfo info() const override { return info_; }

  Registrar* registrar() override { return api_.mem_alloc != nullptr ? this : nullptr; }

  absl::StatusOr<std::byte*> Allocate(size_t size_bytes) override {
    void* data = nullptr;
    RETURN_IF_ERROR(Check(api_.mem_alloc(&data, size_bytes), "ncclMemAlloc"));
    return static_cast<std::byte*>(data);
  }

  absl::Status Free(std::byte* data) override { return Check(api_.mem_free(data), "ncclMemFree"); }

  absl::StatusOr<Action> Register(std::span<std::byte> buffer) override {
    if (api_.register_window == nullptr) {
      void* handle = nullptr;
      RETURN_IF_ERROR(Check(api_.register_buffer(comm_, buffer.data(), buffer.size(), &handle),
                            "ncclCommRegister"));
      if (handle == nullptr) return Declined("ncclCommRegister gave a NULL handle");
      return Action([this, handle] {
        return Check(api_.deregister_buffer(comm_, handle), "ncclCommDeregister");
      });
    }
    ncclWindow_t window = nullptr;
    RETURN_IF_ERROR(Check(
        api_.register_window(comm_, buffer.data(), buffer.size(), &window, NCCL_WIN_COLL_SYMMETRIC),
        "ncclCommWindowRegister"));
    if (window == nullptr) return Declined("ncclCommWindowRegister gave a NULL window");
    return Action([this, window] {
      return Check(api_.deregister_window(comm_, window), "ncclCommWindowDeregister");
    });
  }

  bool Supports(const Call& call) const override {
    const bool pairs = api_.send != nullptr && api_.receive != nullptr;
    if (call.op == Op::kPreMulSum && (api_.create_op == nullptr || api_.destroy_op == nullptr)) {
      return false;
    }
    switch (call.collective) {
      case Collective::kAllReduce:
        return api_.all_reduce != nullptr;
      case Collective::kAllGather:
        return api_.all_gather != nullptr;
      case Collective::kReduceScatter:
        return api_.reduce_scatter != nullptr;
      case Collective::kAllToAll:
        return pairs || api_.all_to_all != nullptr;
      case Collective::kAllToAllV:
        return pairs || api_.all_to_all_v != nullptr;
      case Collective::kBroadcast:
        return api_.broadcast != nullptr;
      case Collective::kReduce:
        return api_.reduce != nullptr;
      case Collective::kGather:
        return pairs || api_.gather != nullptr;
      case Collective::kScatter:
        return pairs || api_.scatter != nullptr;
      case Collective::kSendRecv:
        return pairs;
    }
    return false;
  }

  absl::StatusOr<Action> Bind(const Call& call, std::vector<Operands> group) override {
    Arguments arguments;
    arguments.call = call;
    arguments.group = std::move(group);
    arguments.layout = LayoutOf(call, rank_, ranks_);
    for (const Stretch& stretch : arguments.layout.sends) {
      arguments.send_counts.push_back(stretch.count);
      arguments.send_offsets.push_back(stretch.offset);
    }
    for (const Stretch& stretch : arguments.layout.output) {
      arguments.receive_counts.push_back(stretch.count);
      arguments.receive_offsets.push_back(stretch.offset);
    }
    const bool own_op = call.op == Op::kPreMulSum;
    if (own_op) {
      uint64_t scalar = Encode(arguments.group[0].encoding, PreMulScalar(rank_));
      RETURN_IF_ERROR(
          Check(api_.create_op(&arguments.op, &scalar, static_cast<ncclDataType_t>(call.type),
                               ncclScalarHostImmediate, comm_),
                "ncclRedOpCreatePreMulSum"));
    } else if (call.op != Op::kNone) {
      arguments.op = static_cast<ncclRedOp_t>(call.op);
    }
    absl::Cleanup op_owner = [this, own_op, op = arguments.op] {
      if (own_op) api_.destroy_op(op, comm_);
    };
    return Action([this, arguments = std::move(arguments), op_owner = std::move(op_owner)] {
      if (arguments.group.size() == 1) {
        return Check(Issue(arguments, arguments.group[0]), "the call");
      }
      ncclResult_t result = api_.group_start();
      for (const Operands& operands : arguments.group) {
        if (result == ncclSuccess) result = Issue(arguments, operands);
      }
      return Check(result == ncclSuccess ? api_.group_end() : result, "the group");
    });
  }

 private:
  absl::Status Check(ncclResult_t result, const char* what) const {
    if (result == ncclSuccess) return absl::OkStatus();
    const char* detail = api_.get_last_error != nullptr ? api_.get_last_error(comm_) : nullptr;
    const bool has_detail = detail != nullptr && *detail != '\0';
    return absl::UnknownError(absl::StrCat(info_.path, ": ", what,
                                           " failed: ", api_.get_error_string(result),
                                           has_detail ? ": " : "", has_detail ? detail : ""));
  }

  absl::Status Declined(const char* what) const {
    return absl::FailedPreconditionError(absl::StrCat(
        info_.path, ": ", what, ", so it would run on plain buffers; NCCL_DEBUG=INFO may say why"));
  }

  ncclResult_t Issue(const Arguments& arguments, const Operands& operands) const {
    const std::byte* from = operands.send;
    std::byte* to = operands.receive;
    void* const stream = operands.stream;
    const auto type = static_cast<ncclDataType_t>(arguments.call.type);
    const size_t count = arguments.call.count;
    const int root = arguments.call.root;
    switch (arguments.call.collective) {
      case Collective::kAllReduce:
        return api_.all_reduce(from, to, count, type, arguments.op, comm_, stream);
      case Collective::kAllGather:
        return api_.all_gather(from, to, count, type, comm_, stream);
      case Collective::kReduceScatter:
        return api_.reduce_scatter(from, to, count, type, arguments.op, comm_, stream);
      case Collective::kBroadcast:
        return api_.broadcast(from, to, count, type, root, comm_, stream);
      case Collective::kReduce:
        return api_.reduce(from, to, count, type, arguments.op, root, comm_, stream);
      case Collective::kAllToAll:
        if (api_.all_to_all == nullptr) break;
        return api_.all_to_all(from, to, count, type, comm_, stream);
      case Collective::kAllToAllV:
        if (api_.all_to_all_v == nullptr) break;
        return api_.all_to_all_v(from, arguments.send_counts.data(), arguments.send_offsets.data(),
                                 to, arguments.receive_counts.data(),
                                 arguments.receive_offsets.data(), type, comm_, stream);
      case Collective::kGather:
        if (api_.gather == nullptr) break;
        return api_.gather(from, to, count, type, root, comm_, stream);
      case Collective::kScatter:
        if (api_.scatter == nullptr) break;
        return api_.scatter(from, to, count, type, root, comm_, stream);
      case Collective::kSendRecv:
        break;
    }
    return IssueAsPairs(arguments, operands);
  }

  ncclResult_t IssueAsPairs(const Arguments& arguments, const Operands& operands) const {
    void* const stream = operands.stream;
    const auto type = static_cast<ncclDataType_t>(arguments.call.type);
    const size_t width = SizeBytes(arguments.call.type);
    // In place, a root's own block is where it belongs already.
    const int in_place_peer =
        arguments.call.in_place && HasRoot(arguments.call.collective) ? rank_ : -1;
    ncclResult_t result = api_.group_start();
    for (const Stretch& stretch : arguments.layout.sends) {
      if (result != ncclSuccess || stretch.peer == in_place_peer) continue;
      result = api_.send(operands.send + stretch.offset * width, stretch.count, type, stretch.peer,
                         comm_, stream);
    }
    for (const Stretch& stretch : arguments.layout.output) {
      if (result != ncclSuccess || stretch.peer == in_place_peer) continue;
      result = api_.receive(operands.receive + stretch.offset * width, stretch.count, type,
                            stretch.peer, comm_, stream);
    }
    return result == ncclSuccess ? api_.group_end() : result;
  }

  const Functions api_;
  const int rank_;
  const int ranks_;
  ContenderInfo info_;
  ncclComm_t comm_ = nullptr;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Contender>> MakeNcclContender(const ContenderSpec& spec,
                                                             const Options& options, Team& team) {
  ASSIGN_OR_RETURN(const DynamicLibrary library, OpenNcclLibrary(spec.path));
  ASSIGN_OR_RETURN(const Functions api, FindFunctions(library, options.buffer_kind));
  auto contender = std::make_unique<NcclContender>(api, team);
  RETURN_IF_ERROR(
      contender->Connect(spec, options.cta_policy, FileOf(library, "ncclGetVersion"), team));
  return contender;
}

}  // namespace rccl::perf
