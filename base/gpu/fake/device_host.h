// device.h for the fake GPU, where a block is an OS thread and its threads are fibers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/gpu/fake/block_state.h"
#include "base/gpu/fake/kernel_registry.h"
#include "toolchain/device.h"

#define DEVICE_FUNCTION inline
// The section lets a starting block find these variables and fill them with garbage.
#define DEVICE_SHARED __attribute__((section("rccl_device_shared"))) thread_local

// NOLINTBEGIN(bugprone-macro-parentheses): `Type` is a type.
#define DEVICE_KERNEL(name, Type)                                                              \
  static void name(const Type& argument);                                                      \
  static const ::rccl::gpu::fake::HostKernel name##_registration(                              \
      #name, sizeof(Type), [](const void* bytes) { name(*static_cast<const Type*>(bytes)); }); \
  static void name(const Type& argument)
// NOLINTEND(bugprone-macro-parentheses)

namespace rccl::gpu::fake {

// `pointer`, once it is known that the device may touch kBytes there. A flag is a store that
// another device's kernel may be waiting for.
template <size_t kBytes, bool kFlag = false, typename T>
__attribute__((no_sanitize("address", "thread", "undefined"))) inline T* Checked(T* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const uint32_t hash = static_cast<uint32_t>(address >> 14) * 0x9e3779b1U >> 25;
  static_assert(BlockState::kWindows == 1 << (32 - 25));
  Window& window = block_state.windows[hash];
  if (address % kBytes != 0 || address < window.begin || (address | (kBytes - 1)) >= window.end)
      [[unlikely]] {
    FindWindow(address, kBytes, window);
  }
  if (kFlag && window.cached_by_peer) [[unlikely]] {
    FaultOnCachedFlag(address);
  }
  if constexpr (!__is_const(T)) block_state.stored = true;
  return reinterpret_cast<T*>(address + window.shift);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace rccl::gpu::fake

// Inlined, so that a sanitizer's report names the kernel's line.
#define RCCL_PRIMITIVE inline __attribute__((always_inline))

namespace device {

inline constexpr bool kKernelsEndWithRelease = false;

RCCL_PRIMITIVE uint32_t ThreadIndex() { return rccl::gpu::fake::block_state.thread_index; }
RCCL_PRIMITIVE uint32_t BlockIndex() { return rccl::gpu::fake::block_state.block_index; }
RCCL_PRIMITIVE uint32_t BlockSize() { return rccl::gpu::fake::block_state.block_size; }
RCCL_PRIMITIVE uint32_t BlockCount() { return rccl::gpu::fake::block_state.block_count; }
RCCL_PRIMITIVE uint32_t WaveSize() { return rccl::gpu::fake::block_state.wave_size; }

RCCL_PRIMITIVE void Barrier() { rccl::gpu::fake::WaitAtBarrier(); }
RCCL_PRIMITIVE void WaveBarrier() { rccl::gpu::fake::WaitForWave(); }
RCCL_PRIMITIVE void Pause() { rccl::gpu::fake::PauseThread(); }

RCCL_PRIMITIVE Vector FromLaneBefore(Vector value) { return rccl::gpu::fake::PassAlongWave(value); }

RCCL_PRIMITIVE uint32_t Pinned(uint32_t value) { return value; }

RCCL_PRIMITIVE uint64_t LoadRelaxed(const uint64_t* from) {
  return __atomic_load_n(rccl::gpu::fake::Checked<8>(from), __ATOMIC_RELAXED);
}

RCCL_PRIMITIVE uint64_t LoadSettled(const uint64_t* from) { return LoadRelaxed(from); }
RCCL_PRIMITIVE uint64_t LoadCached(const uint64_t* from) { return LoadRelaxed(from); }

RCCL_PRIMITIVE void StoreRelaxed(uint64_t* to, uint64_t value) {
  __atomic_store_n(rccl::gpu::fake::Checked<8, true>(to), value, __ATOMIC_RELAXED);
}

RCCL_PRIMITIVE uint64_t LoadAcquire(const uint64_t* from) {
  return __atomic_load_n(rccl::gpu::fake::Checked<8>(from), __ATOMIC_ACQUIRE);
}

RCCL_PRIMITIVE void StoreRelease(uint64_t* to, uint64_t value) {
  __atomic_store_n(rccl::gpu::fake::Checked<8, true>(to), value, __ATOMIC_RELEASE);
}

RCCL_PRIMITIVE void StoreAfterLoads(uint64_t* to, uint64_t value) { StoreRelease(to, value); }

RCCL_PRIMITIVE uint64_t Exchange(uint64_t* word, uint64_t value) {
  return __atomic_exchange_n(rccl::gpu::fake::Checked<8>(word), value, __ATOMIC_ACQUIRE);
}

RCCL_PRIMITIVE Pair LoadPair(const Pair* from) {
  const auto* halves = rccl::gpu::fake::Checked<16>(reinterpret_cast<const uint64_t*>(from));
  return Pair{__atomic_load_n(halves, __ATOMIC_RELAXED),
              __atomic_load_n(halves + 1, __ATOMIC_RELAXED)};
}

RCCL_PRIMITIVE void StorePair(Pair* to, Pair value) {
  auto* halves = rccl::gpu::fake::Checked<16, true>(reinterpret_cast<uint64_t*>(to));
  __atomic_store_n(halves, value[0], __ATOMIC_RELAXED);
  __atomic_store_n(halves + 1, value[1], __ATOMIC_RELAXED);
}

using AliasingVector = uint32_t __attribute__((vector_size(16), may_alias));

RCCL_PRIMITIVE Vector Load16(const void* from) {
  return *static_cast<const AliasingVector*>(rccl::gpu::fake::Checked<16>(from));
}

RCCL_PRIMITIVE void Store16(void* to, Vector value) {
  *static_cast<AliasingVector*>(rccl::gpu::fake::Checked<16>(to)) = value;
}

template <typename T>
RCCL_PRIMITIVE T Load(const T* from) {
  T value;
  __builtin_memcpy(&value, rccl::gpu::fake::Checked<sizeof(T)>(from), sizeof(T));
  return value;
}

template <typename T>
RCCL_PRIMITIVE void Store(T* to, T value) {
  __builtin_memcpy(rccl::gpu::fake::Checked<sizeof(T)>(to), &value, sizeof(T));
}

}  // namespace device

#undef RCCL_PRIMITIVE
