#include "transport/fabric/test_link.h"

#include <algorithm>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "base/status.h"

namespace rccl {

ScopedVariables::ScopedVariables(Variables variables) : variables_(std::move(variables)) {
  for (const auto& [name, value] : variables_) setenv(name.c_str(), value.c_str(), 1);
}

ScopedVariables::~ScopedVariables() {
  for (const auto& [name, value] : variables_) unsetenv(name.c_str());
}

TestBuffer::TestBuffer(FabricEnd& end, Bytes content, bool on_gpu)
    : bytes(std::move(content)), end_(end) {
  const absl::StatusOr<void*> made = end.Register({.bytes = bytes, .on_gpu = on_gpu});
  if (!made.ok()) Log(LogLevel::kError, made.status().message());
  RCCL_CHECK(made.ok());
  registration_ = *made;
}

TestBuffer::~TestBuffer() { RCCL_CHECK(end_.Deregister(registration_).ok()); }

absl::StatusOr<FabricRequest*> PostSoon(FabricEnd& end, std::span<const FabricBuffer> buffers) {
  FabricRequest* request = nullptr;
  RETURN_IF_ERROR(Drive([&]() -> absl::StatusOr<bool> {
    ASSIGN_OR_RETURN(request, end.Post(buffers));
    return request != nullptr;
  }));
  return request;
}

absl::StatusOr<std::vector<int>> AwaitAll(std::vector<FabricRequest*> requests) {
  std::vector<int> first_sizes(requests.size());
  RETURN_IF_ERROR(Drive([&]() -> absl::StatusOr<bool> {
    for (size_t i = 0; i < requests.size(); ++i) {
      if (requests[i] == nullptr) continue;
      int sizes[kMaxGroupBuffers] = {-1};
      ASSIGN_OR_RETURN(const bool done, requests[i]->Test(sizes));
      if (done) requests[i] = nullptr;
      first_sizes[i] = sizes[0];
    }
    return std::ranges::count(requests, nullptr) == std::ssize(requests);
  }));
  return first_sizes;
}

absl::StatusOr<TestLink> TestLink::Connect(Fabric& sending, int from, Fabric& receiving, int to,
                                           std::optional<int> traffic_class) {
  NetHandle handle;
  ASSIGN_OR_RETURN(const auto listener, receiving.Listen(to, handle));
  ASSIGN_OR_RETURN(const auto connector, sending.Connect(from, handle, traffic_class));
  TestLink link;
  RETURN_IF_ERROR(Drive([&]() -> absl::StatusOr<bool> {
    if (link.sender == nullptr) {
      ASSIGN_OR_RETURN(link.sender, connector->Finish());
    }
    if (link.receiver == nullptr) {
      ASSIGN_OR_RETURN(link.receiver, listener->Finish());
    }
    return link.sender != nullptr && link.receiver != nullptr;
  }));
  return link;
}

absl::Status TestLink::Move(const FabricBuffer& message, const FabricBuffer& room) const {
  ASSIGN_OR_RETURN(FabricRequest* const receive, PostSoon(*receiver, room));
  ASSIGN_OR_RETURN(FabricRequest* const send, PostSoon(*sender, message));
  ASSIGN_OR_RETURN(const std::vector<int> sizes, AwaitAll({send, receive}));
  if (sizes == std::vector(2, static_cast<int>(message.bytes.size()))) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat(message.bytes.size(), " bytes went as ", sizes[0], " and came as ", sizes[1]));
}

absl::Status TestLink::Exchange(size_t size_bytes, uint32_t seed) const {
  constexpr size_t kMargin = 67;
  TestBuffer from(*sender, Pattern(size_bytes + kMargin, seed));
  TestBuffer to(*receiver, Bytes(size_bytes + 2 * kMargin, std::byte{0xee}));
  Bytes expected = to.bytes;
  std::copy_n(from.bytes.begin() + kMargin, size_bytes, expected.begin() + kMargin);
  RETURN_IF_ERROR(Move(from.Part(kMargin, size_bytes), to.Part(kMargin, size_bytes + kMargin / 2)));
  if (Same(to.bytes, expected)) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("a message of ", size_bytes, " bytes came wrong"));
}

}  // namespace rccl
