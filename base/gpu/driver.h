// The function table that stands between the one GPU implementation and a vendor's runtime.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/backend.h"
#include "base/unique_fd.h"

namespace rccl::gpu {

// The runtime's own handles. A Stream is the application's hipStream_t or cudaStream_t.
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Module = struct OpaqueModule*;
using Kernel = struct OpaqueKernel*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using GraphExec = struct OpaqueGraphExec*;
using Physical = struct OpaquePhysical*;  // Memory of the virtual memory API.
using Context = struct OpaqueContext*;    // A CUcontext; under HIP it stands for a device.

using IpcHandle = std::array<std::byte, 64>;
using Uuid = std::array<uint8_t, 16>;

struct DeviceProperties {
  std::string name;
  std::string architecture;  // "sm_90", "gfx942"
  Uuid uuid{};
  std::string pci_bus_id;  // "0000:1b:00.0", lower case
  int compute_units = 0;
  int wave_size = 0;
  int max_block_threads = 0;
  bool virtual_memory = false;  // With POSIX descriptors, as far as the runtime claims.
  // Whether the runtime claims that Driver::RunWordSteps works, and that it can be captured.
  bool word_steps = false;
  bool word_steps_in_graphs = false;
};

// One kernel source, compiled for each vendor. The fake GPU finds kernels by name instead.
struct KernelImages {
  const void* amd = nullptr;
  const void* nvidia = nullptr;
};

struct Capture {
  uint64_t id = 0;
  Graph graph = nullptr;
  // What the stream's next node will depend on. Valid until the stream's next call.
  std::span<const GraphNode> dependencies;
};

// Whether other devices write the memory while a kernel of its owner reads it. AMD needs uncached
// memory for that.
enum class Coherence : uint8_t { kPrivate, kPeerWritten };

// One allocation of plain memory, or one mapping of virtual memory.
struct Allocation {
  std::byte* data = nullptr;
  size_t size_bytes = 0;
  int device = 0;  // Whose memory it is, if the process sees that device.
};

// A stream memory operation, on an aligned word of registered host memory.
struct WordStep {
  enum Kind : uint8_t { kWrite, kAwaitEqual };
  Kind kind;
  uint64_t* address;  // As kernels would use it.
  uint64_t value;
};
inline constexpr size_t kMaxWordSteps = 64;

// Each function is one or two calls of the runtime. All are thread-safe, and
// act on the calling thread's current context unless they take a device. A failure is kAborted
// (kResourceExhausted when out of memory, kUnimplemented when this runtime lacks the call), names
// the runtime's function and error, and leaves no pending error behind; a pending error of the
// application's is kept wherever the runtime allows.
//
// Free*, Unmap, Map, CloseIpc, OpenIpc, *RegisterHost, LoadModule, FindKernel and UnloadModule may
// wait for every running kernel of the device.
class Driver {
 public:
  virtual ~Driver() = default;

  // kHip or kCuda: whose ways this table has.
  virtual Backend backend() const = 0;

  // Devices and contexts.
  virtual absl::StatusOr<int> DeviceCount() = 0;
  virtual absl::StatusOr<DeviceProperties> Properties(int device) = 0;
  virtual absl::StatusOr<bool> CanAccessPeer(int device, int peer) = 0;
  // Device 0 on a thread that has chosen none.
  virtual absl::StatusOr<int> CurrentDevice() = 0;
  // The context that the vendor's runtime API uses for `device`. Counted.
  virtual absl::StatusOr<Context> RetainContext(int device) = 0;
  virtual absl::Status ReleaseContext(int device) = 0;
  // Makes `context` (possibly null) current and returns the one that was. Cheap when they are
  // equal.
  virtual absl::StatusOr<Context> SwapContext(Context context) = 0;
  // Succeeds if access is enabled already.
  virtual absl::Status EnablePeerAccess(Context peer) = 0;

  // Plain memory and legacy IPC. A handle cannot be opened by the process that made it.
  virtual absl::StatusOr<void*> Allocate(size_t size_bytes, Coherence coherence) = 0;
  virtual absl::Status Free(void* address) = 0;
  virtual absl::StatusOr<IpcHandle> ExportIpc(void* address) = 0;
  virtual absl::StatusOr<void*> OpenIpc(const IpcHandle& handle) = 0;
  virtual absl::Status CloseIpc(void* address) = 0;
  // Pins host pages for every device, coherently, and returns their address in kernels.
  virtual absl::StatusOr<void*> RegisterHost(void* address, size_t size_bytes) = 0;
  virtual absl::Status UnregisterHost(void* address) = 0;
  // Whether the runtime knows `address` as memory that a kernel may touch.
  virtual bool IsAccessible(const void* address) = 0;
  virtual absl::StatusOr<size_t> FreeBytes() = 0;
  // Of the device memory at `address`. Any other address is an error.
  virtual absl::StatusOr<Allocation> AllocationAt(const void* address) = 0;
  // A number that no other allocation of the process ever has; nothing if there is none at
  // `address`. Quick, needs no current context, and may be called during a capture.
  virtual std::optional<uint64_t> AllocationId(const void* address) = 0;

