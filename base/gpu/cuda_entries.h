// What we use of CUDA's driver API beyond entries.h.
#pragma once

#include <cstddef>

#include "base/gpu/entries.h"

namespace rccl::gpu::cuda {

// A CUkernel, which belongs to no context. A Module is a CUlibrary, which does not either.
using AnyKernel = struct OpaqueAnyKernel*;

// X(field, symbol, parameters...). A CUdevice is the device's ordinal.
#define RCCL_CUDA_ENTRIES(X)                                                                     \
  X(retain_context, cuDevicePrimaryCtxRetain, Context*, int)                                     \
  X(release_context, cuDevicePrimaryCtxRelease_v2, int)                                          \
  X(get_context, cuCtxGetCurrent, Context*)                                                      \
  X(set_context, cuCtxSetCurrent, Context)                                                       \
  X(context_device, cuCtxGetDevice, int*)                                                        \
  X(enable_peer, cuCtxEnablePeerAccess, Context, unsigned)                                       \
  X(batch_steps, cuStreamBatchMemOp_v2, Stream, unsigned, void*, unsigned)                       \
  X(load_library, cuLibraryLoadData, Module*, const void*, int*, void**, unsigned, int*, void**, \
    unsigned)                                                                                    \
  X(find_kernel, cuLibraryGetKernel, cuda::AnyKernel*, Module, const char*)                      \
  X(kernel_here, cuKernelGetFunction, Kernel*, cuda::AnyKernel)                                  \
  X(kernel_attribute, cuFuncGetAttribute, int*, int, Kernel)                                     \
  X(launch_with, cuLaunchKernelEx, const void*, Kernel, void**, void**)                          \
  X(copy, cuMemcpyAsync, void*, const void*, size_t, Stream)

struct Entries {
#define RCCL_DECLARE(field, symbol, ...) Entry<__VA_ARGS__> field;
  RCCL_CUDA_ENTRIES(RCCL_DECLARE)
#undef RCCL_DECLARE
};

}  // namespace rccl::gpu::cuda
