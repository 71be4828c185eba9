#include "collectives/communicator/cpu_batch.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/container/inlined_vector.h"
#include "absl/time/clock.h"
#include "base/status.h"
#include "collectives/cpu/waiter.h"

namespace rccl {
namespace {

// One share, from its turn to its end.
class Runner {
 public:
  Runner(Share& share, bool on_stream)
      : share_(share), on_stream_(on_stream), ticket_(share_.engine().turns().Take()) {
    if (on_stream_) ++share_.engine().backlog();
  }
  // For the rest of a share that has its turn and its claim.
  Runner(Share& share, uint64_t ticket, Engine::Claim claim)
      : share_(share), on_stream_(false), ticket_(ticket), claim_(std::move(claim)) {}

  bool done() const { return share_.communicator == nullptr; }
  const CpuExecutor& executor() const { return *share_.engine().cpu(); }
  void AwaitTurn() const { share_.engine().turns().Await(ticket_); }

  // Goes as far as it can, and returns whether it got anywhere. Adds a failure to `outcome`.
  bool Advance(absl::Status& outcome) {
    const absl::StatusOr<CpuExecutor::Progress> progress = Step();
    if (progress.ok() && *progress != CpuExecutor::Progress::kDone) {
      return *progress == CpuExecutor::Progress::kMoved;
    }
    Engine& engine = share_.engine();
    // A stream drains without an error after a revoke, as a GPU's does.
    if (!on_stream_ || !engine.health().deliberate()) outcome.Update(progress.status());
    claim_.reset();
    engine.turns().Finish();
    if (on_stream_) --engine.backlog();
    share_.communicator.reset();
    return true;
  }

 private:
  absl::StatusOr<CpuExecutor::Progress> Step() {
    using enum CpuExecutor::Progress;
    Engine& engine = share_.engine();
    CpuExecutor::Progress progress = kDone;
    if (std::exchange(begun_, true)) {
      ASSIGN_OR_RETURN(progress, engine.cpu()->Advance());
    } else if (claim_ == nullptr) {
      ASSIGN_OR_RETURN(claim_, engine.ClaimCpu());
    }
    while (progress == kDone && HasMore()) {
      RETURN_IF_ERROR(StartNext());
      ASSIGN_OR_RETURN(progress, engine.cpu()->Advance());
      if (progress == kStalled) progress = kMoved;
    }
    if (progress != kStalled || !engine.orphaned()) {
      stalled_since_ = absl::InfiniteFuture();
    } else {
      stalled_since_ = std::min(stalled_since_, absl::Now());
      if (absl::Now() - stalled_since_ > engine.orphan_patience()) engine.GiveUp().IgnoreError();
    }
    return progress;
  }

  absl::Status StartNext() {
    RETURN_IF_ERROR(share_.engine().health().failure().cause());
    CpuExecutor& cpu = *share_.engine().cpu();
    if (started_ < share_.collectives.size()) return cpu.Start(share_.collectives[started_++]);
    if (std::exchange(has_signals_, false)) {
      cpu.Start(share_.signals, kSend);
    } else if (bundles_started_ < share_.bundles.size()) {
      cpu.Start(share_.bundles[bundles_started_++]);
    } else {
      has_waits_ = false;
      cpu.Start(share_.signals, kReceive);
    }
    return absl::OkStatus();
  }

  bool HasMore() const {
    return started_ < share_.collectives.size() || has_signals_ ||
           bundles_started_ < share_.bundles.size() || has_waits_;
  }

  Share& share_;
  bool on_stream_;
  uint64_t ticket_;
  Engine::Claim claim_;
  bool begun_ = false;
  size_t started_ = 0;  // Of the collectives.
  size_t bundles_started_ = 0;
  // Still to start.
  bool has_signals_ = share_.signals.Has(kSend);
  bool has_waits_ = share_.signals.Has(kReceive);
  absl::Time stalled_since_ = absl::InfiniteFuture();
};

struct Batch {
  struct StreamTurn {
    std::shared_ptr<HostStream::Order> order;
    uint64_t ticket;
  };

