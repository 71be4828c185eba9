#include "transport/plugin/plugin_end.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "base/result_code.h"
#include "base/status.h"

namespace rccl::plugin {
namespace {

// A group of buffers, as the ABI takes it.
struct Columns {
  explicit Columns(std::span<const FabricBuffer> buffers)
      : count(static_cast<int>(buffers.size())) {
    for (int i = 0; i < count; ++i) {
      data[i] = buffers[i].bytes.data();
      sizes[i] = buffers[i].bytes.size();
      short_sizes[i] = static_cast<int>(std::min(sizes[i], kMaxFabricBytes));
      tags[i] = buffers[i].tag;
      registrations[i] = buffers[i].registration;
    }
  }

  int count;
  std::array<void*, kMaxGroupBuffers> data = {};
  std::array<size_t, kMaxGroupBuffers> sizes = {};
  std::array<int, kMaxGroupBuffers> short_sizes = {};
  std::array<int, kMaxGroupBuffers> tags = {};
  std::array<void*, kMaxGroupBuffers> registrations = {};
  std::array<void*, kMaxGroupBuffers> profilers = {};
};

class End final : public FabricEnd {
 public:
  End(std::shared_ptr<Binding> binding, void* end, bool sends)
      : binding_(std::move(binding)), end_(end), sends_(sends) {}

  ~End() override {
    const absl::MutexLock lock(&binding_->mutex);
    for (const auto& [registration, count] : registrations_) {
      for (int i = 0; i < count; ++i) table_.deregister(end_, registration);
    }
    (sends_ ? table_.close_sender : table_.close_receiver)(end_);
  }

  absl::StatusOr<void*> Register(const FabricMemory& memory) override {
    void* const data = memory.bytes.data();
    const size_t size_bytes = memory.bytes.size();
    const int kind = memory.on_gpu ? kGpuMemory : kHostMemory;
    const bool by_descriptor = memory.dma_buf >= 0;
    if (by_descriptor ? table_.register_dma_buf == nullptr
                      : version_ < 8 && size_bytes > kMaxFabricBytes) {
      return absl::InvalidArgumentError("the net plugin cannot register such memory");
    }
    void* made = nullptr;
    const absl::MutexLock lock(&binding_->mutex);
    RETURN_IF_ERROR(binding_->Check(
        by_descriptor ? table_.register_dma_buf(end_, data, size_bytes, kind, memory.dma_buf_offset,
                                                memory.dma_buf, &made)
        : version_ < 8
            ? table_.register_memory(end_, data, static_cast<int>(size_bytes), kind, &made)
            : table_.register_memory(end_, data, size_bytes, kind, &made),
        "regMr"));
    ++registrations_[made];
    return made;
  }

  absl::Status Deregister(void* registration) override {
    const auto found = registrations_.find(registration);
    if (found == registrations_.end()) {
      return absl::InvalidArgumentError("the memory is not registered on this connection");
    }
    if (--found->second == 0) registrations_.erase(found);
    const absl::MutexLock lock(&binding_->mutex);
    return binding_->Check(table_.deregister(end_, registration), "deregMr");
  }

  absl::StatusOr<FabricRequest*> Post(std::span<const FabricBuffer> buffers) override {
    RETURN_IF_ERROR(CheckGroupSize(buffers.size(), sends_));
    Columns group(buffers);
    void* request = nullptr;
    RETURN_IF_ERROR(sends_ ? binding_->Check(Send(group, &request), "isend")
                           : binding_->Check(Receive(group, &request), "irecv"));
    return Adopt(request);
  }

  absl::StatusOr<FabricRequest*> Flush(std::span<const FabricBuffer> buffers) override {
    RETURN_IF_ERROR(CheckGroupSize(buffers.size(), sends_));
    if (table_.flush == nullptr) return nullptr;
    Columns group(buffers);
    void* request = nullptr;
    RETURN_IF_ERROR(
        binding_->Check(table_.flush(end_, group.count, group.data.data(), group.short_sizes.data(),
                                     group.registrations.data(), &request),
                        "iflush"));
    return Adopt(request);
  }

 private:
  struct Request final : FabricRequest {
    explicit Request(End& owner) : end(owner) {}

    absl::StatusOr<bool> Test(int* sizes) override {
      int done = 0;
      RETURN_IF_ERROR(end.binding_->Check(end.table_.test(handle, &done, sizes), "test"));
      if (done != 0) end.spare_requests_.push_back(this);
      return done != 0;
    }

    End& end;
    void* handle = nullptr;
  };

  Result Send(Columns& group, void** request) const {
    const auto send = [&](auto size_bytes, auto... profiler) {
      return table_.send(end_, group.data[0], size_bytes, group.tags[0], group.registrations[0],
                         profiler..., request);
    };
    return version_ >= 10  ? send(group.sizes[0], group.profilers[0])
           : version_ == 9 ? send(group.sizes[0])
                           : send(group.short_sizes[0]);
  }

  Result Receive(Columns& group, void** request) const {
    const auto receive = [&](auto* sizes, auto... profilers) {
      return table_.receive(end_, group.count, group.data.data(), sizes, group.tags.data(),
                            group.registrations.data(), profilers..., request);
    };
    return version_ >= 10  ? receive(group.sizes.data(), group.profilers.data())
           : version_ == 9 ? receive(group.sizes.data())
                           : receive(group.short_sizes.data());
  }

  FabricRequest* Adopt(void* handle) {
    if (handle == nullptr) return nullptr;
    if (spare_requests_.empty()) spare_requests_.push_back(&requests_.emplace_back(*this));
    Request* const request = spare_requests_.back();
    spare_requests_.pop_back();
    request->handle = handle;
    return request;
  }

  const std::shared_ptr<Binding> binding_;
  const Table& table_ = binding_->table;
  const int version_ = binding_->version;
  void* const end_;
  const bool sends_;
  std::map<void*, int> registrations_;  // A plugin may give one handle several times.
  std::deque<Request> requests_;
  std::vector<Request*> spare_requests_;
};

}  // namespace

absl::Status Binding::Check(Result result, std::string_view call) const {
  if (result == 0) return absl::OkStatus();
  const std::string warning = TakePluginWarning();
  return {StatusCodeOf(result),
          absl::StrCat(call, " of the net plugin \"", absl::NullSafeStringView(table.name),
                       "\" failed with code ", result, warning.empty() ? "" : ": ", warning)};
}

std::unique_ptr<FabricEnd> AdoptEnd(std::shared_ptr<Binding> binding, void* end, bool sends) {
  return std::make_unique<End>(std::move(binding), end, sends);
}

}  // namespace rccl::plugin
