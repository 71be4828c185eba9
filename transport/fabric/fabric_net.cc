#include "transport/fabric/fabric_net.h"

#include <deque>
#include <utility>

#include "base/log.h"
#include "base/status.h"

namespace rccl {
namespace {

// `Interface` is NetSender or NetReceiver.
template <typename Interface>
class OrderedEnd : public Interface {
 public:
  explicit OrderedEnd(std::unique_ptr<FabricEnd> end) : end_(std::move(end)) {}

  absl::Status Register(std::span<std::byte> memory) final {
    ASSIGN_OR_RETURN(registration_, end_->Register({.bytes = memory}));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Post(NetPieces pieces) final {
    RCCL_CHECK(pieces.size() == 1);
    if (requests_.size() == kMaxNetRequests) return false;
    const FabricBuffer buffer{.bytes = pieces[0], .registration = registration_};
    ASSIGN_OR_RETURN(FabricRequest* const request, end_->Post({&buffer, 1}));
    if (request != nullptr) requests_.push_back(request);
    return request != nullptr;
  }

 protected:
  absl::StatusOr<std::optional<size_t>> TestOldest() {
    if (requests_.empty()) return std::nullopt;
    int size_bytes = 0;
    ASSIGN_OR_RETURN(const bool done, requests_.front()->Test(&size_bytes));
    if (!done) return std::nullopt;
    requests_.pop_front();
    return static_cast<size_t>(size_bytes);
  }

 private:
  const std::unique_ptr<FabricEnd> end_;
  void* registration_ = nullptr;
  std::deque<FabricRequest*> requests_;
};

class Sender final : public OrderedEnd<NetSender> {
 public:
  using OrderedEnd::OrderedEnd;
  absl::StatusOr<bool> Test() override {
    ASSIGN_OR_RETURN(const std::optional<size_t> size_bytes, TestOldest());
    return size_bytes.has_value();
  }
};

class Receiver final : public OrderedEnd<NetReceiver> {
 public:
  using OrderedEnd::OrderedEnd;
  absl::StatusOr<std::optional<size_t>> Test() override { return TestOldest(); }
};

struct Listener final : NetListener {
  const NetHandle& handle() const override { return own_handle; }
  absl::StatusOr<std::unique_ptr<NetReceiver>> Accept() override {
    ASSIGN_OR_RETURN(std::unique_ptr<FabricEnd> end, opening->Finish());
    return end == nullptr ? nullptr : std::make_unique<Receiver>(std::move(end));
  }

  NetHandle own_handle{};
  std::unique_ptr<FabricOpening> opening;
};

struct Connector final : NetConnector {
  absl::StatusOr<std::unique_ptr<NetSender>> Finish() override {
    ASSIGN_OR_RETURN(std::unique_ptr<FabricEnd> end, opening->Finish());
    return end == nullptr ? nullptr : std::make_unique<Sender>(std::move(end));
  }

  std::unique_ptr<FabricOpening> opening;
};

class FabricNet final : public Net {
 public:
  FabricNet(std::shared_ptr<Fabric> fabric, int nic, std::optional<int> traffic_class)
      : fabric_(std::move(fabric)), nic_(nic), traffic_class_(traffic_class) {}

  bool needs_registration() const override { return true; }

  absl::StatusOr<std::unique_ptr<NetListener>> Listen() override {
    auto listener = std::make_unique<Listener>();
    ASSIGN_OR_RETURN(listener->opening, fabric_->Listen(nic_, listener->own_handle));
    return listener;
  }

  absl::StatusOr<std::unique_ptr<NetConnector>> Connect(const NetHandle& handle) override {
    auto connector = std::make_unique<Connector>();
    ASSIGN_OR_RETURN(connector->opening, fabric_->Connect(nic_, handle, traffic_class_));
    return connector;
  }

 private:
  const std::shared_ptr<Fabric> fabric_;
  const int nic_;
  const std::optional<int> traffic_class_;
};

}  // namespace

std::unique_ptr<Net> MakeFabricNet(std::shared_ptr<Fabric> fabric, int nic,
                                   std::optional<int> traffic_class) {
  return std::make_unique<FabricNet>(std::move(fabric), nic, traffic_class);
}

}  // namespace rccl
