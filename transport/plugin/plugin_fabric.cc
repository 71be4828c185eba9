#include "transport/plugin/plugin_fabric.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "transport/plugin/plugin_end.h"

namespace rccl::plugin {
namespace {

constexpr int kMostNics = 4096;

// Some plugins call their profiler without looking.
Result Unprofiled(void** /*event*/, int /*type*/, void* /*handle*/, int64_t /*plugin*/,
                  void* /*more*/) {
  return 0;
}

template <int kVersion>
absl::StatusOr<FabricNic> ReadNic(const Binding& binding, int number) {
  if constexpr (kVersion > kOldestVersion) {
    if (binding.version < kVersion) return ReadNic<kVersion - 1>(binding, number);
  }
  Properties<kVersion> found{};
  if constexpr (kVersion >= 12) found.rail = found.plane = -1;
  RETURN_IF_ERROR(binding.Check(binding.table.get_properties(number, &found), "getProperties"));
  FabricNic nic{
      .name = found.name != nullptr ? found.name : absl::StrCat("nic", number),
      .pci_path = found.pci_path != nullptr ? found.pci_path : "",
      .guid = found.guid,
      .port = found.port,
      .speed_mbit_s = found.speed_mbit_s,
      .latency_us = found.latency_us,
      .takes_gpu_memory = (found.memory_kinds & kGpuMemory) != 0,
      .takes_dma_buf = (found.memory_kinds & kDmaBuf) != 0,
      .max_group_buffers = std::clamp<size_t>(found.max_group_buffers, 1, kMaxGroupBuffers),
      .members = {number}};
  if constexpr (kVersion >= 7) {
    if (found.device_type != 0) {
      return absl::UnimplementedError(absl::StrCat(nic.name, " needs code in NCCL's kernels"));
    }
  }
  if constexpr (kVersion >= 9) {
    const int count = std::min(found.members.count, MostMembers(kVersion));
    if (count > 0) nic.members.assign(found.members.nics, found.members.nics + count);
  }
  if constexpr (kVersion >= 12) {
    if (found.rail >= 0) nic.rail = found.rail;
    if (found.plane >= 0) nic.plane = found.plane;
  }
  return nic;
}

class Listener final : public FabricOpening {
 public:
  Listener(std::shared_ptr<Binding> binding, void* listener)
      : binding_(std::move(binding)), listener_(listener) {}

  ~Listener() override {
    const absl::MutexLock lock(&binding_->mutex);
    binding_->table.close_listener(listener_);
  }

  absl::StatusOr<std::unique_ptr<FabricEnd>> Finish() override {
    const Varying& accept = binding_->table.accept;
    void* end = nullptr;
    const absl::MutexLock lock(&binding_->mutex);
    RETURN_IF_ERROR(binding_->Check(
        binding_->version >= 7 ? accept(listener_, &end, &device_) : accept(listener_, &end),
        "accept"));
    return end == nullptr ? nullptr : AdoptEnd(binding_, end, /*sends=*/false);
  }

 private:
  const std::shared_ptr<Binding> binding_;
  void* const listener_;
  void* device_ = nullptr;  // Anything else would ask for kernels to do a part.
};

// The ABI has no way to give up on a connection that is half made.
class Connector final : public FabricOpening {
 public:
  Connector(std::shared_ptr<Binding> binding, void* context, int nic, const NetHandle& handle,
            Config config)
      : binding_(std::move(binding)),
        context_(context),
        nic_(nic),
        handle_(handle),
        config_(config) {}

  absl::StatusOr<std::unique_ptr<FabricEnd>> Finish() override {
    const Varying& connect = binding_->table.connect;
    const int version = binding_->version;
    void* const handle = handle_.data();
    void* end = nullptr;
    const absl::MutexLock lock(&binding_->mutex);
    RETURN_IF_ERROR(binding_->Check(version >= 11 ? connect(context_, nic_, handle, &end, &device_)
                                    : version == 10
                                        ? connect(nic_, &config_, handle, &end, &device_)
                                    : version >= 7 ? connect(nic_, handle, &end, &device_)
                                                   : connect(nic_, handle, &end),
                                    "connect"));
    return end == nullptr ? nullptr : AdoptEnd(binding_, end, /*sends=*/true);
  }

 private:
  const std::shared_ptr<Binding> binding_;
  void* const context_;
  const int nic_;
  alignas(std::max_align_t) NetHandle handle_;  // Plugins keep their progress in it.
  Config config_;
  void* device_ = nullptr;  // Anything else would ask for kernels to do a part.
};

class PluginFabric final : public Fabric {
 public:
  PluginFabric(const Table& table, int version, bool on_amd)
      : binding_(new Binding{table, version}), logger_(LoggerForPlugins(on_amd)) {}

