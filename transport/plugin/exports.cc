// The library's own transports as a net plugin, of versions 10 to 12: verbs, or else TCP.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <new>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/dynamic_library.h"
#include "base/log_relay.h"
#include "base/per_process.h"
#include "base/result_code.h"
#include "base/settings.h"
#include "base/status.h"
#include "transport/fabric/tcp_fabric.h"
#include "transport/plugin/abi.h"
#include "transport/verbs/verbs_fabric.h"

namespace rccl::plugin {
namespace {

constexpr uint64_t kInitAndNetSubsystems = 1 | 16;
constexpr size_t kLargestMessage = size_t{1} << 30;

std::atomic<PluginLogger*> host_logger = nullptr;
std::atomic<int> warn_level = 0;

void Relay(LogLevel level, std::string_view text) {
  const bool warns = level == LogLevel::kError || level == LogLevel::kWarn;
  host_logger.load()(warn_level + (warns ? 0 : 1), warns ? ~uint64_t{0} : kInitAndNetSubsystems,
                     __FILE__, __LINE__, "NET/rccl: %.*s", static_cast<int>(text.size()),
                     text.data());
}

// No exception may cross into C.
template <typename Body>
Result Serve(const Body& body) {
  try {
    const absl::Status status = body();
    if (!status.ok()) Log(LogLevel::kWarn, status.message());
    return ResultCodeOf(status);
  } catch (const std::bad_alloc&) {
    return kSystemErrorCode;
  }
}

template <typename... Pointers>
absl::Status CheckNotNull(const Pointers*... pointers) {
  return ((pointers != nullptr) && ...) ? absl::OkStatus()
                                        : absl::InvalidArgumentError("an argument is null");
}

// The rest are for the library that has loaded this one to judge.
std::optional<std::string> NetworkSetting(std::string_view name) {
  const char* const value = std::getenv(std::string(name).c_str());
  if (value == nullptr || !(name.starts_with("NCCL_IB_") || absl::StrContains(name, "SOCK"))) {
    return std::nullopt;
  }
  return value;
}

// What one communicator has of the plugin. Thread-safe.
class Context {
 public:
  explicit Context(const Config* config) : config_(config != nullptr ? *config : Config()) {}

  // The caller repeats this with the same handle until it gets an end.
  absl::StatusOr<std::unique_ptr<FabricEnd>> Connect(Fabric& fabric, int nic, const void* bytes,
                                                     const Config* config) {
    NetHandle handle;
    std::memcpy(handle.data(), bytes, handle.size());
    const absl::MutexLock lock(&mutex_);
    if (!connectors_.contains(handle)) {
      const int wish = (config != nullptr ? *config : config_).traffic_class;
      ASSIGN_OR_RETURN(std::unique_ptr<FabricOpening> connector,
                       fabric.Connect(nic, handle, wish >= 0 ? std::optional(wish) : std::nullopt));
      connectors_[handle] = std::move(connector);
    }
    absl::StatusOr<std::unique_ptr<FabricEnd>> end = connectors_[handle]->Finish();
    if (!end.ok() || *end != nullptr) connectors_.erase(handle);
    return end;
  }

 private:
  const Config config_;
  absl::Mutex mutex_;
  std::map<NetHandle, std::unique_ptr<FabricOpening>> connectors_ ABSL_GUARDED_BY(mutex_);
};

// NICs keep their numbers and names for the life of the process. Thread-safe.
class Service {
 public:
  absl::Status Start(PluginLogger* logger) {
    const absl::MutexLock lock(&mutex_);
    if (fabric_ != nullptr) return absl::OkStatus();
    if (logger != nullptr) {
      warn_level = PluginWarnLevel(DynamicLibrary::LoadedPath("libamdhip64").has_value());
      host_logger = logger;
      RelayLog(Relay);
    }
    ASSIGN_OR_RETURN(const Settings settings, ParseSettings(NetworkSetting));
    absl::StatusOr<std::unique_ptr<Fabric>> made = MakeVerbsFabric(settings);
    if (absl::IsNotFound(made.status())) {
      Log(HostHasRdmaNics() && !settings.ib_disable ? LogLevel::kError : LogLevel::kInfo,
          absl::StrCat("using TCP: ", made.status().message()));
      made = MakeTcpFabric(settings);
    }
    ASSIGN_OR_RETURN(fabric_, std::move(made));
    return absl::OkStatus();
  }

  absl::StatusOr<Fabric*> fabric() {
    const absl::MutexLock lock(&mutex_);
    if (fabric_ == nullptr) return absl::FailedPreconditionError("init has not succeeded");
    return fabric_.get();
  }

