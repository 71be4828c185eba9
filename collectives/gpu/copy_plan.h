// A collective as copies between the parts of a symmetric window.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "collectives/call/call.h"
#include "collectives/windows/direct.h"
#include "collectives/windows/windows.h"

namespace rccl {

// The host must know every address, and cannot wait for a peer. So of a call's two buffers, one
// that every rank has is taken to be at the same offset on all. Ranks read their peers' and write
// only their own, which makes it harmless to release a stream early. Only a scatter cannot: its
// root writes.
//
// The root of a gather or scatter in place cannot take that for granted: programs put the other
// ranks' blocks at its own block's offset, at its whole buffer's, or one after the other. So those
// ranks tell it their offsets, and it makes its copies in a kernel.
struct CopyPlan {
  struct Copy {
    std::byte* to;
    const std::byte* from;
    int peer = 0;
  };

  // For a communicator on one host, of at most kMaxDirectRanks. Nothing if the call needs a kernel.
  static std::optional<CopyPlan> Of(const Call& call, const Windows& windows, int rank, int ranks);

  uint64_t window = 0;  // With the offset, what ranks must agree on besides the signature.
  uint64_t offset = 0;
  // Of a gather or scatter, in which only the root needs to know the offsets.
  std::optional<int> root = {};
  // Set if the offsets are the peers' to choose. The copies then have them at 0.
  std::optional<uint64_t> max_offset = {};
  size_t size_bytes = 0;         // Of each copy.
  std::optional<Copy> own = {};  // Comes before the ranks meet.
  int copy_count = 0;
  Copy copies[kMaxDirectRanks] = {};
};

}  // namespace rccl