  absl::Status Start() {
    const absl::MutexLock lock(&binding_->mutex);
    if (version_ >= 11) return ContextFor({}).status();
    return binding_->Check(
        version_ == 10 ? table_.init(logger_, &Unprofiled) : table_.init(logger_), "init");
  }

  std::string name() const override { return table_.name; }

  absl::StatusOr<int> NicCount() override {
    int count = 0;
    const absl::MutexLock lock(&binding_->mutex);
    RETURN_IF_ERROR(binding_->Check(table_.count_nics(&count), "devices"));
    return std::clamp(count, 0, kMostNics);
  }

  absl::StatusOr<FabricNic> Nic(int nic) override {
    const absl::MutexLock lock(&binding_->mutex);
    return ReadNic<kNewestVersion>(*binding_, nic);
  }

  size_t max_members() const override {
    return version_ >= 9 && table_.fuse ? MostMembers(version_) : 1;
  }

  absl::StatusOr<int> Fuse(std::span<const int> members) override {
    if (max_members() == 1 || members.size() > max_members()) {
      return absl::FailedPreconditionError(
          absl::StrCat("cannot fuse NICs: the plugin's limit is ", max_members()));
    }
    // Older versions read only its beginning.
    Members<kNewestVersion> list{static_cast<int>(members.size()), {}};
    std::ranges::copy(members, list.nics);
    int nic = -1;
    const absl::MutexLock lock(&binding_->mutex);
    RETURN_IF_ERROR(binding_->Check(table_.fuse(&nic, &list), "makeVDevice"));
    return nic;
  }

  absl::StatusOr<std::unique_ptr<FabricOpening>> Listen(int nic, NetHandle& handle) override {
    alignas(std::max_align_t) NetHandle aligned{};
    void* const address = aligned.data();
    void* listener = nullptr;
    const absl::MutexLock lock(&binding_->mutex);
    ASSIGN_OR_RETURN(void* const context, ContextFor({}));
    RETURN_IF_ERROR(binding_->Check(version_ >= 11 ? table_.listen(context, nic, address, &listener)
                                                   : table_.listen(nic, address, &listener),
                                    "listen"));
    handle = aligned;
    return std::make_unique<Listener>(binding_, listener);
  }

  absl::StatusOr<std::unique_ptr<FabricOpening>> Connect(
      int nic, const NetHandle& handle, std::optional<int> traffic_class) override {
    const Config config{traffic_class.value_or(-1)};
    const absl::MutexLock lock(&binding_->mutex);
    ASSIGN_OR_RETURN(void* const context, ContextFor(config));
    return std::make_unique<Connector>(binding_, context, nic, handle, config);
  }

 private:
  absl::StatusOr<void*> ContextFor(Config config) {
    const int key = config.traffic_class;
    if (version_ >= 11 && !contexts_.contains(key)) {
      void* context = nullptr;
      RETURN_IF_ERROR(binding_->Check(
          table_.init(&context, uint64_t{contexts_.size()}, &config, logger_, &Unprofiled),
          "init"));
      contexts_[key] = context;
    }
    return contexts_[key];
  }

  const std::shared_ptr<Binding> binding_;
  const Table& table_ = binding_->table;
  const int version_ = binding_->version;
  PluginLogger* const logger_;
  std::map<int, void*> contexts_;  // By traffic class.
};

bool IsWhole(const Table& table) {
  return table.name != nullptr && table.count_nics != nullptr && table.get_properties &&
         table.listen && table.connect && table.accept && table.register_memory &&
         table.deregister != nullptr && table.send && table.receive && table.test != nullptr &&
         table.close_sender != nullptr && table.close_receiver != nullptr &&
         table.close_listener != nullptr;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Fabric>> StartFabric(const Table& table, int version, bool on_amd) {
  if (!table.init) return absl::NotFoundError("it has no init");
  TakePluginWarning();
  auto fabric = std::make_unique<PluginFabric>(table, version, on_amd);
  RETURN_IF_ERROR(fabric->Start());
  // Only now: some fill their table in as they start.
  if (!IsWhole(table)) return absl::NotFoundError("it lacks a name or a function");
  ASSIGN_OR_RETURN(const int count, fabric->NicCount());
  if (count == 0) return absl::NotFoundError("it finds no NIC");
  for (int nic = 0; nic < count; ++nic) RETURN_IF_ERROR(fabric->Nic(nic).status());
  return fabric;
}

}  // namespace rccl::plugin
