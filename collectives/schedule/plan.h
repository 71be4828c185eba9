// One rank's part in a collective, as a plain value. Also compiled into kernels.
//
// The message is cut into chunks, which are dealt out to lanes (a GPU's blocks) that run
// independently. A lane runs rounds. In each round it
//   1. waits for the messages that it receives, and for a free slot for each that it sends;
//   2. runs every move, in any order or all at once, each on the chunk that has reached its stage;
//   3. signals the messages that it wrote, and frees those that it read.
// What a rank sends in one round its peer receives in the next, so plans cannot deadlock, and their
// length does not depend on the message's size.
#pragma once

#include <cstdint>

namespace rccl {

inline constexpr int kMaxLocalRanks = 64;
inline constexpr int kMaxRemoteLinks = 48;
inline constexpr int kMaxLinks = kMaxLocalRanks + kMaxRemoteLinks;
inline constexpr int kMaxMoves = 256;
inline constexpr int kMaxOperands = 768;
inline constexpr int kMaxTargets = 8;
inline constexpr int kMaxLanes = 64;
inline constexpr int kMaxStages = 64;

// Offsets in a slot, and the chunks' sizes, are multiples of this.
inline constexpr uint32_t kChunkAlignment = 16;

// Which chunks a lane runs.
struct Lane {
  uint32_t index = 0;
  uint32_t count = 1;

  // The chunk that is at `stage` in `round`; past any message's end if none has got there yet.
  constexpr uint32_t ChunkAt(uint32_t round, uint32_t stage) const {
    return round < stage ? UINT32_MAX : index + (round - stage) * count;
  }
};

// The messages of one direction between this rank and a peer: at most one a round.
struct Flow {
  uint64_t signed_bytes = 0;  // Signature::size_bytes for this pair and direction.
  uint64_t stages = 0;        // A bit for each stage with a move that touches these messages.
  uint32_t chunks = 0;
  // A bit for the round in which lane 0 has a message even if no move needs one: the greeting,
  // which carries the signature to ranks that may be running a different plan.
  uint32_t greeting = 0;

  constexpr bool Active(Lane lane, uint32_t round) const {
    if (lane.index == 0 && round < 2 && (greeting >> round & 1) != 0) return true;
    for (uint64_t rest = stages; rest != 0; rest &= rest - 1) {
      if (lane.ChunkAt(round, __builtin_ctzll(rest)) < chunks) return true;
    }
    return false;
  }

  // Whether every one of its stages has a chunk.
  constexpr bool Full(Lane lane, uint32_t round) const {
    return stages != 0 && lane.ChunkAt(round, __builtin_ctzll(stages)) < chunks &&
           lane.ChunkAt(round, 63 - __builtin_clzll(stages)) < chunks;
  }
};

enum Direction : uint8_t { kSend, kReceive };

// A plan's first links go to the ranks of this host, in order, this one included. The others go to
// ranks of other hosts.
struct Link {
  Flow flows[2];  // By Direction.
  int32_t peer = 0;
  uint32_t send_bytes = 0;  // How much of a slot its messages use.
};

// Where a move reads or writes: a user's buffer, or a place in this round's message on a link.
class Operand {
 public:
  Operand() = default;
  static constexpr Operand User() { return Operand(kUser); }
  static constexpr Operand OnLink(uint32_t link, uint32_t offset) {
    return Operand(offset / kChunkAlignment << 8 | link);
  }

  constexpr bool is_user() const { return link() == kUser; }
  constexpr uint32_t link() const { return bits_ & 255; }
  constexpr uint32_t offset() const { return (bits_ >> 8) * kChunkAlignment; }

 private:
  static constexpr uint32_t kUser = 255;
  constexpr explicit Operand(uint32_t bits) : bits_(bits) {}
  uint32_t bits_;
};

// Copies one source, or folds several in order, to each target. A user operand is the input among
// the sources and the output among the targets. For chunk c it starts at its offset plus
// c * `advance`, and covers `size_bytes` but never more than `limit` from that offset.
struct Move {
  enum Flags : uint8_t {
    kFolds = 1,
    kLowest = 2,  // For this and the next, see Arithmetic::FoldAt.
    kTopmost = 4,
    kReadsInput = 8,
    kWritesOutput = 16,
  };

  uint64_t input_offset = 0;
  uint64_t output_offset = 0;
  uint64_t limit = 0;
  uint32_t size_bytes = 0;
  uint32_t advance = 0;
  uint16_t first_operand = 0;  // The sources, then the targets.
  uint8_t source_count = 0;
  uint8_t target_count = 0;
  uint8_t stage = 0;
  uint8_t flags = 0;

  constexpr uint64_t Start(uint32_t chunk) const { return uint64_t{chunk} * advance; }
  constexpr uint32_t BytesOf(uint32_t chunk) const {
    if (chunk == UINT32_MAX || Start(chunk) >= limit) return 0;
    const uint64_t rest = limit - Start(chunk);
    return rest < size_bytes ? static_cast<uint32_t>(rest) : size_bytes;
  }
};

// The part of a slot that a round's message uses: all that has to cross a network. The receiver
// finds the same `begin` as the sender.
struct SlotRange {
  uint32_t begin = 0;
  uint32_t end = 0;

  static constexpr SlotRange Of(const Link* links, const Move* moves, uint32_t move_count,
                                const Operand* operands, uint32_t link, Direction direction,
                                Lane lane, uint32_t round) {
    if (links[link].flows[direction].Full(lane, round)) return {0, links[link].send_bytes};
    SlotRange range;
    for (const Move* move = moves; move != moves + move_count; ++move) {
      const uint32_t size_bytes = move->BytesOf(lane.ChunkAt(round, move->stage));
      if (size_bytes == 0) continue;
      const Operand* operand =
          operands + move->first_operand + (direction == kSend ? move->source_count : 0);
      const Operand* last =
          operand + (direction == kSend ? move->target_count : move->source_count);
      // Later moves have later places.
      for (; operand != last; ++operand) {
        if (operand->link() != link) continue;
        if (range.end == 0) range.begin = operand->offset();
        range.end = operand->offset() + size_bytes;
      }
    }
    return range;
  }
};

struct PlanOutline {
  uint32_t lanes = 1;   // How chunks are dealt out: the same on all ranks.
  uint32_t chunks = 0;  // The most that any move or flow has.
  uint16_t last_stage = 0;
  uint16_t link_count = 0;
  uint16_t move_count = 0;
  uint16_t operand_count = 0;

  // Lanes past these have nothing to do.
  constexpr uint32_t busy_lanes() const {
    return chunks == 0 ? 1 : chunks < lanes ? chunks : lanes;
  }
  constexpr uint32_t RoundsOf(uint32_t lane) const {
    return last_stage + (chunks <= lanes ? 1 : (chunks - lane + lanes - 1) / lanes);
  }
};

struct Plan : PlanOutline {
  Link links[kMaxLinks];
  Move moves[kMaxMoves];
  Operand operands[kMaxOperands];

  constexpr SlotRange RangeOf(uint32_t link, Direction direction, Lane lane, uint32_t round) const {
    return SlotRange::Of(links, moves, move_count, operands, link, direction, lane, round);
  }
};

}  // namespace rccl
