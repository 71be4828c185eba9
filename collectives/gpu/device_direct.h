// The kernels' side of collectives/windows/direct.h. Each block is a lane.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_call.h"
#include "collectives/gpu/device_guards.h"
#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/kernel_arguments.h"
#include "collectives/windows/direct.h"

namespace rccl {

// A block's shared memory.
struct DirectState {
  Transfer transfers[kMaxDirectRanks];
  std::byte* addresses[Direct::kMaxAddresses];
  Offer heard[kMaxDirectRanks];
  uint64_t weights[kMaxDirectRanks];
  bool lapsed[2];  // In block 0: whether each registration has ended.
  bool declined;
  bool unforeseen;  // The forecast does not hold.
  bool failed;
};

// One of the block's threads deals with each rank.
class DirectRunner {
 public:
  DEVICE_FUNCTION DirectRunner(const DirectArguments& arguments, const Port* ports,
                               const DeviceCall& call, DirectState& shared)
      : arguments_(arguments),
        direct_(arguments.direct),
        ports_(ports),
        call_(call),
        shared_(shared) {}

  // Returns false, having only greeted, if some rank makes no offer. `released`: peers can already
  // see what earlier work left in the buffers.
  DEVICE_FUNCTION bool Run(bool released) const {
    const uint32_t rank = IndexAcrossWaves();
    const bool has_peer = rank < direct_.ranks && rank != direct_.self;
    if (rank == 0) {
      shared_.declined = shared_.failed = false;
      shared_.unforeseen = arguments_.forecast.target_count == 0;
    }
    // The fence and the trip to the host run side by side.
    if (const uint32_t i = device::BlockSize() - 1 - rank; i < 2) {
      shared_.lapsed[i] =
          lane() != 0 || !GuardHolds(arguments_.guards, *arguments_.call.state, direct_.guards[i]);
    }
    if (call_.cancelled()) [[unlikely]] {
      call_.Skip();
      return true;
    }
    if (!released && lane() == 0 && has_peer) call_.Retract(ports_[rank]);
    device::Barrier();
    if (rank < direct_.ranks) Meet(rank);
    if (rank == device::BlockSize() - 1) {
      const Forecast& forecast = arguments_.forecast;
      Deal(0, {direct_.size_bytes, forecast.source_count, forecast.target_count, 0});
    }
    device::Barrier();
    const bool met = !shared_.failed;
    if (met && shared_.declined) [[unlikely]] {
      return false;
    }
    call_.Count();
    if (met && lane() < direct_.lanes) {
      MoveAll();
      if (has_peer) Part(rank);
      device::Barrier();
    }
    if (shared_.failed) [[unlikely]] {
      if (has_peer && !shared_.declined) Retreat(rank);
    } else if (arguments_.tally && rank == 0 && lane() == 0) {
      uint64_t* tally = &arguments_.call.status->direct_calls;
      device::StoreRelaxed(tally, device::LoadRelaxed(tally) + 1);
    }
    return true;
  }

 private:
  // A Transfer's size has 32 bits.
  static constexpr uint32_t kStepBytes = 1 << 30;

  static DEVICE_FUNCTION uint32_t lane() { return device::BlockIndex(); }

  DEVICE_FUNCTION Signature SignatureOf(uint32_t rank, Direction direction) const {
    return direct_.SignatureWith(rank, direction, arguments_.call.signature);
  }

  // A registration may end at any time, so block 0 looks for all blocks.
  DEVICE_FUNCTION void Meet(uint32_t rank) const {
    const Arithmetic& arithmetic = arguments_.call.arithmetic;
    uint64_t* offered = &arguments_.call.state->offered;
    const uint64_t weight = arithmetic.weights_by_rank
                                ? WeightOf(arguments_.scalar, arithmetic.type)
                                : arithmetic.weight;
    const bool guarded = !shared_.lapsed[0] && !shared_.lapsed[1];
    DeviceCall::Heard heard{weight, guarded, direct_.offers[rank]};
    if (lane() == 0 && rank == direct_.self) {
      device::StoreRelaxed(offered, 2 * call_.sequence() + (guarded ? 1 : 0));
    } else if (lane() == 0) {
      call_.Greet(ports_[rank], SignatureOf(rank, kSend), direct_.WeightFor(rank, weight),
                  guarded ? direct_.offers + rank : nullptr);
    }
    bool met = true;
    if (rank != direct_.self) {
      met = call_.AwaitGreeting<true>(rank, ports_[rank], SignatureOf(rank, kReceive), heard);
    } else if (lane() != 0) {
      met = call_.Await([&]() -> uint64_t {
        const uint64_t word = device::LoadRelaxed(offered);
        heard.offers = word % 2 != 0;
        return word / 2 == call_.sequence() ? 0 : uint64_t{1} << rank;
      });
    }
    shared_.heard[rank] = direct_.Vetted(rank, heard.offer, heard.weight);
    Place(heard.offer.input, arguments_.forecast.places[rank][0]);
    Place(heard.offer.output, arguments_.forecast.places[rank][1]);
    shared_.weights[rank] = arithmetic.weights_by_rank ? heard.weight : weight;
    if (!met) shared_.failed = true;
    if (met && !heard.offers) shared_.declined = true;
  }