  const char* Keep(const std::string& text) {
    const absl::MutexLock lock(&mutex_);
    return texts_.insert(text).first->c_str();
  }

  Context& only_context() { return only_context_; }  // Before version 11.

 private:
  absl::Mutex mutex_;
  std::unique_ptr<Fabric> fabric_ ABSL_GUARDED_BY(mutex_);
  std::set<std::string> texts_ ABSL_GUARDED_BY(mutex_);
  Context only_context_{nullptr};
};

// Serves a call that needs the fabric.
template <typename Body>
Result WithFabric(const Body& body) {
  return Serve([&]() -> absl::Status {
    ASSIGN_OR_RETURN(Fabric* const fabric, PerProcess<Service>().fabric());
    return body(*fabric);
  });
}

// Stores what a call has made, or null.
template <typename T>
absl::Status Give(absl::StatusOr<T> made, void** result) {
  *result = nullptr;
  RETURN_IF_ERROR(made.status());
  if constexpr (std::is_pointer_v<T>) {
    *result = *made;
  } else {
    *result = made->release();
  }
  return absl::OkStatus();
}

Result Init10(PluginLogger* logger, void* /*profiler*/) {
  return Serve([&] { return PerProcess<Service>().Start(logger); });
}

Result Init(void** context, uint64_t /*communicator*/, const Config* config, PluginLogger* logger,
            void* /*profiler*/) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(context));
    RETURN_IF_ERROR(PerProcess<Service>().Start(logger));
    *context = new Context(config);
    return absl::OkStatus();
  });
}

template <typename T>
Result Delete(void* object) {
  delete static_cast<T*>(object);
  return 0;
}

Result CountNics(int* count) {
  return WithFabric([&](Fabric& fabric) {
    RETURN_IF_ERROR(CheckNotNull(count));
    ASSIGN_OR_RETURN(*count, fabric.NicCount());
    return absl::OkStatus();
  });
}

template <int kVersion>
Result GetProperties(int number, Properties<kVersion>* result) {
  return WithFabric([&](Fabric& fabric) {
    RETURN_IF_ERROR(CheckNotNull(result));
    ASSIGN_OR_RETURN(const FabricNic nic, fabric.Nic(number));
    Service& service = PerProcess<Service>();
    Properties<kVersion>& out = *result = {};
    out.name = service.Keep(nic.name);
    out.pci_path = nic.pci_path.empty() ? nullptr : service.Keep(nic.pci_path);
    out.guid = nic.guid;
    out.memory_kinds =
        kHostMemory | (nic.takes_gpu_memory ? kGpuMemory : 0) | (nic.takes_dma_buf ? kDmaBuf : 0);
    out.speed_mbit_s = nic.speed_mbit_s;
    out.port = nic.port;
    out.latency_us = nic.latency_us;
    out.max_connections = 1 << 16;
    out.max_group_buffers = static_cast<int>(nic.max_group_buffers);
    out.members.count = std::min(static_cast<int>(nic.members.size()), MostMembers(kVersion));
    std::copy_n(nic.members.begin(), out.members.count, out.members.nics);
    out.max_message_bytes = out.max_collective_bytes = kLargestMessage;
    if constexpr (kVersion >= 11) out.max_request_batch = 1;
    if constexpr (kVersion >= 12) {
      out.rail = static_cast<int16_t>(nic.rail.value_or(-1));
      out.plane = static_cast<int16_t>(nic.plane.value_or(-1));
    }
    return absl::OkStatus();
  });
}

template <int kVersion>
Result Fuse(int* nic, const Members<kVersion>* members) {
  return WithFabric([&](Fabric& fabric) {
    RETURN_IF_ERROR(CheckNotNull(nic, members));
    if (members->count < 0 || members->count > MostMembers(kVersion)) {
      return absl::FailedPreconditionError(absl::StrCat(
          "cannot fuse ", members->count, " NICs: the limit is ", MostMembers(kVersion)));
    }
    ASSIGN_OR_RETURN(*nic, fabric.Fuse(std::span(members->nics).first(members->count)));
    return absl::OkStatus();
  });
}

Result Listen10(int nic, void* handle, void** listener) {
  return WithFabric([&](Fabric& fabric) {
    RETURN_IF_ERROR(CheckNotNull(handle, listener));
    return Give(fabric.Listen(nic, *static_cast<NetHandle*>(handle)), listener);
  });
}

Result Listen(void* /*context*/, int nic, void* handle, void** listener) {
  return Listen10(nic, handle, listener);
}

Result ConnectIn(Context* context, int nic, const Config* config, void* handle, void** end) {
  return WithFabric([&](Fabric& fabric) {
    RETURN_IF_ERROR(CheckNotNull(context, handle, end));
    return Give(context->Connect(fabric, nic, handle, config), end);
  });
}

