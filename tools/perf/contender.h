// A library that is being timed.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/perf/action.h"
#include "tools/perf/call.h"

namespace rccl::perf {

struct ContenderInfo {
  std::string path;
  std::string version;
  std::string settings;  // Those for this contender alone.
};

// The memory in which a rank's operands lie. Borrowed.
struct Buffers {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
};

struct Operands {
  std::byte* send = nullptr;
  std::byte* receive = nullptr;
  void* stream = nullptr;
  DataType encoding = DataType::kFloat32;  // What the device means by the call's type.
};

// A library's own allocator, and its way of being told about buffers.
class Registrar {
 public:
  virtual ~Registrar() = default;

  // On the current device.
  virtual absl::StatusOr<std::byte*> Allocate(size_t size_bytes) = 0;
  virtual absl::Status Free(std::byte* data) = 0;

  // Collective. Returns the action that undoes it, once. A library that declines is an error.
  virtual absl::StatusOr<Action> Register(std::span<std::byte> buffer) = 0;
};

// One rank's communicator. Destroying it may wait for the other ranks.
class Contender {
 public:
  virtual ~Contender() = default;

  virtual ContenderInfo info() const = 0;

  // Null if the contender takes its buffers as they are.
  virtual Registrar* registrar() { return nullptr; }

  // The same on every rank.
  virtual bool Supports(const Call& call) const = 0;

  // An action that makes the call on each of `group`, as one group, and does nothing else. It must
  // not outlive the contender.
  virtual absl::StatusOr<Action> Bind(const Call& call, std::vector<Operands> group) = 0;
};

}  // namespace rccl::perf
