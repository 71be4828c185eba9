// device.h for AMD GPUs. The atomic builtins have system scope there.
#pragma once

#define DEVICE_KERNEL(name, Type)                                               \
  extern "C" __global__ void                                                    \
      __attribute__((amdgpu_flat_work_group_size(1, device::kMaxBlockThreads))) \
      name(const Type argument)

namespace device {

inline constexpr bool kKernelsEndWithRelease = false;

// Opaque, or all that follows from it would be worked out ahead of the outermost loop, and spill.
DEVICE_FUNCTION uint32_t ThreadIndex() {
  uint32_t index = __builtin_amdgcn_workitem_id_x();
  asm volatile("" : "+v"(index));
  __builtin_assume(index < kMaxBlockThreads);
  return index;
}

DEVICE_FUNCTION uint32_t BlockIndex() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE_FUNCTION uint32_t BlockSize() { return __builtin_amdgcn_workgroup_size_x(); }
DEVICE_FUNCTION uint32_t BlockCount() { return __builtin_amdgcn_grid_size_x() / BlockSize(); }
DEVICE_FUNCTION uint32_t WaveSize() { return __builtin_amdgcn_wavefrontsize(); }

// Waits for all that the wave has asked of global memory. The compiler cannot drop it.
DEVICE_FUNCTION void AwaitMemory() {
#if defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
#elif defined(__GFX10__) || defined(__GFX11__)
  asm volatile("s_waitcnt vmcnt(0)\ns_waitcnt_vscnt null, 0" ::: "memory");
#else
  asm volatile("s_wait_loadcnt 0\ns_wait_storecnt 0" ::: "memory");
#endif
}

DEVICE_FUNCTION void Barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  // A later release by another wave waits only for that wave's own stores, so each wave first
  // sees its own out of the compute unit.
  AwaitMemory();
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE_FUNCTION void WaveBarrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE_FUNCTION void Pause() { __builtin_amdgcn_s_sleep(1); }

DEVICE_FUNCTION Vector FromLaneBefore(Vector value) {
  const auto address = static_cast<int>(4 * ((ThreadIndex() - 1) % WaveSize()));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    value[i] = __builtin_amdgcn_ds_bpermute(address, static_cast<int>(value[i]));
  }
  return value;
}

DEVICE_FUNCTION uint32_t Pinned(uint32_t value) { return value; }

// Says that an address is global, which spares the slower flat instructions.
template <typename T>
DEVICE_FUNCTION auto* Global(T* address) {
  return (__attribute__((address_space(1))) T*)address;
}

DEVICE_FUNCTION uint64_t LoadRelaxed(const uint64_t* from) {
  return __atomic_load_n(Global(from), __ATOMIC_RELAXED);
}

DEVICE_FUNCTION uint64_t LoadSettled(const uint64_t* from) { return LoadRelaxed(from); }
DEVICE_FUNCTION uint64_t LoadCached(const uint64_t* from) { return LoadRelaxed(from); }

DEVICE_FUNCTION void StoreRelaxed(uint64_t* to, uint64_t value) {
  __atomic_store_n(Global(to), value, __ATOMIC_RELAXED);
}

DEVICE_FUNCTION uint64_t LoadAcquire(const uint64_t* from) {
  return __atomic_load_n(Global(from), __ATOMIC_ACQUIRE);
}

DEVICE_FUNCTION void StoreRelease(uint64_t* to, uint64_t value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  // The fence starts a write-back of the L2 cache, which the flag must not overtake. clang 20 drops
  // the wait for it wherever the wave has no load or store under way, as after a Barrier.
  AwaitMemory();
  StoreRelaxed(to, value);
}

DEVICE_FUNCTION void StoreAfterLoads(uint64_t* to, uint64_t value) { StoreRelaxed(to, value); }

DEVICE_FUNCTION uint64_t Exchange(uint64_t* word, uint64_t value) {
  return __hip_atomic_exchange(Global(word), value, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

DEVICE_FUNCTION Pair LoadPair(const Pair* from) {
  const auto* halves = reinterpret_cast<const uint64_t*>(from);
  return Pair{LoadRelaxed(halves), LoadRelaxed(halves + 1)};
}

DEVICE_FUNCTION void StorePair(Pair* to, Pair value) {
  auto* halves = reinterpret_cast<uint64_t*>(to);
  StoreRelaxed(halves, value[0]);
  StoreRelaxed(halves + 1, value[1]);
}

DEVICE_FUNCTION Vector Load16(const void* from) {
  return *Global(static_cast<const Vector*>(from));
}
DEVICE_FUNCTION void Store16(void* to, Vector value) { *Global(static_cast<Vector*>(to)) = value; }

template <typename T>
DEVICE_FUNCTION T Load(const T* from) {
  return *Global(from);
}

template <typename T>
DEVICE_FUNCTION void Store(T* to, T value) {
  *Global(to) = value;
}

}  // namespace device
