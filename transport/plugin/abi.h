// NCCL's net plugin ABI, versions 6 to 12. A plugin exports a Table as ncclNetPlugin_vN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "base/plugin_log.h"

namespace rccl::plugin {

inline constexpr int kOldestVersion = 6;
inline constexpr int kNewestVersion = 12;

using Result = int;  // An ncclResult_t.

// Kinds of memory, and bits of Properties::memory_kinds.
inline constexpr int kHostMemory = 1;
inline constexpr int kGpuMemory = 2;
inline constexpr int kDmaBuf = 4;

struct Config {
  int traffic_class = -1;
};

constexpr int MostMembers(int version) { return version >= 12 ? 8 : 4; }

template <int kVersion>
struct Members {
  int count;
  int nics[MostMembers(kVersion)];
};

template <int kVersion>
struct Properties {
  // Takes no room before version kFirst. Empty members of one type would need separate addresses.
  template <int kLine>
  struct Absent {};
  template <int kFirst, typename T, int kLine>
  using Since = std::conditional_t<kVersion >= kFirst, T, Absent<kLine>>;

  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds;
  [[no_unique_address]] Since<8, int, __LINE__> registration_is_global;
  [[no_unique_address]] Since<9, int, __LINE__> forces_flush;
  int speed_mbit_s;
  int port;
  float latency_us;
  int max_connections;
  int max_group_buffers;
  [[no_unique_address]] Since<7, int, __LINE__> device_type;  // Unless 0, kernels must do a part.
  [[no_unique_address]] Since<7, int, __LINE__> device_version;
  [[no_unique_address]] Since<9, Members<kVersion>, __LINE__> members;
  [[no_unique_address]] Since<9, size_t, __LINE__> max_message_bytes;
  [[no_unique_address]] Since<9, size_t, __LINE__> max_collective_bytes;
  [[no_unique_address]] Since<11, int, __LINE__> max_request_batch;
  [[no_unique_address]] Since<12, int16_t, __LINE__> rail;
  [[no_unique_address]] Since<12, int16_t, __LINE__> plane;
};

// A function whose parameters depend on the version.
class Varying {
 public:
  Varying() = default;
  template <typename... Parameters>
  explicit Varying(Result (*function)(Parameters...))
      : function_(reinterpret_cast<void (*)()>(function)) {}

  explicit operator bool() const { return function_ != nullptr; }
  // Integers must have the parameters' very types.
  template <typename... Arguments>
  __attribute__((no_sanitize("function"))) Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(function_)(arguments...);
  }

 private:
  void (*function_)() = nullptr;
};

// An older version's ends early.
struct Table {
  const char* name;
  Varying init;
  Result (*count_nics)(int* count);
  Varying get_properties;
  Varying listen;
  Varying connect;
  Varying accept;
  Varying register_memory;
  Result (*register_dma_buf)(void* end, void* data, size_t size_bytes, int kind, uint64_t offset,
                             int descriptor, void** registration);  // May be null.
  Result (*deregister)(void* end, void* registration);
  Varying send;
  Varying receive;
  Result (*flush)(void* end, int count, void** data, int* sizes, void** registrations,
                  void** request);
  Result (*test)(void* request, int* done, int* sizes);
  Result (*close_sender)(void* end);
  Result (*close_receiver)(void* end);
  Result (*close_listener)(void* listener);
  // From version 7. These and the rest may be null.
  Varying get_device_registration;
  Varying receive_consumed;
  // From version 9.
  Varying fuse;
  // From version 11.
  Result (*finalize)(void* context);
  Varying set_attributes;
};

}  // namespace rccl::plugin