  DEVICE_FUNCTION void Place(const std::byte* address, uint8_t place) const {
    const bool expected = place != Forecast::kNowhere;
    if (expected) shared_.addresses[place] = const_cast<std::byte*>(address);
    if (expected != (address != nullptr) || LowBits(address) % 16 != 0) shared_.unforeseen = true;
  }

  DEVICE_FUNCTION void MoveAll() const {
#pragma unroll 1
    for (uint64_t done = 0; done == 0 || done < direct_.size_bytes; done += kStepBytes) {
      if (done != 0 || shared_.unforeseen) [[unlikely]] {
        if (device::ThreadIndex() < direct_.job_count()) Prepare(device::ThreadIndex(), done);
        device::Barrier();
      }
      ForEachTile(shared_.transfers, direct_.job_count(),
                  [&](const Transfer& transfer, uint32_t index) __attribute__((always_inline)) {
                    const Tile tile(transfer, shared_.addresses, index * direct_.lanes + lane());
                    if (!direct_.folds) return tile.Copy();
                    tile.Reduce(arguments_.call.arithmetic.FoldAt(true, true), shared_.weights);
                  });
      device::Barrier();
    }
  }

  // Each lane starts on another job, which keeps all links busy.
  DEVICE_FUNCTION void Prepare(uint32_t index, uint64_t done) const {
    Deal(index, direct_.JobAt((index + lane()) % direct_.job_count(), done, shared_.heard,
                              shared_.addresses + Direct::FirstAddress(index)));
  }

  // Lanes take a job's tiles in turn.
  DEVICE_FUNCTION void Deal(uint32_t index, const Direct::Job& job) const {
    const Move move{.first_operand = static_cast<uint16_t>(Direct::FirstAddress(index)),
                    .source_count = job.source_count,
                    .target_count = job.target_count,
                    .flags = static_cast<uint8_t>(direct_.folds ? Move::kFolds : 0)};
    Transfer transfer = MakeTransfer(
        move, arguments_.call.arithmetic,
        job.size_bytes < kStepBytes ? static_cast<uint32_t>(job.size_bytes) : kStepBytes, job.skew,
        arguments_.largest_tile);
    transfer.tiles = (transfer.tiles + direct_.lanes - 1 - lane()) / direct_.lanes;
    shared_.transfers[index] = transfer;
  }

  // Release and acquire: they cover the blocks' accesses before the last barrier.
  DEVICE_FUNCTION void Part(uint32_t rank) const {
    uint64_t* finished = RegionLayout::Finished(ports_[rank].out, lane());
    if (shared_.heard[rank].output != nullptr) {
      device::StoreRelease(finished, call_.sequence());
    } else {
      device::StoreAfterLoads(finished, call_.sequence());
    }
    if (!call_.Await([&]() -> uint64_t { return HasFinished(rank) ? 0 : uint64_t{1} << rank; })) {
      shared_.failed = true;
    }
  }

  DEVICE_FUNCTION bool HasFinished(uint32_t rank) const {
    return device::LoadAcquire(RegionLayout::Finished(ports_[rank].in, lane())) >= call_.sequence();
  }

  // The buffers are about to be the application's again. A peer that comes later must not touch
  // them, and one that is slow must not believe what it read.
  DEVICE_FUNCTION void Retreat(uint32_t rank) const {
    if (lane() == 0) call_.Retract(ports_[rank]);
    if (lane() >= direct_.lanes) return;
    device::StoreRelease(RegionLayout::Finished(ports_[rank].out, lane()), 0);
    Linger([&] { return HasFinished(rank); });
  }

  const DirectArguments& arguments_;
  const Direct& direct_;
  const Port* const ports_;
  const DeviceCall& call_;
  DirectState& shared_;
};

}  // namespace rccl
