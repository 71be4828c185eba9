#include "base/gpu/cuda_driver.h"

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "base/dynamic_library.h"
#include "base/gpu/cuda_entries.h"
#include "base/gpu/entries.h"
#include "base/gpu/same_shape.h"
#include "base/gpu/shared_driver.h"
#include "base/status.h"
#include "cuda.h"

namespace rccl::gpu {
namespace {

// cuda.h renames functions by macro. A name that it renames is an older function in the driver,
// whose parameters are not the ones that the header shows.
#define RCCL_TEXT(symbol) #symbol
#define RCCL_HOLD(field, symbol, ...)                            \
  static_assert(std::string_view(#symbol) == RCCL_TEXT(symbol)); \
  static_assert(kSameShape<int(__VA_ARGS__), decltype(symbol)>);
#define RCCL_HOLD_SHARED(field, symbol, hip, ...)                \
  static_assert(std::string_view(#symbol) == RCCL_TEXT(symbol)); \
  static_assert(kSameShape<int(__VA_ARGS__), decltype(symbol)>);
RCCL_CUDA_ENTRIES(RCCL_HOLD)
RCCL_SHARED_ENTRIES(RCCL_HOLD_SHARED)
RCCL_LENDING_ENTRIES(RCCL_HOLD_SHARED)
static_assert(kSameShape<decltype(SharedEntries::stream_id)::Function, decltype(cuStreamGetId)>);

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kPeerAccessAlreadyEnabled == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
static_assert(kNotSupported == CUDA_ERROR_NOT_SUPPORTED);
static_assert(kIpcLazyEnablePeerAccess == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
static_assert(kHostRegisterPortable == CU_MEMHOSTREGISTER_PORTABLE);
static_assert(kHostRegisterMapped == CU_MEMHOSTREGISTER_DEVICEMAP);
static_assert(kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(kEventDisableTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kAddCaptureDependencies == CU_STREAM_ADD_CAPTURE_DEPENDENCIES);
static_assert(kCaptureModeThreadLocal == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
static_assert(kCaptureModeRelaxed == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kCaptureStatusNone == CU_STREAM_CAPTURE_STATUS_NONE);
static_assert(kCaptureStatusActive == CU_STREAM_CAPTURE_STATUS_ACTIVE);
static_assert(kAllocationPinned == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(kHandlePosixDescriptor == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
static_assert(kLocationDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kAccessReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kGranularityRecommended == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
static_assert(kPointerMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(kPointerBufferId == CU_POINTER_ATTRIBUTE_BUFFER_ID);
static_assert(kPointerDevice == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kMemoryOfDevice == CU_MEMORYTYPE_DEVICE);
static_assert(kMaxWordSteps < 256, "the limit of cuStreamBatchMemOp");
static_assert(sizeof(Uuid) == sizeof(CUuuid));
static_assert(offsetof(Location, device) == offsetof(CUmemLocation, id));
static_assert(sizeof(AllocationProperties) == sizeof(CUmemAllocationProp));
static_assert(offsetof(AllocationProperties, handle_types) ==
              offsetof(CUmemAllocationProp, requestedHandleTypes));
static_assert(offsetof(AllocationProperties, location) == offsetof(CUmemAllocationProp, location));
static_assert(sizeof(AccessDescription) == sizeof(CUmemAccessDesc));
static_assert(offsetof(AccessDescription, flags) == offsetof(CUmemAccessDesc, flags));

constexpr AttributeNumbers kAttributes = {
    .compute_units = CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
    .wave_size = CU_DEVICE_ATTRIBUTE_WARP_SIZE,
    .max_block_threads = CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
    .virtual_memory = CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED,
    .word_steps = CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
};

class CudaDriver final : public SharedDriver {
 public:
  CudaDriver(const SharedEntries& shared, const cuda::Entries& cuda)
      : SharedDriver(shared), cuda_(cuda) {}

  Backend backend() const override { return Backend::kCuda; }

  absl::StatusOr<DeviceProperties> Properties(int device) override {
    ASSIGN_OR_RETURN(DeviceProperties properties, SharedProperties(device, kAttributes));
    const auto attribute = [&](int number) {
      return Get(entries().device_attribute, number, device);
    };
    ASSIGN_OR_RETURN(const int major, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
    ASSIGN_OR_RETURN(const int minor, attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
    ASSIGN_OR_RETURN(const int descriptors,
                     attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
    properties.architecture = absl::StrCat("sm_", major, minor);
    if (descriptors == 0) properties.virtual_memory = false;
    properties.word_steps_in_graphs = properties.word_steps;
    return properties;
  }

  absl::StatusOr<int> CurrentDevice() override {
    ASSIGN_OR_RETURN(Context current, Get(cuda_.get_context));
    if (current == nullptr) return 0;
    return Get(cuda_.context_device);
  }

  absl::StatusOr<Context> RetainContext(int device) override {
    return Get(cuda_.retain_context, device);
  }

  absl::Status ReleaseContext(int device) override { return Call(cuda_.release_context, device); }

  absl::StatusOr<Context> SwapContext(Context context) override {
    ASSIGN_OR_RETURN(Context previous, Get(cuda_.get_context));
    if (previous != context) RETURN_IF_ERROR(Call(cuda_.set_context, context));
    return previous;
  }

  absl::Status EnablePeerAccess(Context peer) override {
    return Try(kPeerAccessAlreadyEnabled, cuda_.enable_peer, peer, 0).status();
  }

  bool IsAccessible(const void* address) override {
    unsigned type = 0;
    return entries().pointer_attribute.function(&type, kPointerMemoryType, address) == kSuccess &&
           type != 0;
  }

  absl::Status Copy(void* to, const void* from, size_t size_bytes, Stream stream) override {
    return Enqueue(cuda_.copy, to, from, size_bytes, stream);
  }

  // An image stays loaded: driver 580 leaks some 160 KiB of device memory and 60 KiB of heap each
  // time that the library's is unloaded. As a CUlibrary it survives a reset of the device.
  absl::StatusOr<Module> LoadModule(const KernelImages& images) override {
    if (images.nvidia == nullptr) return absl::InvalidArgumentError("there is no image for cuda");
    const absl::MutexLock lock(&mutex_);
    Module& library = libraries_[images.nvidia];
    if (library == nullptr) {
      ASSIGN_OR_RETURN(library, Get(cuda_.load_library, images.nvidia, nullptr, nullptr, 0, nullptr,
                                    nullptr, 0));
    }
    return library;
  }

  absl::Status UnloadModule(Module /*module*/) override { return absl::OkStatus(); }

  // Under lazy loading, too, the second call loads the kernel.
  absl::StatusOr<Kernel> FindKernel(Module module, const char* name) override {
    ASSIGN_OR_RETURN(cuda::AnyKernel kernel, Get(cuda_.find_kernel, module, name));
    ASSIGN_OR_RETURN(const Kernel found, Get(cuda_.kernel_here, kernel));
    ASSIGN_OR_RETURN(const int target,
                     Get(cuda_.kernel_attribute, CU_FUNC_ATTRIBUTE_PTX_VERSION, found));
    return std::bit_cast<Kernel>(std::bit_cast<uintptr_t>(found) |
                                 (target >= 90 ? kMayStartEarly : 0));
  }

  absl::Status Launch(Kernel kernel, int blocks, int threads, std::span<const std::byte> argument,
                      Stream stream) override {
    return SharedDriver::Launch(FunctionOf(kernel), blocks, threads, argument, stream);
  }

  absl::Status LaunchEarly(Kernel kernel, int blocks, int threads,
                           std::span<const std::byte> argument, Stream stream) override {
    if (FunctionOf(kernel) == kernel) return Launch(kernel, blocks, threads, argument, stream);
    CUlaunchAttribute early = {};
    early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    early.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config = {.gridDimX = static_cast<unsigned>(blocks),
                                   .gridDimY = 1,
                                   .gridDimZ = 1,
                                   .blockDimX = static_cast<unsigned>(threads),
                                   .blockDimY = 1,
                                   .blockDimZ = 1,
                                   .sharedMemBytes = 0,
                                   .hStream = reinterpret_cast<CUstream>(stream),
                                   .attrs = &early,
                                   .numAttrs = 1};
    void* arguments[] = {const_cast<std::byte*>(argument.data())};
    return Enqueue(cuda_.launch_with, &config, FunctionOf(kernel), arguments, nullptr);
  }

 private:
  // A bit of a Kernel: it waits for the stream's earlier ones by itself
  // (toolchain/device_nvidia.h).
  static constexpr uintptr_t kMayStartEarly = 1;

  static Kernel FunctionOf(Kernel kernel) {
    return std::bit_cast<Kernel>(std::bit_cast<uintptr_t>(kernel) & ~kMayStartEarly);
  }

  // A stream takes a hardware queue when it first gets work. In driver 580, threads that do so at
  // the same moment may take the same one, and a kernel is then held behind one that waits for it.
  Baton* BatonForStreams() override {
    int device = 0;
    if (cuda_.context_device.function(&device) != kSuccess) return nullptr;
    return &batons_[device % std::size(batons_)];
  }

  absl::Status EnqueueWordSteps(std::span<const WordStep> steps, Stream stream) override {
    CUstreamBatchMemOpParams batch[kMaxWordSteps];
    for (size_t i = 0; i < steps.size(); ++i) {
      const auto describe = [&](auto& operation, CUstreamBatchMemOpType type, unsigned flags) {
        operation.operation = type;
        operation.address = reinterpret_cast<uintptr_t>(steps[i].address);
        operation.value64 = steps[i].value;
        operation.flags = flags;
      };
      std::memset(&batch[i], 0, sizeof(batch[i]));
      if (steps[i].kind == WordStep::kWrite) {
        // By default a system-wide fence comes before the write.
        describe(batch[i].writeValue, CU_STREAM_MEM_OP_WRITE_VALUE_64,
                 CU_STREAM_WRITE_VALUE_DEFAULT);
      } else {
        describe(batch[i].waitValue, CU_STREAM_MEM_OP_WAIT_VALUE_64, CU_STREAM_WAIT_VALUE_EQ);
      }
    }
    return Enqueue(cuda_.batch_steps, stream, static_cast<unsigned>(steps.size()), batch, 0);
  }

  const cuda::Entries cuda_;
  Baton batons_[16];  // By device.
  absl::Mutex mutex_;
  std::map<const void*, Module> libraries_ ABSL_GUARDED_BY(mutex_);  // By image.
};

}  // namespace

bool CudaIsLoaded() {
  // The runtime API opens the driver only at its first call. Wheels put a hash after the name.
  return DynamicLibrary::LoadedPath("libcuda.so") || DynamicLibrary::LoadedPath("libcudart");
}

absl::StatusOr<std::unique_ptr<Driver>> LoadCudaDriver() {
  const std::string names[] = {"libcuda.so.1"};
  ASSIGN_OR_RETURN(const DynamicLibrary library, DynamicLibrary::Open(names));
  EntryFinder finder(library);
  SharedEntries shared;
  cuda::Entries own;
#define RCCL_FIND_SHARED(field, symbol, ...) finder.Required(shared.field, #symbol);
#define RCCL_FIND(field, symbol, ...) finder.Required(own.field, #symbol);
  RCCL_SHARED_ENTRIES(RCCL_FIND_SHARED)
  RCCL_LENDING_ENTRIES(RCCL_FIND_SHARED)
  RCCL_CUDA_ENTRIES(RCCL_FIND)
  finder.Required(shared.stream_id, "cuStreamGetId");
  RETURN_IF_ERROR(finder.Finish("a driver for CUDA 12.0 or later"));
  return std::make_unique<CudaDriver>(shared, own);
}

}  // namespace rccl::gpu
