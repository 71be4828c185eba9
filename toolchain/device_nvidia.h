// device.h for NVIDIA GPUs. The atomic builtins lose their scope there, so this is inline PTX.
#pragma once

#define DEVICE_KERNEL(name, Type)                                                              \
  static DEVICE_FUNCTION void name##Body(const Type& argument);                                \
  extern "C" __global__ void __attribute__((launch_bounds(device::kMaxBlockThreads, 1))) name( \
      const __attribute__((grid_constant)) Type argument) {                                    \
    device::AwaitEarlierKernels();                                                             \
    name##Body(argument);                                                                      \
  }                                                                                            \
  static DEVICE_FUNCTION void name##Body(const Type& argument)

namespace device {

// Peers reach a GPU's memory through its own L2 cache, where a kernel leaves what it wrote.
inline constexpr bool kKernelsEndWithRelease = true;

// From sm_90 on, cuda_driver.cc lets a kernel start before the stream's last one has ended. Ours
// never let the next one in early: it could take the room of a kernel that a peer is waiting for.
DEVICE_FUNCTION void AwaitEarlierKernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Opaque, or all that follows from it would be worked out ahead of the outermost loop, and spill.
DEVICE_FUNCTION uint32_t ThreadIndex() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kMaxBlockThreads);
  return index;
}

DEVICE_FUNCTION uint32_t BlockIndex() { return __nvvm_read_ptx_sreg_ctaid_x(); }
DEVICE_FUNCTION uint32_t BlockSize() { return __nvvm_read_ptx_sreg_ntid_x(); }
DEVICE_FUNCTION uint32_t BlockCount() { return __nvvm_read_ptx_sreg_nctaid_x(); }
DEVICE_FUNCTION uint32_t WaveSize() { return 32; }

// Unlike barrier.sync, this form joins the parts of a wave. After a wait that they left at
// different times they would else stay apart, and run all that follows one after another, fences
// included.
DEVICE_FUNCTION void Barrier() { asm volatile("bar.sync 0;" ::: "memory"); }
DEVICE_FUNCTION void WaveBarrier() { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }
DEVICE_FUNCTION void Pause() {}

DEVICE_FUNCTION Vector FromLaneBefore(Vector value) {
  const int lane = static_cast<int>(ThreadIndex()) - 1;  // The hardware takes its low five bits.
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    value[i] = __nvvm_shfl_sync_idx_i32(~0U, static_cast<int>(value[i]), lane, 31);
  }
  return value;
}

DEVICE_FUNCTION uint32_t Pinned(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE_FUNCTION uint64_t LoadRelaxed(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE_FUNCTION uint64_t LoadSettled(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.global.nc.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE_FUNCTION uint64_t LoadCached(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.relaxed.cta.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE_FUNCTION void StoreRelaxed(uint64_t* to, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE_FUNCTION uint64_t LoadAcquire(const uint64_t* from) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(from) : "memory");
  return value;
}

DEVICE_FUNCTION void StoreRelease(uint64_t* to, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(to), "l"(value) : "memory");
}

DEVICE_FUNCTION void StoreAfterLoads(uint64_t* to, uint64_t value) { StoreRelaxed(to, value); }

DEVICE_FUNCTION uint64_t Exchange(uint64_t* word, uint64_t value) {
  asm volatile("atom.acquire.gpu.global.exch.b64 %0, [%1], %0;"
               : "+l"(value)
               : "l"(word)
               : "memory");
  return value;
}

DEVICE_FUNCTION Pair LoadPair(const Pair* from) {
  uint64_t low;
  uint64_t high;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(low), "=l"(high)
               : "l"(from)
               : "memory");
  return Pair{low, high};
}

DEVICE_FUNCTION void StorePair(Pair* to, Pair value) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to), "l"(value[0]),
               "l"(value[1])
               : "memory");
}

// Bulk data is read once, so it stays out of the first-level cache.
DEVICE_FUNCTION Vector Load16(const void* from) {
  uint32_t x;
  uint32_t y;
  uint32_t z;
  uint32_t w;
  asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
               : "l"(from));
  return Vector{x, y, z, w};
}

DEVICE_FUNCTION void Store16(void* to, Vector value) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(value[0]), "r"(value[1]),
               "r"(value[2]), "r"(value[3]));
}

template <typename T>
DEVICE_FUNCTION T Load(const T* from) {
  return *(const __attribute__((address_space(1))) T*)from;
}

template <typename T>
DEVICE_FUNCTION void Store(T* to, T value) {
  *(__attribute__((address_space(1))) T*)to = value;
}

}  // namespace device
