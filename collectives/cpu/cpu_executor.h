// Runs plans and bundles on host buffers, on the caller's thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/call/arithmetic.h"
#include "collectives/call/health.h"
#include "collectives/call/signature.h"
#include "collectives/call/waits.h"
#include "collectives/cpu/cpu_couriers.h"
#include "collectives/cpu/cpu_direct.h"
#include "collectives/cpu/cpu_signals.h"
#include "collectives/cpu/flow_state.h"
#include "collectives/cpu/shuttles.h"
#include "collectives/schedule/schedule.h"
#include "collectives/windows/tally.h"
#include "collectives/wiring/wiring.h"
#include "transport/peer/doorbell.h"

namespace rccl {

// Resumable, so that one thread can drive several ranks. For one thread at a time. A collective
// allocates nothing and, within a host, makes no system call unless somebody sleeps.
class CpuExecutor {
 public:
  enum class Progress : uint8_t { kStalled, kMoved, kDone };

  // `health` must outlive the last call.
  CpuExecutor(std::unique_ptr<Wiring> wiring, Health& health);

  // Begins a collective that is not empty. The one before it must be done, or have failed.
  absl::Status Start(const Call& call);
  // The same for sends and receives. `bundle` must stay until it is done.
  void Start(const Bundle& bundle);
  // The same for those of one direction.
  void Start(const Signals& signals, Direction direction) { signals_.Start(signals, direction); }
  // Does all that needs no waiting. An error is the communicator's failure. Before it, the executor
  // stalls for up to 100 ms while peers may still be using the rank's buffers.
  absl::StatusOr<Progress> Advance();
  // Start, and Advance until done.
  absl::Status Run(const Call& call);
  // As CpuCouriers'. The second is for between calls.
  bool IsShort(const ShortMessage& message) const { return couriers_.IsShort(message); }
  void CarryAtOnce(ShortMessages& messages) {
    if (health_.failure().cancelled()) return;
    moved_.store(true, std::memory_order_relaxed);
    couriers_.CarryAtOnce(messages);
  }

  // Any thread may call this one.
  Waits TakeWaits();

  const Wiring& wiring() const { return *wiring_; }
  Arena& arena() { return wiring_->arena; }
  Tally tally() const { return {direct_.completed(), couriers_.direct_receives()}; }
  // Whether ranks share processors, so that spinning only delays the peer.
  bool crowded() const { return crowded_; }
  // Rung when a neighbour has something for this rank. Nothing if others might, too.
  std::optional<Doorbell> doorbell() const;

 private:
  bool IsRemote(uint32_t link) const { return link >= neighbour_count_; }
  bool OnRemoteLink(Operand operand) const {
    return !operand.is_user() && IsRemote(operand.link());
  }
  // Among the pump's.
  int PortOf(Operand operand) const { return static_cast<int>(operand.link() - neighbour_count_); }
  absl::Status Prepare(const Call& call);
  bool StreamsOutput(const Call& call) const;
  const Move* FindOwnCopy() const;
  bool CopyOwnChunk();
  bool ArrivesInOutput(const Move& move) const;
  Signature SignatureOf(uint32_t link, Direction direction) const {
    return {plan_.links[link].flows[direction].signed_bytes, signature_.kind};
  }

  bool RunShortPlan();
  absl::StatusOr<Progress> Proceed();
  bool Retreat();
  void BeginRound();
  absl::StatusOr<bool> RoundIsReady();
  bool Ready(uint32_t link, Direction direction);
  const SlotHeader& Arrived(uint32_t link) const;
  bool Agrees(uint32_t link) const;
  absl::Status CheckSignature(uint32_t link);
  void TakeGreeting(uint32_t link);
  absl::Status CheckAwaitedFlows();
  std::byte* SlotOf(uint32_t link, Direction direction) const;
  bool IsShuttled(uint32_t link, Direction direction) const {
    return shuttles_[link].Serve(plan_.links[link].flows[direction].signed_bytes);
  }
  template <bool kShort>
  Shuttles::Place PlaceOf(Operand operand, Direction direction);
  template <bool kShort>
  void RunMove(const Move& move, uint32_t chunk);
  bool Streams(Operand target, Shuttles::Place place, size_t size_bytes);
  void Send(uint32_t link, uint64_t extra);
  void ClaimNextSlot(uint32_t link) const;
  void Free(uint32_t link);
  void Signal();
  bool SendsDrained();
  void AddBias() const;

  const std::unique_ptr<Wiring> wiring_;
  Health& health_;
  const RegionLayout layout_;
  const uint32_t neighbour_count_;
  const uint32_t self_;
  const bool crowded_;
  const size_t least_streamed_output_ = LeastStreamedOutput(neighbour_count_);
  Scheduler scheduler_;
  const Plan& plan_;

  uint64_t sequence_ = 0;
  FlowStates flows_;
  std::vector<Shuttles> shuttles_;  // By link.
  CpuCouriers couriers_;
  CpuDirect direct_;
  CpuSignals signals_;
  absl::Time linger_until_ = absl::InfiniteFuture();

  // The running call.
  const std::byte* input_ = nullptr;
  std::byte* output_ = nullptr;
  const std::byte* bias_ = nullptr;
  bool streams_output_ = false;
  Signature signature_;
  Arithmetic arithmetic_;
  uint64_t weights_[kMaxFoldSources] = {};
  uint32_t round_ = 0;
  uint32_t rounds_ = 0;
  uint32_t next_flow_ = 0;  // The first that this round still waits for.
  // A move from input to output needs no peer. So a crowded rank that has to wait takes it further,
  // which leaves its late peers more of the processor afterwards.
  const Move* own_copy_ = nullptr;
  uint32_t own_chunks_ = 0;  // That are done: at least one for each round.
  // For TakeWaits. Relaxed: they guard nothing.
  std::atomic<bool> moved_ = false;
  std::atomic<bool> stalled_ = false;
};

}  // namespace rccl
