// The kernel that makes a root's copies in a call whose other ranks are on copy engines.
#pragma once

// clang-format off
#include "toolchain/device.h"
// clang-format on

#include <cstdint>

#include "collectives/gpu/device_moves.h"
#include "collectives/gpu/kernel_arguments.h"

namespace rccl {

// A block's shared memory.
struct RootState {
  Transfer transfers[kMaxDirectRanks];
  std::byte* addresses[2 * kMaxDirectRanks];
};

DEVICE_FUNCTION void PrepareRootCopy(const RootArguments& arguments, uint32_t index, uint64_t at,
                                     RootState& shared) {
  const RootArguments::Copy& copy = arguments.copies[index];
  const uint64_t offset = device::LoadAcquire(copy.offset);
  // A stream that was released has not heard from its peers.
  const bool heard = device::LoadRelaxed(&arguments.status->order) != StatusPage::kStop &&
                     offset <= arguments.max_offset;
  std::byte* own = copy.own + at;
  std::byte* theirs = copy.part + (heard ? offset : 0) + at;
  const uint32_t first = 2 * index;
  shared.addresses[first] = arguments.gathers ? theirs : own;
  shared.addresses[first + 1] = arguments.gathers ? own : theirs;
  const uint64_t rest = heard ? arguments.size_bytes - at : 0;
  shared.transfers[index] = MakeCopy(
      first,
      rest < RootArguments::kPieceBytes ? static_cast<uint32_t>(rest) : RootArguments::kPieceBytes,
      shared.addresses);
}

DEVICE_FUNCTION void RunRootCopies(const RootArguments& arguments, RootState& shared) {
#pragma unroll 1
  for (uint64_t at = uint64_t{device::BlockIndex()} * RootArguments::kPieceBytes;
       at < arguments.size_bytes;
       at += uint64_t{device::BlockCount()} * RootArguments::kPieceBytes) {
    if (device::ThreadIndex() < arguments.copy_count) {
      PrepareRootCopy(arguments, device::ThreadIndex(), at, shared);
    }
    device::Barrier();
    ForEachTile(shared.transfers, arguments.copy_count,
                [&](const Transfer& transfer, uint32_t index) __attribute__((always_inline)) {
                  Tile(transfer, shared.addresses, index).Copy();
                });
    device::Barrier();
  }
}

}  // namespace rccl
