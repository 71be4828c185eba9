// A small collective on one host, in which each rank sends and receives one block a peer. Also
// compiled into kernels.
#pragma once

#include <cstdint>

#include "collectives/call/call.h"

namespace rccl {

struct Exchange {
  enum Mode : uint32_t {
    kCopy,          // Each received block goes to its place in the output.
    kFold,          // Their fold is the output.
    kCopyAndShare,  // The one received block is this rank's block of everybody's output.
    kFoldAndShare,  // Their fold is.
  };

  struct Shape {
    Collective collective;
    uint32_t root;
    uint32_t rank;
    uint32_t ranks;
  };

  // `even_words` is a multiple of this, and so of any wave, which takes as long as all its threads'
  // ways together.
  static constexpr uint32_t kWaveWords = 64;

  // Of a call in two steps.
  static constexpr uint32_t SliceBytes(uint32_t size_bytes, uint32_t ranks) {
    return (size_bytes + 16 * ranks - 1) / (16 * ranks) * 16;
  }

  // `skew` has the low bits of the buffers' addresses, or-ed.
  static constexpr Exchange Of(const Shape& shape, uint32_t size_bytes, bool sliced,
                               uint32_t skew) {
    const Collective collective = shape.collective;
    const uint32_t everybody = (1U << shape.ranks) - 1;
    const uint32_t root = 1U << shape.root;
    const bool is_root = shape.rank == shape.root;
    const uint32_t send_to = ToRoot(collective)                 ? root
                             : FromRoot(collective) && !is_root ? 0
                                                                : everybody;
    const uint32_t block = sliced ? SliceBytes(size_bytes, shape.ranks) : size_bytes;
    const uint32_t before_last = sliced ? block * (shape.ranks - 1) : 0;
    const uint32_t shortest = size_bytes > before_last ? size_bytes - before_last : 0;
    if (InputHasBlocks(collective) || OutputHasBlocks(collective)) skew |= block;
    return {.block_bytes = block,
            .limit = sliced ? size_bytes : UINT32_MAX,
            .input_stride = sliced || InputHasBlocks(collective) ? block : 0,
            .output_stride = sliced || OutputHasBlocks(collective) ? block : 0,
            .plain_words = skew % 8 == 0 ? shortest / 8 : 0,
            .even_words = (skew | size_bytes) % 4 == 2 ? shortest / 8 / kWaveWords * kWaveWords : 0,
            .skew = (skew | size_bytes) % 4,
            .send_to = send_to & ~(1U << shape.rank),
            .receive_from = FromRoot(collective)             ? root
                            : ToRoot(collective) && !is_root ? 0
                                                             : everybody,
            .mode = Reduces(collective) ? (sliced ? kFoldAndShare : kFold)
                                        : (sliced ? kCopyAndShare : kCopy)};
  }

  // A packet has 16 bytes, and carries one word of 8.
  constexpr uint32_t words() const { return (block_bytes + 7) / 8; }
  constexpr bool sliced() const { return mode >= kCopyAndShare; }

  uint32_t block_bytes;
  uint32_t limit;  // Nothing at or past this offset of a buffer is touched.
  uint32_t input_stride;
  uint32_t output_stride;
  uint32_t plain_words;   // So many words are whole and aligned in every block.
  uint32_t even_words;    // Likewise whole, where addresses may be no better than even.
  uint32_t skew;          // The low two bits of all addresses and sizes, or-ed.
  uint32_t send_to;       // A bit for each other rank.
  uint32_t receive_from;  // A bit for each rank, this one too.
  Mode mode;
};

}  // namespace rccl