  // One rank's failure does not stop the others, whose peers count on them.
  absl::Status Complete() {
    for (const StreamTurn& turn : streams) turn.order->turns().Await(turn.ticket);
    for (const Runner& runner : runners) runner.AwaitTurn();
    const CpuExecutor& first = runners[0].executor();
    absl::Status outcome;
    Waiter waiter(first.crowded(), runners.size() == 1 ? first.doorbell() : std::nullopt);
    for (;;) {
      bool moved = false;
      for (Runner& runner : runners) moved |= !runner.done() && runner.Advance(outcome);
      if (std::ranges::all_of(runners, &Runner::done)) return outcome;
      waiter.Wait(moved);
    }
  }

  absl::Status Run() {
    absl::Status outcome = Complete();
    owner.reset();
    for (const StreamTurn& turn : streams) {
      if (on_stream) turn.order->Fail(outcome);
      turn.order->turns().Finish();
    }
    return outcome;
  }

  std::shared_ptr<Communicator> owner;  // Of the waiter's doorbell.
  bool on_stream;
  std::vector<Share> kept = {};  // The runners' shares, if they outlive their group.
  absl::InlinedVector<Runner, 1> runners = {};
  std::vector<StreamTurn> streams = {};
};

}  // namespace

absl::Status RunOnCpu(std::span<Share> shares,
                      std::span<const std::shared_ptr<HostStream>> streams) {
  Batch batch{.owner = shares[0].communicator,
              .on_stream = std::ranges::none_of(shares, [](const Share& share) {
                return std::ranges::count(share.streams, nullptr) != 0;
              })};
  if (batch.on_stream) {
    batch.kept.assign(std::make_move_iterator(shares.begin()),
                      std::make_move_iterator(shares.end()));
    shares = batch.kept;
  }
  batch.runners.reserve(shares.size());
  batch.streams.reserve(streams.size());
  {
    // Two batches that took tickets at once could each be ahead of the other somewhere.
    static constinit std::mutex issuing;
    std::unique_lock lock(issuing, std::defer_lock);
    if (shares.size() + streams.size() > 1) lock.lock();
    for (Share& share : shares) batch.runners.emplace_back(share, batch.on_stream);
    for (const auto& stream : streams) {
      batch.streams.push_back({stream->order(), stream->order()->turns().Take()});
    }
    if (batch.on_stream) {
      streams[0]->Post([batch = std::move(batch)]() mutable { batch.Run().IgnoreError(); });
      return absl::OkStatus();
    }
  }
  return batch.Run();
}

absl::Status RunShortExchange(ShortExchange& exchange, Share& spare) {
  RETURN_IF_ERROR(exchange.communicator->CheckUsable());
  Engine& engine = exchange.communicator->engine();
  // Once a message has gone, the rest must not fail for want of memory.
  ShortExchange::MakeRoom(spare);
  engine.history().BeginBatch();
  for (const ShortMessage& message : exchange.messages) {
    engine.history().AddMessage(message.direction == kSend, message.size_bytes, message.peer);
  }
  const Trace::Slice slice = engine.TraceLastBatch();

  const uint64_t ticket = engine.turns().Take();
  absl::Cleanup finish = [&] { engine.turns().Finish(); };
  engine.turns().Await(ticket);
  ASSIGN_OR_RETURN(Engine::Claim claim, engine.ClaimCpu());
  engine.cpu()->CarryAtOnce(exchange.messages);
  if (exchange.messages.empty()) return absl::OkStatus();

  const absl::Cleanup clear = [&] { spare.Clear(); };
  exchange.CopyTo(spare);
  RETURN_IF_ERROR(spare.Seal());
  Batch batch{.owner = spare.communicator, .on_stream = false};
  batch.runners.emplace_back(spare, ticket, std::move(claim));
  std::move(finish).Cancel();
  return batch.Run();
}

}  // namespace rccl
