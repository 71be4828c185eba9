// What the host and the kernels share. Also compiled into kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/call/arithmetic.h"
#include "collectives/call/signature.h"
#include "collectives/gpu/exchange.h"
#include "collectives/messages/courier.h"
#include "collectives/schedule/plan.h"
#include "collectives/windows/direct.h"
#include "transport/peer/region.h"

namespace rccl {

inline constexpr int kMaxPacketRanks = 8;

// A thread has this many 16-byte loads in flight, from one source or from several.
inline constexpr uint32_t kLoadsInFlight = 8;
inline constexpr uint64_t kTileBytesPerThread = uint64_t{16} * kLoadsInFlight;

// A plan's links, moves and operands, packed in that order.
inline constexpr uint32_t kMaxPlanWords = (sizeof(Plan) - sizeof(PlanOutline) + 3) / 4;

// A bundle's queues and messages, packed in that order.
inline constexpr uint32_t kMaxBundleWords =
    (kMaxQueues * sizeof(Queue) + kMaxMessages * sizeof(Message)) / 4;
static_assert(kMaxBundleWords >= kMaxPlanWords);

// A communicator's device memory that no peer sees. Counters live here and not on the host, so that
// replays of graphs and eager calls mix freely. Launches are ordered, so plain accesses suffice.
struct KernelState {
  // As `abandoned`, while the arena is gone.
  static constexpr uint64_t kSuspended = UINT64_MAX - 1;

  // The number of calls so far. Each block has a copy, since no block could know when all the
  // others have read a single one.
  uint64_t sequence[kMaxLanes];
  // The latest call that each block of a kernel with several has finished.
  uint64_t finished[kMaxLanes];
  // Not 0: the call in which a kernel gave up, or all ones if that was no collective. Later kernels
  // would send what it left unfinished, under flags that a late peer would believe, so they do
  // nothing.
  uint64_t abandoned;
  // Twice the latest call that may run in place, plus 1 if its guards held when block 0 looked.
  uint64_t offered;
  uint64_t ended_registrations;  // As the running replay first saw the count.
  // The status page as it was last seen, and whether a thread is looking at it.
  uint64_t stopped;
  uint64_t departed;
  uint64_t looking;
  uint64_t signals[kMaxLocalRanks][2];         // Sent and awaited so far, by Direction.
  uint64_t messages[kMaxLanes][kMaxLinks][2];  // So far, by Direction.
  Port ports[kMaxLinks];
  uint64_t mail[kMaxLinks][2];  // Couriers' so far.
  Port mail_ports[kMaxLinks];
  uint32_t long_arguments[kMaxBundleWords];
};

// Why a kernel stopped on one link. It then holds its stream until it is told to stop.
struct KernelReport {
  enum Kind : uint64_t { kNone, kMismatch, kDeparted };
  uint64_t kind;  // Stored last, with release.
  uint64_t peer;  // A rank; unset for a neighbour.
  uint64_t sequence;
  Signature own;
  Signature theirs;
};

// Host memory that kernels look at while they wait.
struct StatusPage {
  enum Order : uint64_t { kRun, kStop };

  uint64_t order;
  // A wait sets the first as it begins to last, and the second as it goes on.
  uint64_t waits[2];
  uint64_t departed;  // A bit for each neighbour.
  uint64_t reported;  // Not 0 once there is a report.
  KernelReport reports[kMaxLinks];
  // Holds calls on copy engines from the moment that kernels are stopped until peers know of it.
  uint64_t gate;
  uint64_t ran_suspended;  // Not 0 once a kernel has found the communicator suspended.

  // Where a neighbour says that it waits in a call on copy engines, and that call's Signature. The
  // word after that is not 0 once neither means anything. Null until there can be such calls.
  struct Posting {
    const uint64_t* flag;
    const uint64_t* signature;
  } postings[kMaxDirectRanks];

