// What a kernel needs to compile for AMD GPUs, NVIDIA GPUs and the tests' fake GPU. It rests on
// compiler builtins alone, so the images depend on no ROCm or CUDA header. Include it before any
// standard header.
//
// Every variant defines, in namespace device:
//   ThreadIndex, BlockIndex, BlockSize, BlockCount, WaveSize
//   kKernelsEndWithRelease     whether peers see what earlier kernels wrote, with no fence
//   Barrier()                  all threads of the block meet, and see each other's accesses
//   WaveBarrier()              the same for the threads of a wave, which must be a whole one
//   FromLaneBefore(vector)     for all threads of such a wave; the first gets the last's
//   Pause()                    belongs in every spin loop
//   LoadRelaxed, StoreRelaxed  one whole uint64_t, at system scope
//   LoadSettled                a word of the host's, as it was at the launch or at any time since
//   LoadCached                 the same for a word of this GPU's, as earlier launches left it
//   LoadAcquire, StoreRelease  as the relaxed ones, ordering the block's accesses across a Barrier
//   StoreAfterLoads            a store that follows the loads whose values the block stored before
//                              a Barrier; it needs no fence, since those loads have returned
//   Exchange                   atomic on a uint64_t that only this GPU uses, with acquire
//   LoadPair, StorePair        16 aligned bytes at system scope, relaxed; only each half is whole
//   Load16, Store16            16 aligned bytes of bulk data, ordered by the flags around them
//   Load, Store                the same for an aligned integer of 1 to 8 bytes
//   Pinned(value)              a uint32_t that the compiler must keep, and not compute again
// and the macros
//   DEVICE_FUNCTION            before every function that a kernel calls
//   DEVICE_SHARED              before a local variable that the block shares; never initialised
//   DEVICE_KERNEL(name, Type)  begins a kernel whose one parameter is `const Type argument`
#pragma once

#if defined(__HIP__) || defined(__CUDA__)
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define DEVICE_FUNCTION __device__ inline __attribute__((always_inline))
#define DEVICE_SHARED __shared__
#endif

#include <cstdint>
#include <cstdlib>  // clang's device <new> expects malloc and free to be declared.

namespace device {

inline constexpr int kMaxBlockThreads = 1024;

using Pair = uint64_t __attribute__((vector_size(16)));
using Vector = uint32_t __attribute__((vector_size(16)));

}  // namespace device

#if defined(__HIP__)
#include "toolchain/device_amd.h"
#elif defined(__CUDA__)
#include "toolchain/device_nvidia.h"
#else
#include "base/gpu/fake/device_host.h"
#endif
