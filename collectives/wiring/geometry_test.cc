#include "collectives/wiring/geometry.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/sizes.h"
#include "collectives/gpu/kernel_arguments.h"
#include "gtest/gtest.h"

namespace rccl {
namespace {

constexpr size_t kLeastBuffSize = 4096;

struct Job {
  // `sizes` has each host's number of ranks. They are numbered host by host, or dealt out in turn.
  explicit Job(const std::vector<int>& sizes, bool dealt = false)
      : name(absl::StrCat("hosts of ", absl::StrJoin(sizes, "+"), dealt ? ", dealt" : "")),
        placement(Keys(sizes, dealt)),
        tree(placement) {}

  static std::vector<std::string> Keys(std::vector<int> sizes, bool dealt) {
    std::vector<std::string> keys;
    const size_t ranks = std::accumulate(sizes.begin(), sizes.end(), size_t{0});
    for (size_t host = 0; keys.size() < ranks; host = (host + 1) % sizes.size()) {
      const int taken = dealt ? std::min(sizes[host], 1) : sizes[host];
      keys.insert(keys.end(), taken, absl::StrCat(host));
      sizes[host] -= taken;
    }
    return keys;
  }

  std::string name;
  Placement placement;
  Tree tree;
};

std::vector<Job> AllJobs() {
  std::vector<Job> jobs;
  for (int ranks = 1; ranks <= kMaxLocalRanks; ++ranks) jobs.emplace_back(std::vector{ranks});
  const std::vector<int> spread[] = {{1, 1},       {2, 2},
                                     {8, 8},       {16, 16},
                                     {1, 16},      {9, 3},
                                     {15, 16},     {8, 8, 8},
                                     {7, 1, 5, 3}, {4, 4, 4, 4, 4},
                                     {9, 1, 7},    std::vector(9, 2),
                                     {3, 8, 8},    std::vector(17, 1)};
  for (const std::vector<int>& sizes : spread) {
    for (const bool dealt : {false, true}) jobs.emplace_back(sizes, dealt);
  }
  return jobs;
}

std::string Describe(const Job& job, const Budget& budget) {
  return absl::StrCat(job.name, budget.on_gpu ? ", GPU, " : ", CPU, ", budget.max_lanes,
                      " lanes, NCCL_BUFFSIZE ", budget.bytes_per_peer.value_or(0));
}

std::vector<Budget> BudgetsWith(const std::vector<uint32_t>& lane_counts) {
  std::vector<Budget> budgets;
  for (const std::optional<size_t> bytes :
       {std::optional<size_t>(), std::optional(kLeastBuffSize), std::optional(2048 * kMiB)}) {
    budgets.push_back({.on_gpu = false, .max_lanes = kMaxLanes, .bytes_per_peer = bytes});
    budgets.push_back({.bytes_per_peer = bytes, .crowded = true});
    for (const uint32_t lanes : lane_counts) budgets.push_back({true, lanes, bytes});
  }
  return budgets;
}

void ForEachGeometry(const std::function<void(const Job&, const Budget&, const Geometry&)>& check) {
  std::vector<uint32_t> lane_counts;
  for (uint32_t lanes = 1; lanes <= kMaxLanes; ++lanes) lane_counts.push_back(lanes);
  const std::vector<Budget> budgets = BudgetsWith(lane_counts);
  for (const Job& job : AllJobs()) {
    for (const Budget& budget : budgets) {
      SCOPED_TRACE(Describe(job, budget));
      check(job, budget, Geometry::Choose(job.placement, job.tree, budget));
      if (testing::Test::HasFailure()) return;
    }
  }
}

TEST(GeometryTest, ARankTakesAtMost32MiBOfDeviceMemory) {
  ForEachGeometry([](const Job& job, const Budget& budget, const Geometry& geometry) {
    if (!budget.on_gpu) return;
    constexpr size_t kArenaHeaderBytes = 4096;  // Generous.
    constexpr size_t kGranularity = 2 * kMiB;
    const size_t regions = job.placement.largest_host() - (geometry.self_region ? 0 : 1);
    const size_t arena_bytes = kArenaHeaderBytes + regions * geometry.region_bytes();
    EXPECT_LE((arena_bytes + kGranularity - 1) / kGranularity * kGranularity + sizeof(KernelState),
              32 * kMiB)
        << "The arena asks for " << arena_bytes << " bytes.";
  });
}

TEST(GeometryTest, KeepsToWhatTheExecutorsAssume) {
  ForEachGeometry([](const Job& job, const Budget& budget, const Geometry& geometry) {
    const RegionLayout& layout = geometry.layout;
    EXPECT_GE(layout.lanes, 1);
    EXPECT_LE(layout.lanes, budget.on_gpu ? budget.max_lanes : 1);
    EXPECT_LE(geometry.capacity.max_lanes, layout.lanes);
    EXPECT_TRUE(layout.depth >= 2 && std::has_single_bit(layout.depth));
    EXPECT_GE(geometry.capacity.slot_bytes, geometry.spreads.least_slot_bytes);
    EXPECT_LE(geometry.capacity.slot_bytes, layout.slot_bytes);
    EXPECT_EQ((layout.header_bytes | layout.slot_bytes) % kChunkAlignment, 0);
    EXPECT_EQ((layout.slots_offset() | layout.size_bytes()) % RegionLayout::kLine, 0);
    for (const auto& [ring, shuttle_bytes] :
         {std::pair(layout, geometry.shuttle_bytes),
          std::pair(geometry.near_mail, geometry.mail_shuttle_bytes)}) {
      if (shuttle_bytes == 0) continue;
      EXPECT_FALSE(budget.on_gpu);
      EXPECT_GE(shuttle_bytes, ring.slot_bytes);
      // A message with a label begins on its slot's second line.
      EXPECT_GE(ring.slot_stride(), 64 + ring.slot_bytes);
    }
    if (job.placement.host_count() > 1 || job.placement.rank_count() > kMaxPacketRanks) {
      EXPECT_EQ(layout.packet_bytes, 0);
    }
  });
}

TEST(GeometryTest, MemoryDoesNotGrowWithTheJob) {
  for (const int ranks_on_host : {1, 2, 8, kMaxLocalRanks}) {
    for (const int hosts : {2, 9, 100, 2000}) {
      const Job job(std::vector(hosts, ranks_on_host));
      for (const Budget& budget : BudgetsWith({1, 32})) {
        SCOPED_TRACE(absl::StrCat(hosts, " hosts of ", ranks_on_host));
        const Geometry geometry = Geometry::Choose(job.placement, job.tree, budget);
        EXPECT_LE(ranks_on_host * geometry.region_bytes(), 30 * kMiB);
        EXPECT_LE(geometry.layout.size_bytes() * 2 * geometry.spreads.remote_links, 33 * kMiB);
      }
    }
  }
}

// A call whose larger buffer has about `buffer_bytes`. `arrays` holds an all-to-all-v's.
Call CallOf(Collective collective, uint64_t buffer_bytes, int ranks, int rank, bool in_place,
            std::vector<size_t>& arrays) {
  static std::byte buffers[2];  // Never touched.
  const bool blocks = InputHasBlocks(collective) || OutputHasBlocks(collective) ||
                      collective == Collective::kAllToAllV;
  Call call{.collective = collective,
            .root = HasRoot(collective) ? ranks - 1 : 0,
            .input = buffers,
            .output = buffers + (in_place ? 0 : 1),
            .count = std::max<uint64_t>(buffer_bytes / (blocks ? ranks : 1), 1)};
  if (collective != Collective::kAllToAllV) return call;
  arrays.resize(2 * static_cast<size_t>(ranks));
  for (int peer = 0; peer < ranks; ++peer) {
    arrays[peer] = call.count / (1 + (peer + rank) % 3);
    arrays[ranks + peer] = call.count * peer;
  }
  call.pairs = {&arrays[0], &arrays[ranks], &arrays[0], &arrays[ranks]};
  call.count = 0;
  return call;
}

void ExpectAllPlans(const Job& job, const Budget& budget, int rank) {
  constexpr uint64_t kSizes[] = {
      1, 1000, 100'003, 64 * kMiB + 1, uint64_t{1} << 36, kMaxBufferBytes};
  const int ranks = job.placement.rank_count();
  const Geometry geometry = Geometry::Choose(job.placement, job.tree, budget);
  Scheduler scheduler(job.placement, job.tree, rank, geometry.capacity);
  const Plan& plan = scheduler.plan();
  std::vector<size_t> arrays;
  for (int i = 0; i < 2 * (static_cast<int>(Collective::kScatter) + 1); ++i) {
    const auto collective = static_cast<Collective>(i / 2);
    for (const uint64_t size_bytes : kSizes) {
      const auto where = [&] {
        return absl::StrCat(Name(collective), " of ", size_bytes, " on rank ", rank, ", ",
                            Describe(job, budget));
      };
      const absl::Status status =
          scheduler.Make(CallOf(collective, size_bytes, ranks, rank, i % 2 == 1, arrays));
      // No machine has such a buffer, so it may be refused, but as the caller's fault.
      if (size_bytes == kMaxBufferBytes && absl::IsInvalidArgument(status)) continue;
      ASSERT_TRUE(status.ok()) << status << ": " << where();
      ASSERT_LE(plan.busy_lanes(), geometry.layout.lanes) << where();
      const Link& own = plan.links[job.placement.local_index(rank)];
      ASSERT_TRUE(geometry.self_region || own.send_bytes == 0) << where();
      if (job.placement.host_count() > 1 || ranks > 8) continue;
      ASSERT_LE(plan.link_count * sizeof(Link) + plan.move_count * sizeof(Move) +
                    plan.operand_count * sizeof(Operand),
                sizeof(PlanArguments::words))
          << where();
    }
  }
}

TEST(GeometryTest, EveryCollectiveHasAPlanAndOneOfASmallHostFitsInTheLaunch) {
  const std::vector<Budget> budgets = BudgetsWith({1, 5, 32, kMaxLanes});
  for (const Job& job : AllJobs()) {
    const int ranks = job.placement.rank_count();
    // On a large host, a few ranks and the root.
    const int step = job.placement.host_count() > 1 || ranks <= 9 ? 1 : ranks / 2;
    for (const Budget& budget : budgets) {
      for (int rank = ranks - 1; rank >= 0; rank -= step) {
        ASSERT_NO_FATAL_FAILURE(ExpectAllPlans(job, budget, rank));
      }
    }
  }
}

}  // namespace
}  // namespace rccl
