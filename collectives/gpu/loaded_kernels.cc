#include "collectives/gpu/loaded_kernels.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/gpu/scopes.h"
#include "base/status.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/gpu/kernels.h"

namespace rccl {
namespace {

constexpr int kMaxBlockThreads = 1024;  // What the kernels are compiled for.

}  // namespace

absl::StatusOr<std::shared_ptr<const LoadedKernels>> LoadedKernels::Load(gpu::Driver& driver,
                                                                         int ordinal) {
  auto loaded = std::make_shared<LoadedKernels>();
  ASSIGN_OR_RETURN(loaded->device, gpu::GpuDevice::Open(driver, ordinal));
  const gpu::SetupScope scope(driver, loaded->device->context());
  RETURN_IF_ERROR(scope.status());
  absl::StatusOr<gpu::OwnedModule> module = gpu::OwnedModule::Create(
      driver, loaded->device->context(), {.amd = kKernelsAmd, .nvidia = kKernelsNvidia});
  if (!module.ok()) {
    return WithContext(module.status(), absl::StrCat("loading the kernels for ",
                                                     loaded->device->properties().architecture));
  }
  loaded->module = *std::move(module);
  loaded->block_threads = static_cast<int>(std::bit_floor<unsigned>(
      std::min(loaded->device->properties().max_block_threads, kMaxBlockThreads)));

  struct Entry {
    gpu::Kernel* kernel;
    const char* name;
    size_t argument_bytes;
  };
  const Entry entries[] = {{&loaded->packets[0], "ncclPackets2", sizeof(PacketArguments)},
                           {&loaded->packets[1], "ncclPackets4", sizeof(PacketArguments)},
                           {&loaded->packets[2], "ncclPackets8", sizeof(PacketArguments)},
                           {&loaded->parcels, "ncclParcels", sizeof(ParcelArguments)},
                           {&loaded->parcel_sums, "ncclParcelSums", sizeof(ParcelArguments)},
                           {&loaded->batches[0], "ncclBatch2", sizeof(BatchArguments)},
                           {&loaded->batches[1], "ncclBatch4", sizeof(BatchArguments)},
                           {&loaded->batches[2], "ncclBatch8", sizeof(BatchArguments)},
                           {&loaded->plan, "ncclPlan", sizeof(PlanArguments)},
                           {&loaded->short_plan, "ncclShortPlan", sizeof(ShortPlanArguments)},
                           {&loaded->direct, "ncclDirect", sizeof(LoneDirectArguments)},
                           {&loaded->group, "ncclGroup", sizeof(GroupArguments)},
                           {&loaded->messages, "ncclSendRecv", sizeof(MessageArguments)},
                           {&loaded->mail, "ncclMail", sizeof(MailArguments)},
                           {&loaded->signals, "ncclSignals", sizeof(SignalArguments)},
                           {&loaded->root_copies, "ncclRootCopies", sizeof(RootArguments)},
                           {&loaded->bias, "ncclBias", sizeof(BiasArguments)},
                           {&loaded->argument_piece, "ncclArgumentPiece", sizeof(ArgumentPiece)}};
  // Each kernel runs once now, with arguments of zeros, which ask for nothing. Without this, CUDA
  // sometimes holds a rank's very first launch behind the waiting kernels of ranks that share its
  // context, which is a deadlock.
  ASSIGN_OR_RETURN(const auto stream, gpu::OwnedStream::Create(driver, loaded->device->context()));
  for (const auto& [kernel, name, argument_bytes] : entries) {
    const absl::StatusOr<gpu::Kernel> found = driver.FindKernel(loaded->module.get(), name);
    RETURN_IF_ERROR(WithContext(
        found.status(),
        absl::StrCat("loading kernel ", name, " for ", loaded->device->properties().architecture)));
    *kernel = *found;
    RETURN_IF_ERROR(driver.Launch(*kernel, 1, loaded->device->properties().wave_size,
                                  std::vector<std::byte>(argument_bytes), stream.get()));
  }
  RETURN_IF_ERROR(driver.Synchronize(stream.get()));
  return loaded;
}

}  // namespace rccl