  // What ran in place, if the arguments ask for a tally.
  uint64_t direct_calls;
  uint64_t direct_receives[kMaxLocalRanks];
};

// Whether such a fold is common enough to have code of its own. `skew` has the low bits of its
// addresses, or-ed.
constexpr bool IsCommonSum(const Arithmetic& arithmetic, uint32_t sources, uint32_t skew) {
  const DataType type = arithmetic.type;
  const bool half = type == DataType::kBfloat16 || type == DataType::kFloat16;
  return (half || type == DataType::kFloat32) && (skew & (half ? 1 : 3)) == 0 && sources > 1 &&
         arithmetic.op == FoldOp::kSum;
}

struct CallArguments {
  KernelState* state;  // Null: do nothing.
  StatusPage* status;
  const std::byte* input;
  std::byte* output;
  Signature signature;
  Arithmetic arithmetic;
  RegionLayout layout;
  // Packet flags repeat after twice this many calls, a power of two. See ClearOldPackets.
  uint32_t packet_period;
  uint32_t neighbour_count;
  uint32_t self;  // Among the neighbours.
};

struct PacketArguments {
  CallArguments call;
  Exchange exchange;
  uint32_t workers;  // The threads of each block that move data.
  Port ports[kMaxPacketRanks];
};

// What a rank sends to one rank, and receives from it. Its own moves once, as a send.
struct Parcel {
  const std::byte* from;
  std::byte* to;
  uint32_t send_bytes;
  uint32_t receive_bytes;
};

struct Parcels {
  uint32_t blocks;     // 0 if there are none.
  uint32_t run_shift;  // A block has 1 << run_shift threads for each rank.
  Parcel by_rank[kMaxPacketRanks];
};

struct ParcelArguments {
  CallArguments call;
  Parcels parcels;
  Port ports[kMaxPacketRanks];
};

// Small collectives that differ only in their sizes and buffers, and do not depend on each other.
// See device_batch.h.
struct BatchArguments {
  // Fewer than the greetings' tags can tell apart.
  static constexpr uint32_t kMaxCalls = 64;

  struct Item {
    const std::byte* input;
    std::byte* output;
    uint32_t size_bytes;
    uint32_t first_word;  // Among those of all the calls' exchanges.
  };

  CallArguments call;  // The first's.
  uint64_t digest;     // Of the sizes. Not 0.
  uint32_t call_count;
  uint32_t word_count;  // Every block has some.
  bool sliced;
  Port ports[kMaxPacketRanks];
  Item items[kMaxCalls];
};

// A plan travels in the launch's arguments, so a captured graph owns it and the host need not know
// when a kernel has read it. One that does not fit goes ahead in pieces, to
// KernelState::long_arguments.
struct PlanArguments {
  static constexpr uint32_t kInlineWords = 352;  // Enough for any plan of 8 ranks on one host.

  CallArguments call;
  Scalar scalar;
  PlanOutline outline;
  uint32_t word_count;
  bool has_parcels;
  uint32_t words[kInlineWords];
  Parcels parcels;  // The pairs of an all-to-all-v that the plan leaves out.
};

// A plan of a few ranks on one host, with a few copies and common sums. See device_short_plan.h.
struct ShortPlanArguments {
  static constexpr uint32_t kMaxStages = 3;
  static constexpr uint32_t kMaxFlows = 2 * kMaxPacketRanks;  // By link, then Direction.
  static constexpr uint32_t kMaxMoves = 16;
  static constexpr uint32_t kMaxOperands = 48;

  // These three are as in plan.h.
  struct Flow {
    uint32_t stages;
    uint32_t chunks;
  };
  struct Move {
    uint32_t limit;
    uint32_t size_bytes;
    uint32_t advance;
    uint8_t first_operand;
    uint8_t source_count;  // It folds if there are several.
    uint8_t target_count;
    uint8_t skew : 4;
    uint8_t stage : 4;
  };
  struct Operand {
    std::byte* address;  // Of a user's first chunk, or in the first slot of lane 0.
    uint32_t advance;    // From one chunk of a user's to the next.
    uint8_t flow;        // kMaxFlows for a user's buffer.
    uint8_t stage;
  };

