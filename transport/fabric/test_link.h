// Both ends of a connection on one thread, so a call that blocks shows as a hang.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "transport/fabric/fabric.h"
#include "transport/net/test_tools.h"

namespace rccl {

using Variables = std::vector<std::pair<std::string, std::string>>;

// Sets them for its lifetime, and leaves them unset.
class ScopedVariables {
 public:
  explicit ScopedVariables(Variables variables);
  ScopedVariables(const ScopedVariables&) = delete;
  ScopedVariables& operator=(const ScopedVariables&) = delete;
  ~ScopedVariables();

 private:
  const Variables variables_;
};

// Memory that is registered on an end, which must outlive it.
class TestBuffer {
 public:
  TestBuffer(FabricEnd& end, Bytes content, bool on_gpu = false);
  TestBuffer(const TestBuffer&) = delete;
  TestBuffer& operator=(const TestBuffer&) = delete;
  ~TestBuffer();

  FabricBuffer Part(size_t offset, size_t size_bytes, int tag = 0) {
    return {std::span(bytes).subspan(offset, size_bytes), tag, registration_};
  }
  FabricBuffer Whole(int tag = 0) { return Part(0, bytes.size(), tag); }

  Bytes bytes;

 private:
  FabricEnd& end_;
  void* registration_ = nullptr;
};

// Repeats the call until it is taken.
absl::StatusOr<FabricRequest*> PostSoon(FabricEnd& end, std::span<const FabricBuffer> buffers);
inline absl::StatusOr<FabricRequest*> PostSoon(FabricEnd& end, const FabricBuffer& buffer) {
  return PostSoon(end, {&buffer, 1});
}
// Tests all in turn until they are done. Returns the first size of each.
absl::StatusOr<std::vector<int>> AwaitAll(std::vector<FabricRequest*> requests);

struct TestLink {
  static absl::StatusOr<TestLink> Connect(Fabric& fabric, int from, int to,
                                          std::optional<int> traffic_class = std::nullopt) {
    return Connect(fabric, from, fabric, to, traffic_class);
  }
  static absl::StatusOr<TestLink> Connect(Fabric& sending, int from, Fabric& receiving, int to,
                                          std::optional<int> traffic_class = std::nullopt);

  // Moves one message, and checks the sizes that both ends report.
  absl::Status Move(const FabricBuffer& message, const FabricBuffer& room) const;
  // The same with new buffers, and checks every byte of the message and around it.
  absl::Status Exchange(size_t size_bytes, uint32_t seed = 1) const;

  std::unique_ptr<FabricEnd> sender;
  std::unique_ptr<FabricEnd> receiver;
};

}  // namespace rccl