Result Connect10(int nic, const Config* config, void* handle, void** end, void** /*device*/) {
  return ConnectIn(&PerProcess<Service>().only_context(), nic, config, handle, end);
}

Result Connect(void* context, int nic, void* handle, void** end, void** /*device*/) {
  return ConnectIn(static_cast<Context*>(context), nic, nullptr, handle, end);
}

Result Accept(void* listener, void** end, void** /*device*/) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(listener, end));
    return Give(static_cast<FabricOpening*>(listener)->Finish(), end);
  });
}

Result RegisterDmaBuf(void* end, void* data, size_t size_bytes, int kind, uint64_t offset,
                      int descriptor, void** registration) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(end, registration));
    const FabricMemory memory{
        {static_cast<std::byte*>(data), size_bytes}, kind != kHostMemory, descriptor, offset};
    return Give(static_cast<FabricEnd*>(end)->Register(memory), registration);
  });
}

Result Register(void* end, void* data, size_t size_bytes, int kind, void** registration) {
  return RegisterDmaBuf(end, data, size_bytes, kind, 0, -1, registration);
}

Result Deregister(void* end, void* registration) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(end));
    return registration == nullptr ? absl::OkStatus()
                                   : static_cast<FabricEnd*>(end)->Deregister(registration);
  });
}

// `tags` and `registrations` may be null.
template <auto kFunction, typename Size>
Result PostGroup(void* end, int count, void** data, const Size* sizes, const int* tags,
                 void** registrations, void** request) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(end, data, sizes, request));
    RETURN_IF_ERROR(CheckGroupSize(std::max(count, 0), /*sends=*/false));
    FabricBuffer buffers[kMaxGroupBuffers];
    for (int i = 0; i < count; ++i) {
      buffers[i] = {{static_cast<std::byte*>(data[i]), static_cast<size_t>(sizes[i])},
                    tags != nullptr ? tags[i] : 0,
                    registrations != nullptr ? registrations[i] : nullptr};
    }
    return Give((static_cast<FabricEnd*>(end)->*kFunction)(std::span(buffers, count)), request);
  });
}

Result Send(void* end, void* data, size_t size_bytes, int tag, void* registration,
            void* /*profiler*/, void** request) {
  return PostGroup<&FabricEnd::Post>(end, 1, &data, &size_bytes, &tag, &registration, request);
}

Result Receive(void* end, int count, void** data, size_t* sizes, int* tags, void** registrations,
               void** /*profilers*/, void** request) {
  return PostGroup<&FabricEnd::Post>(end, count, data, sizes, tags, registrations, request);
}

Result Flush(void* end, int count, void** data, int* sizes, void** registrations, void** request) {
  return PostGroup<&FabricEnd::Flush>(end, count, data, sizes, nullptr, registrations, request);
}

Result Test(void* request, int* done, int* sizes) {
  return Serve([&] {
    RETURN_IF_ERROR(CheckNotNull(request, done));
    *done = 0;
    ASSIGN_OR_RETURN(*done, static_cast<FabricRequest*>(request)->Test(sizes));
    return absl::OkStatus();
  });
}

template <int kVersion>
Table TableOf() noexcept {
  return {.name = "rccl",
          .init = kVersion >= 11 ? Varying(Init) : Varying(Init10),
          .count_nics = CountNics,
          .get_properties = Varying(GetProperties<kVersion>),
          .listen = kVersion >= 11 ? Varying(Listen) : Varying(Listen10),
          .connect = kVersion >= 11 ? Varying(Connect) : Varying(Connect10),
          .accept = Varying(Accept),
          .register_memory = Varying(Register),
          .register_dma_buf = RegisterDmaBuf,
          .deregister = Deregister,
          .send = Varying(Send),
          .receive = Varying(Receive),
          .flush = Flush,
          .test = Test,
          .close_sender = Delete<FabricEnd>,
          .close_receiver = Delete<FabricEnd>,
          .close_listener = Delete<FabricOpening>,
          .get_device_registration = {},
          .receive_consumed = {},
          .fuse = Varying(Fuse<kVersion>),
          .finalize = Delete<Context>,
          .set_attributes = {}};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the ABI's names.
extern "C" {
__attribute__((visibility("default"))) Table ncclNetPlugin_v10 = TableOf<10>();
__attribute__((visibility("default"))) Table ncclNetPlugin_v11 = TableOf<11>();
__attribute__((visibility("default"))) Table ncclNetPlugin_v12 = TableOf<12>();
}
// NOLINTEND(readability-identifier-naming)

}  // namespace rccl::plugin