  struct Tables {
    Flow flows[kMaxFlows];
    Port ports[kMaxPacketRanks];
    Move moves[kMaxMoves];
    Operand operands[kMaxOperands];
  };

  CallArguments call;
  PlanOutline outline;
  uint8_t first_moves[kMaxStages + 1];  // Of each stage, and past the last.
  Tables tables;
};

// How a kernel learns whether the registrations that it was given have ended since.
struct GuardArguments {
  const uint64_t* table;         // Null: all guards hold.
  uint64_t ended_registrations;  // Before the host looked them up.
  bool first_in_graph;           // Of the launches that have guards.
};

// The job that a rank will have if its peers' offers are aligned, and like its own in what they
// leave out. A kernel gets it ready while it waits for them.
struct Forecast {
  static constexpr uint8_t kNowhere = UINT8_MAX;

  uint8_t places[kMaxDirectRanks][2];  // Among the job's addresses, of each input and output.
  uint8_t source_count;
  uint8_t target_count;  // 0 if there is no forecast.
};

// An attempt to run a call in place, which its staged form follows.
struct DirectArguments {
  CallArguments call;
  Scalar scalar;
  GuardArguments guards;
  uint32_t largest_tile;  // In bytes.
  Forecast forecast;
  bool tally;
  Direct direct;
};
static_assert(sizeof(DirectArguments) <= sizeof(PlanArguments));

struct LoneDirectArguments {
  DirectArguments attempt;
  uint32_t staging_blocks;
  bool has_plan;
  PacketArguments packets;  // With a plan, only its ports count.
  PlanArguments plan;
};

// Several calls, one after the other. Each is an Entry, then the start of its arguments.
struct GroupArguments {
  static constexpr uint32_t kWords = 490;  // Arguments may have 4 KiB.

  struct Entry {
    // PacketArguments, up to their ports; PlanArguments; or DirectArguments.
    enum Kind : uint16_t { kPackets, kPlan, kDirect };

    uint32_t word_count;
    uint16_t blocks;
    Kind kind;
  };

  uint32_t word_count;
  Port ports[kMaxPacketRanks];
  uint64_t words[kWords];
};

// A bundle travels as a plan does.
struct MessageArguments {
  static constexpr uint32_t kInlineWords = 160;

  KernelState* state;  // Null: do nothing.
  StatusPage* status;
  MailLayouts layouts;
  GuardArguments guards;
  uint32_t queue_count;
  uint32_t word_count;
  bool tally;
  uint64_t words[kInlineWords];
};

// One block for each letter.
struct MailArguments {
  static constexpr uint32_t kMaxLetters = 16;

  // A message that fits in a slot of the mail, and is its queue's only one.
  struct Letter {
    Queue queue;
    Port port;
    Message message;
    std::byte* own_target;  // Of one to the rank itself.
  };

  KernelState* state;  // Null: do nothing.
  StatusPage* status;
  MailLayouts layouts;
  Letter letters[kMaxLetters];
};

struct SignalArguments {
  KernelState* state;  // Null: do nothing.
  StatusPage* status;
  uint32_t self;
  Direction direction;              // Whether it sends them, or awaits them.
  uint64_t counts[kMaxLocalRanks];  // By neighbour.
};

// The copies of a root that learns its peers' offsets only from their calls: see copy_plan.h.
struct RootArguments {
  static constexpr uint32_t kPieceBytes = 256 << 10;  // Blocks take turns with such pieces.

  struct Copy {
    std::byte* own;
    std::byte* part;         // The peer's, of the window.
    const uint64_t* offset;  // In that part.
  };

  StatusPage* status;
  uint64_t size_bytes;
  uint64_t max_offset;
  uint32_t copy_count;
  bool gathers;
  Copy copies[kMaxDirectRanks];
};

struct BiasArguments {
  std::byte* output;
  const std::byte* bias;
  uint64_t size_bytes;
  Fold fold;
};

struct ArgumentPiece {
  static constexpr uint32_t kWords = 1000;  // Arguments may have 4 KiB.

  uint32_t* to;
  uint32_t word_count;
  uint32_t words[kWords];
};

}  // namespace rccl
