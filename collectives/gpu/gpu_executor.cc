#include "collectives/gpu/gpu_executor.h"

#include <algorithm>
#include <cstring>

#include "absl/cleanup/cleanup.h"
#include "base/gpu/scopes.h"
#include "base/log.h"
#include "base/polling.h"
#include "base/sizes.h"
#include "base/status.h"
#include "collectives/gpu/mail_choice.h"

namespace rccl {
namespace {

// More calls than share a kernel.
constexpr size_t kLookAhead = BatchArguments::kMaxCalls + 1;

}  // namespace

absl::StatusOr<std::unique_ptr<GpuExecutor>> GpuExecutor::Create(
    std::shared_ptr<const LoadedKernels> kernels, Ledger& ledger, std::unique_ptr<Wiring> wiring) {
  gpu::GpuDevice& device = *kernels->device;
  ASSIGN_OR_RETURN(Block state, ledger.Allocate(sizeof(KernelState), MemoryKind::kPrivate,
                                                Lifetime::kPersistent));
  RETURN_IF_ERROR(device.Write(state.data() + offsetof(KernelState, ports),
                               std::as_bytes(std::span(wiring->ports))));
  RETURN_IF_ERROR(device.Write(state.data() + offsetof(KernelState, mail_ports),
                               std::as_bytes(std::span(wiring->mail_ports))));
  ASSIGN_OR_RETURN(Block status,
                   ledger.Allocate(sizeof(StatusPage), MemoryKind::kHost, Lifetime::kPersistent));
  ASSIGN_OR_RETURN(auto latest, gpu::OwnedEvent::Create(device.driver(), device.context()));
  ASSIGN_OR_RETURN(auto chain, gpu::OwnedEvent::Create(device.driver(), device.context()));
  return std::unique_ptr<GpuExecutor>(
      new GpuExecutor(std::move(kernels), std::move(wiring), ledger.reaper().traffic(),
                      std::move(state), std::move(status), std::move(latest), std::move(chain)));
}

GpuExecutor::GpuExecutor(std::shared_ptr<const LoadedKernels> kernels,
                         std::unique_ptr<Wiring> wiring, std::shared_ptr<Traffic> traffic,
                         Block state, Block status, gpu::OwnedEvent latest, gpu::OwnedEvent chain)
    : kernels_(std::move(kernels)),
      driver_(device().driver()),
      wiring_(std::move(wiring)),
      state_(std::move(state)),
      status_(std::move(status)),
      monitor_(*reinterpret_cast<StatusPage*>(status_.host_data()), wiring_->neighbours()),
      chain_(std::move(chain)),
      tallies_(LogEnabled(LogLevel::kInfo)),
      order_(driver_, std::move(latest)),
      encoder_(*kernels_, *wiring_, this->state(), this->status(), tallies_),
      traffic_(std::move(traffic)),
      source_(traffic_->Add([this] { return Idle().value_or(true); })) {}

GpuExecutor::~GpuExecutor() {
  const auto ended = [&] {
    Stop();
    // After an error of the runtime no kernel runs any more.
    return Idle().value_or(true);
  };
  PollUntil(ended, absl::InfiniteDuration());
}

Tally GpuExecutor::tally() const {
  Tally tally = monitor_.tally();
  if (const CopyEngines* engines = copy_engines_) tally.copy_engine_calls = engines->launches();
  return tally;
}

absl::Status GpuExecutor::ConnectCopyEngines(Team& team, Ledger& ledger, const WaitLimit& limit) {
  if (std::exchange(tried_copy_engines_, true) || wiring_->placement.host_count() > 1 ||
      !wiring_->shares_host_memory || team.size() == 1 || team.size() > kMaxDirectRanks) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(own_copy_engines_,
                   CopyEngines::Connect(team, ledger, device(), monitor_, limit));
  copy_engines_ = own_copy_engines_.get();
  return absl::OkStatus();
}

void GpuExecutor::Poll(Health& health) const {
  monitor_.Poll(health);
  if (CopyEngines* engines = copy_engines_) engines->Poll(health);
}

void GpuExecutor::Stop() const {
  monitor_.StopKernels();
  if (CopyEngines* engines = copy_engines_) engines->Release();
}

absl::Status GpuExecutor::SetSuspended(bool suspended) const {
  const uint64_t abandoned = suspended ? KernelState::kSuspended : 0;
  return device().Write(state_.data() + offsetof(KernelState, abandoned), BytesOf(abandoned));
}

absl::StatusOr<bool> GpuExecutor::Idle() const {
  const gpu::SetupScope scope(driver_, device().context());
  RETURN_IF_ERROR(scope.status());
  return order_.Idle();
}

absl::Status GpuExecutor::Chain(gpu::Stream stream, gpu::Stream waiter) {
  const absl::MutexLock lock(&mutex_);
  const gpu::ContextScope scope(driver_, device().context());
  RETURN_IF_ERROR(scope.status());
  RETURN_IF_ERROR(driver_.Record(chain_.get(), stream));
  return driver_.WaitEvent(waiter, chain_.get());
}

absl::Status GpuExecutor::Launch(const Call& call, gpu::Stream stream) {
  std::span calls(&call, 1);
  return LaunchSome(calls, stream);
}

absl::Status GpuExecutor::InOrder(gpu::Stream stream, absl::FunctionRef<absl::Status()> launch) {
  const absl::ReaderMutexLock launching(traffic_->launching());
  const absl::MutexLock lock(&mutex_);
  const gpu::ContextScope scope(driver_, device().context());
  RETURN_IF_ERROR(scope.status());
  RETURN_IF_ERROR(order_.Before(stream));
  RETURN_IF_ERROR(launch());
  return order_.After(stream);
}

std::optional<CopyPlan> GpuExecutor::PlanCopies(const Call& call, gpu::Stream stream) const {
  if (!call.prefers_copy_engines || copy_engines_ == nullptr) return std::nullopt;
  if (!device().properties().word_steps_in_graphs) {
    const gpu::ContextScope scope(driver_, device().context());
    const auto capture = driver_.CaptureOf(stream);
    if (!capture.ok() || capture->has_value()) return std::nullopt;
  }
  return CopyPlan::Of(call, *wiring_->windows, wiring_->rank, wiring_->placement.rank_count());
}

absl::Status GpuExecutor::LaunchSome(std::span<const Call>& calls, gpu::Stream stream) {
  ++launching_;
  const absl::Cleanup launched = [this] { --launching_; };
  if (copy_engines_ == nullptr) return LaunchKernel(calls, stream);
  const Call& first = calls.front();
  if (const std::optional<CopyPlan> plan = PlanCopies(first, stream)) {
    calls = calls.subspan(1);
    return InOrder(stream, [&] {
      RETURN_IF_ERROR(NoteLaunch(first, stream));
      return own_copy_engines_->Launch(
          *plan, Signature::Of(first), status(), stream, [&](RootArguments& root) {
            const uint64_t blocks =
                std::min<uint64_t>(DivideUp(root.size_bytes, RootArguments::kPieceBytes),
                                   wiring_->geometry.layout.lanes);
            return driver_.Launch(kernels_->root_copies, static_cast<int>(blocks),
                                  kernels_->block_threads, BytesOf(root), stream);
          });
    });
  }
  size_t count = 1;
  while (count < std::min(calls.size(), kLookAhead) && !PlanCopies(calls[count], stream)) ++count;
  std::span rest = calls.first(count);
  RETURN_IF_ERROR(LaunchKernel(rest, stream));
  calls = calls.subspan(count - rest.size());
  return absl::OkStatus();
}

absl::Status GpuExecutor::Start(gpu::Kernel kernel, int blocks, int threads,
                                std::span<const std::byte> arguments, gpu::Stream stream) const {
  return order_.capture() ? driver_.Launch(kernel, blocks, threads, arguments, stream)
                          : driver_.LaunchEarly(kernel, blocks, threads, arguments, stream);
}

absl::Status GpuExecutor::NoteLaunch(const Call& call, gpu::Stream stream) const {
  if (call.launch_event == nullptr) return absl::OkStatus();
  return driver_.Record(static_cast<gpu::Event>(call.launch_event), stream);
}

Replay GpuExecutor::ReplayOf(std::optional<uint64_t> capture) const {
  if (!capture) return Replay::kNever;
  return capture == guarded_capture_ ? Replay::kAfterGuards : Replay::kWithoutGuards;
}

absl::Status GpuExecutor::LaunchKernel(std::span<const Call>& calls, gpu::Stream stream) {
  const absl::ReaderMutexLock launching(traffic_->launching());
  const absl::MutexLock lock(&mutex_);
  const gpu::ContextScope scope(driver_, device().context());
  RETURN_IF_ERROR(scope.status());
  const std::span<const Call> all = calls;
  ASSIGN_OR_RETURN(const std::optional<gpu::Capture> capture, driver_.CaptureOf(stream));
  const Replay replay = ReplayOf(capture ? std::optional(capture->id) : std::nullopt);
  ASSIGN_OR_RETURN(const KernelLaunch launch, encoder_.Encode(calls, replay));
  const Call& last = all[all.size() - calls.size() - 1];
  const bool has_work = launch.kernel != nullptr || last.bias != nullptr;
  if (has_work) RETURN_IF_ERROR(order_.Before(stream, capture));
  RETURN_IF_ERROR(NoteLaunch(all.front(), stream));
  if (launch.kernel != nullptr) {
    RETURN_IF_ERROR(SendAhead(launch.long_arguments, 0, stream));
    RETURN_IF_ERROR(Start(launch.kernel, launch.blocks, launch.threads, launch.arguments, stream));
    if (capture && launch.has_guards) guarded_capture_ = capture->id;
  }
  if (last.bias != nullptr) RETURN_IF_ERROR(AddBias(last, stream));
  return has_work ? order_.After(stream) : absl::OkStatus();
}

absl::Status GpuExecutor::Launch(const Bundle& bundle, gpu::Stream stream) {
  const MailLayouts layouts = wiring_->mail_layouts();
  if (!AreLetters(bundle, layouts)) return LaunchCouriers(bundle, layouts, stream);
  MailArguments mail{state(), status(), layouts, {}};
  WriteLetters(bundle, wiring_->mail_ports, mail.letters);
  const uint64_t largest = std::ranges::max(bundle.messages, {}, &Message::size_bytes).size_bytes;
  return InOrder(stream, [&] {
    return Start(kernels_->mail, static_cast<int>(bundle.queues.size()),
                 ThreadsFor(WavesFor(largest)), BytesOf(mail), stream);
  });
}

uint64_t GpuExecutor::WavesFor(uint64_t copied_bytes) const {
  const uint64_t tile_bytes = kTileBytesPerThread * device().properties().wave_size;
  return std::max<uint64_t>(DivideUp(copied_bytes, tile_bytes), 1);
}

int GpuExecutor::ThreadsFor(uint64_t waves) const {
  return static_cast<int>(
      std::min<uint64_t>(waves * device().properties().wave_size, kernels_->block_threads));
}

absl::Status GpuExecutor::LaunchCouriers(const Bundle& bundle, const MailLayouts& layouts,
                                         gpu::Stream stream) {
  ++launching_;
  const absl::Cleanup launched = [this] { --launching_; };
  const std::span queues = std::as_bytes(std::span(bundle.queues));
  const std::span messages = std::as_bytes(std::span(bundle.messages));
  MessageArguments arguments{
      .state = state(),
      .status = status(),
      .layouts = layouts,
      .guards = {},
      .queue_count = static_cast<uint32_t>(bundle.queues.size()),
      .word_count = static_cast<uint32_t>((queues.size() + messages.size()) / 8),
      .tally = tallies_,
      .words = {}};
  // A wave for each tile that may be ready at once.
  uint64_t waves = 0;
  bool borrows = false;
  bool offers = false;
  for (const Queue& queue : bundle.queues) {
    uint64_t largest = 0;
    for (const Message& message : std::span(bundle.messages).subspan(queue.first, queue.count)) {
      offers |= message.is_offer();
      if (!message.is_offer()) largest = std::max(largest, message.size_bytes);
    }
    waves += WavesFor(largest);
    borrows |= Courier::Borrows(layouts, queue.reach, largest);
  }
  const auto blocks = static_cast<int>(borrows ? layouts.slots.lanes : 1);

  return InOrder(stream, [&] {
    if (arguments.word_count <= MessageArguments::kInlineWords) {
      std::memcpy(mempcpy(arguments.words, queues.data(), queues.size()), messages.data(),
                  messages.size());
    } else {
      RETURN_IF_ERROR(SendAhead(queues, 0, stream));
      RETURN_IF_ERROR(SendAhead(messages, queues.size(), stream));
    }
    mutex_.AssertHeld();
    const std::optional<uint64_t> capture = order_.capture();
    if (offers) {
      arguments.guards = encoder_.GuardsFor(ReplayOf(capture), bundle.ended_registrations);
    }
    RETURN_IF_ERROR(
        Start(kernels_->messages, blocks, ThreadsFor(waves), BytesOf(arguments), stream));
    if (capture && offers) guarded_capture_ = capture;
    return absl::OkStatus();
  });
}

absl::Status GpuExecutor::Launch(const Signals& signals, Direction direction, gpu::Stream stream) {
  SignalArguments arguments{
      state(), status(), static_cast<uint32_t>(wiring_->self()), direction, {}};
  std::ranges::copy(signals.counts[direction], arguments.counts);
  return InOrder(stream, [&] {
    for (size_t i = 0; direction == kSend && i < signals.puts.size(); ++i) {
      const Signals::Put& put = signals.puts[i];
      RETURN_IF_ERROR(driver_.Copy(put.to, put.from, put.size_bytes, stream));
    }
    return driver_.Launch(kernels_->signals, 1, kMaxLocalRanks, BytesOf(arguments), stream);
  });
}

absl::Status GpuExecutor::SendAhead(std::span<const std::byte> bytes, size_t offset,
                                    gpu::Stream stream) const {
  std::byte* to = state_.data() + offsetof(KernelState, long_arguments) + offset;
  for (size_t done = 0; done < bytes.size(); done += sizeof(ArgumentPiece::words)) {
    const size_t size_bytes = std::min(bytes.size() - done, sizeof(ArgumentPiece::words));
    ArgumentPiece piece{.to = reinterpret_cast<uint32_t*>(to + done),
                        .word_count = static_cast<uint32_t>(size_bytes / 4),
                        .words = {}};
    std::memcpy(piece.words, bytes.data() + done, size_bytes);
    RETURN_IF_ERROR(driver_.Launch(kernels_->argument_piece, 1, kernels_->block_threads,
                                   BytesOf(piece), stream));
  }
  return absl::OkStatus();
}

absl::Status GpuExecutor::AddBias(const Call& call, gpu::Stream stream) const {
  const BiasArguments arguments{call.output, call.bias, call.size_bytes(),
                                Arithmetic::Of(call, 1).BiasFold()};
  const uint64_t blocks =
      std::min<uint64_t>(DivideUp(call.size_bytes(), uint64_t{8} * kernels_->block_threads),
                         wiring_->geometry.layout.lanes);
  return driver_.Launch(kernels_->bias, static_cast<int>(blocks), kernels_->block_threads,
                        BytesOf(arguments), stream);
}

}  // namespace rccl