  // Virtual memory. Sizes are multiples of the granularity. CreatePhysical is kUnimplemented where
  // it cannot give the coherence.
  virtual absl::StatusOr<size_t> Granularity(int device) = 0;
  virtual absl::StatusOr<Physical> CreatePhysical(int device, size_t size_bytes,
                                                  Coherence coherence) = 0;
  virtual absl::Status ReleasePhysical(Physical physical) = 0;
  // What is mapped at `address`, to be released. An error for plain memory.
  virtual absl::StatusOr<Physical> RetainPhysical(void* address) = 0;
  virtual absl::StatusOr<UniqueFd> ExportPhysical(Physical physical) = 0;
  virtual absl::StatusOr<Physical> ImportPhysical(int fd) = 0;
  virtual absl::StatusOr<void*> ReserveAddresses(size_t size_bytes) = 0;
  virtual absl::Status FreeAddresses(void* address, size_t size_bytes) = 0;
  virtual absl::Status Map(void* address, size_t size_bytes, Physical physical) = 0;
  virtual absl::Status AllowAccess(void* address, size_t size_bytes, int device) = 0;
  virtual absl::Status Unmap(void* address, size_t size_bytes) = 0;

  // Streams. A new one does not synchronise with the null stream.
  virtual absl::StatusOr<Stream> CreateStream() = 0;
  virtual absl::Status DestroyStream(Stream stream) = 0;
  virtual absl::Status Synchronize(Stream stream) = 0;
  virtual absl::StatusOr<bool> StreamDone(Stream stream) = 0;
  // A number that no other stream of the process ever has; nothing if the runtime has none. Not
  // for a capturing stream, for which CUDA may refuse the call: ask CaptureOf first.
  virtual std::optional<uint64_t> StreamId(Stream stream) = 0;
  // Between any two kinds of memory.
  virtual absl::Status Copy(void* to, const void* from, size_t size_bytes, Stream stream) = 0;
  virtual absl::Status Fill(void* to, uint8_t value, size_t size_bytes, Stream stream) = 0;
  // At most kMaxWordSteps, one after the other, with no kernel of ours: HIP may use small ones of
  // its own. A write follows all that the stream did before it, for every observer.
  virtual absl::Status RunWordSteps(std::span<const WordStep> steps, Stream stream) = 0;

  // Events.
  virtual absl::StatusOr<Event> CreateEvent(bool timing) = 0;
  virtual absl::Status DestroyEvent(Event event) = 0;
  virtual absl::Status Record(Event event, Stream stream) = 0;
  virtual absl::Status WaitEvent(Stream stream, Event event) = 0;
  // True for an event that was never recorded.
  virtual absl::StatusOr<bool> EventDone(Event event) = 0;
  virtual absl::StatusOr<float> ElapsedMilliseconds(Event start, Event stop) = 0;

  // Kernels. FindKernel loads the code, so that a first launch waits for nothing.
  virtual absl::StatusOr<Module> LoadModule(const KernelImages& images) = 0;
  virtual absl::Status UnloadModule(Module module) = 0;
  virtual absl::StatusOr<Kernel> FindKernel(Module module, const char* name) = 0;
  // A kernel takes one struct by value; `argument` is all of its bytes, copied before the return.
  virtual absl::Status Launch(Kernel kernel, int blocks, int threads,
                              std::span<const std::byte> argument, Stream stream) = 0;
  // The same, but the GPU may set it up while the stream's last kernel ends. Not for a capture: the
  // graph would get a kind of edge that fails an application's older queries.
  virtual absl::Status LaunchEarly(Kernel kernel, int blocks, int threads,
                                   std::span<const std::byte> argument, Stream stream) {
    return Launch(kernel, blocks, threads, argument, stream);
  }

  // Graphs, as the library uses them.
  virtual absl::StatusOr<std::optional<Capture>> CaptureOf(Stream stream) = 0;
  virtual absl::Status AddCaptureDependency(Stream stream, GraphNode node) = 0;
  virtual absl::StatusOr<GraphNode> AddEventWaitNode(Graph graph, Event event) = 0;
  virtual absl::StatusOr<GraphNode> AddEventRecordNode(Graph graph, Event event) = 0;
  virtual absl::Status AddEdge(Graph graph, GraphNode from, GraphNode to) = 0;
  virtual absl::Status RemoveEdge(Graph graph, GraphNode from, GraphNode to) = 0;
  // While relaxed, this thread's calls do not invalidate a capture in progress. Returns the mode
  // to give back to RestoreCaptureMode.
  virtual absl::StatusOr<int> RelaxCaptureMode() = 0;
  virtual absl::Status RestoreCaptureMode(int mode) = 0;

  // Graphs, as tests and tools use them. Capture is in thread-local mode.
  virtual absl::Status BeginCapture(Stream stream) = 0;
  virtual absl::StatusOr<Graph> EndCapture(Stream stream) = 0;
  virtual absl::Status DestroyGraph(Graph graph) = 0;
  virtual absl::StatusOr<GraphExec> Instantiate(Graph graph) = 0;
  virtual absl::Status DestroyGraphExec(GraphExec exec) = 0;
  virtual absl::Status LaunchGraph(GraphExec exec, Stream stream) = 0;
};

}  // namespace rccl::gpu
