#include "collectives/schedule/schedule.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <numeric>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_matchers.h"
#include "collectives/schedule/spread.h"
#include "collectives/schedule/verifier.h"

namespace rccl {
namespace {

constexpr size_t kUnit = kChunkAlignment;

Placement PlaceOn(const std::vector<int>& hosts) {
  std::vector<std::string> keys;
  keys.reserve(hosts.size());
  for (const int host : hosts) keys.push_back(absl::StrCat(host));
  return Placement(keys);
}

// Each rank's host, for hosts of these sizes.
std::vector<int> Hosts(const std::vector<int>& sizes) {
  std::vector<int> hosts;
  for (int host = 0; host < std::ssize(sizes); ++host) hosts.insert(hosts.end(), sizes[host], host);
  return hosts;
}

// The same hosts in the same order, with their ranks mixed.
std::vector<int> Mixed(std::vector<int> hosts, std::mt19937& random) {
  for (auto host = hosts.begin() + 1; host != hosts.end(); ++host) {
    if (std::count(hosts.begin(), host, *host) == 0) continue;
    std::rotate(host, host + 1, host + 1 + static_cast<int>(random() % (hosts.end() - host)));
  }
  return hosts;
}

class Job {
 public:
  explicit Job(const std::vector<int>& hosts)
      : placement_(PlaceOn(hosts)), tree_(placement_), spreads_(Spreads::Of(placement_, tree_)) {}

  int ranks() const { return placement_.rank_count(); }
  const Spreads& spreads() const { return spreads_; }

  absl::StatusOr<Plan> PlanOf(int rank, const Call& call, const Capacity& capacity) const {
    Scheduler scheduler(placement_, tree_, rank, capacity);
    RETURN_IF_ERROR(scheduler.Make(call));
    return scheduler.plan();
  }

  // Every way in which the job can run a collective.
  std::vector<Method> MethodsOf(Collective collective) const {
    if (collective >= Collective::kAllToAll) {
      return {{.passes = static_cast<uint32_t>(spreads_.direct_passes)}};
    }
    std::vector<Method> methods;
    if (InputHasBlocks(collective) || OutputHasBlocks(collective)) {
      methods.push_back({.passes = static_cast<uint32_t>(spreads_.blocked.passes)});
    } else {
      for (const Spread& spread : spreads_.sliced) {
        methods.push_back({.slices = static_cast<uint16_t>(spread.blocks)});
      }
    }
    const bool all_reduce = collective == Collective::kAllReduce;
    if (all_reduce && spreads_.one_shot) methods.push_back({Algorithm::kOneShot});
    if (ranks() == 1) return methods;
    if (all_reduce) methods.push_back({Algorithm::kBinaryTrees});
    if (ranks() <= kMaxStages / (all_reduce ? 2 : 1)) methods.push_back({Algorithm::kRing});
    return methods;
  }

  // `call` is of bytes. `plant` may spoil rank 1's plan.
  absl::Status Verify(const Call& call, bool in_place, const Capacity& capacity,
                      const std::function<void(Plan&)>& plant = nullptr) const {
    const bool blocks = InputHasBlocks(call.collective) || OutputHasBlocks(call.collective) ||
                        call.collective == Collective::kAllToAllV;
    const size_t buffer_bytes = call.count * (blocks ? ranks() : 1);
    std::vector<std::byte> addresses(buffer_bytes * (in_place ? 1 : 2));
    std::deque<std::vector<size_t>> arrays;
    std::deque<Scheduler> schedulers;
    std::vector<Call> calls;
    for (int rank = 0; rank < ranks(); ++rank) {
      Call own = call;
      const size_t own_block = in_place && blocks ? rank * call.count : 0;
      own.input = addresses.data() + (InputHasBlocks(call.collective) ? 0 : own_block);
      own.output = addresses.data() + (OutputHasBlocks(call.collective) ? 0 : own_block) +
                   (in_place ? 0 : buffer_bytes);
      if (call.collective == Collective::kAllToAllV) {
        own.input = addresses.data();
        own.output = addresses.data() + (in_place ? 0 : buffer_bytes);
        AddPairs(own, rank, in_place, arrays.emplace_back());
      }
      calls.push_back(own);
      schedulers.emplace_back(placement_, tree_, rank, capacity);
    }
    absl::Status made;
    std::vector<const Plan*> plans(ranks());
    Plan spoilt;
    const absl::Status verdict = VerifyPlans(
        placement_, calls, addresses,
        {capacity.max_lanes, capacity.slot_bytes, spreads_.remote_links}, [&](uint32_t pass) {
          for (int rank = 0; rank < ranks(); ++rank) {
            Call own = calls[rank];
            own.method.pass = pass;
            made.Update(schedulers[rank].Make(own));
            plans[rank] = &schedulers[rank].plan();
          }
          if (plant) {
            plant(spoilt = *plans[1]);
            plans[1] = &spoilt;
          }
          return std::span<const Plan* const>(plans);
        });
    made.Update(verdict);
    return made;
  }

 private:
  // Uneven pairs, some empty, of at most `call.count` bytes; symmetric if in place.
  void AddPairs(Call& call, size_t rank, bool in_place, std::vector<size_t>& arrays) const {
    const size_t ranks = placement_.rank_count();
    const auto bytes = [&](size_t from, size_t to) {
      return (call.count / kUnit * ((from + to * (in_place ? 1 : 2)) % 4) + 2) / 3 * kUnit;
    };
    arrays.resize(3 * ranks);
    for (size_t peer = 0; peer < ranks; ++peer) {
      arrays[peer] = bytes(rank, peer);
      arrays[ranks + peer] = bytes(peer, rank);
      arrays[2 * ranks + peer] = (ranks - 1 - peer) * call.count;
    }
    call.pairs = {&arrays[0], &arrays[2 * ranks], &arrays[ranks], &arrays[2 * ranks]};
    call.count = 0;
  }

  Placement placement_;
  Tree tree_;
  Spreads spreads_;
};

// Each method of each collective once, on a buffer of up to `units`.
void VerifyAllSchedules(const std::vector<int>& hosts, size_t units, std::mt19937& random) {
  const Job job(hosts);
  ASSERT_LE(job.spreads().remote_links, kMaxRemoteLinks);
  const auto pick = [&](size_t count) { return static_cast<uint32_t>(random() % count); };
  for (int i = 0; i <= static_cast<int>(Collective::kScatter); ++i) {
    const auto collective = static_cast<Collective>(i);
    const bool blocks = InputHasBlocks(collective) || OutputHasBlocks(collective) ||
                        collective == Collective::kAllToAllV;
    for (const Method& method : job.MethodsOf(collective)) {
      const bool ordered = method.algorithm <= Algorithm::kOneShot;
      const Call call{
          .collective = collective,
          .op = Reduces(collective) && ordered && pick(2) ? ReduceOp::kPreMulSum : ReduceOp::kSum,
          .root = static_cast<int>(pick(hosts.size())),
          .count = (1 + pick(blocks ? std::max<size_t>(units / hosts.size(), 1) : units)) * kUnit,
          .method = method};
      const uint32_t least = ordered ? job.spreads().least_slot_bytes : kUnit * 2 * job.ranks();
      const Capacity capacity{.max_lanes = 1 + pick(4),
                              .slot_bytes = least + (pick(2) ? 0 : pick(200) * 16),
                              .lane_bytes = 16U << pick(7),
                              .relay_bytes = pick(2) * 32,
                              .one_shot_bytes = pick(2) ? 0U : 100000U,
                              .one_shot_broadcast_bytes = pick(2) ? 0U : 100000U};
      const bool in_place = pick(2) != 0;
      ASSERT_OK(job.Verify(call, in_place, capacity))
          << Name(collective) << " of " << call.count << " by " << Name(method.algorithm) << " in "
          << method.slices << " slices, on hosts " << absl::StrJoin(hosts, ",");
    }
  }
}

TEST(ScheduleTest, IsRightOnOneHost) {
  std::mt19937 random(1);
  for (int ranks = 1; ranks <= kMaxLocalRanks; ++ranks) {
    for (int trial = 0; trial < (ranks <= 10 ? 12 : 1); ++trial) {
      ASSERT_NO_FATAL_FAILURE(VerifyAllSchedules(std::vector(ranks, 0), 400, random));
    }
  }
}

// The verifier holds a standard all-reduce to the fixed order, whatever ring it ends in.
TEST(ScheduleTest, IsRightRoundRingsInAnyOrder) {
  std::mt19937 random(5);
  const auto pick = [&](size_t count) { return static_cast<uint32_t>(random() % count); };
  for (int ranks = 2; ranks <= RingOrder::kMaxRanks; ++ranks) {
    const Job job(std::vector(ranks, 0));
    std::vector<int> order(ranks);
    std::iota(order.begin(), order.end(), 0);
    for (int trial = 0; trial < 42; ++trial) {
      std::ranges::shuffle(order, random);
      const bool ordered = trial % 7 > static_cast<int>(Collective::kAllGather);
      const Call call{
          .collective = ordered ? Collective::kAllReduce : static_cast<Collective>(trial % 7),
          .op = ordered && pick(2) ? ReduceOp::kPreMulSum : ReduceOp::kSum,
          .root = static_cast<int>(pick(ranks)),
          .count = (1 + pick(ordered ? 400 : 40)) * kUnit,
          .method = {.algorithm = ordered ? Algorithm::kStandard : Algorithm::kRing,
                     .ring = RingOrder::Of(order)}};
      // The least that the cost model asks for.
      const uint32_t pieces = ranks - 1 + (ordered ? job.spreads().sliced[0].per_pair : ranks - 1);
      const Capacity capacity{.max_lanes = 1 + pick(4),
                              .slot_bytes = (pieces + (pick(2) ? 0 : pick(200))) * kChunkAlignment,
                              .lane_bytes = 16U << pick(7)};
      ASSERT_OK(job.Verify(call, pick(2) != 0, capacity))
          << Name(call.collective) << " of " << call.count << " by " << Name(call.method.algorithm)
          << " round " << absl::StrJoin(order, ",");
    }
  }
}

// A layout is a list of hosts' sizes. Every other one has its ranks mixed.
TEST(ScheduleTest, IsRightForEveryLayoutOfUpToTwelveRanks) {
  std::mt19937 random(2);
  for (int ranks = 2; ranks <= 12; ++ranks) {
    for (uint32_t cuts = 1; cuts < 1U << (ranks - 1); ++cuts) {
      std::vector<int> hosts = {0};
      for (int rank = 1; rank < ranks; ++rank) {
        hosts.push_back(hosts.back() + static_cast<int>(cuts >> (rank - 1) & 1));
      }
      if (random() % 2 == 0) hosts = Mixed(hosts, random);
      ASSERT_NO_FATAL_FAILURE(VerifyAllSchedules(hosts, size_t{3} * ranks, random));
    }
  }
}

TEST(ScheduleTest, IsRightForRandomLayoutsOfUpTo512Ranks) {
  std::mt19937 random(3);
  for (int i = 0; i < 60; ++i) {
    const size_t ranks = i < 4 ? 512 : 13 + random() % (i < 12 ? 300 : 70);
    const int largest = 1 << random() % 7;
    std::vector<int> sizes;
    for (size_t left = ranks; left > 0; left -= sizes.back()) {
      sizes.push_back(
          std::min<int>(static_cast<int>(left), 1 + static_cast<int>(random() % largest)));
    }
    ASSERT_NO_FATAL_FAILURE(VerifyAllSchedules(Mixed(Hosts(sizes), random), 2 * ranks, random));
  }
}

TEST(ScheduleTest, IsRightWhereOneNodeIsFarSmallerThanItsSiblings) {
  std::mt19937 random(4);
  std::vector<int> full_and_one(8, 32);
  full_and_one.push_back(1);
  for (const std::vector<int>& sizes : {std::vector(64, 8), std::vector(65, 4), std::vector(129, 1),
                                        std::vector{64, 1, 64}, full_and_one}) {
    ASSERT_NO_FATAL_FAILURE(VerifyAllSchedules(Hosts(sizes), 600, random));
  }
}

std::vector<int> RemotePeers(const Plan& plan, int neighbours) {
  std::vector<int> peers;
  for (int link = neighbours; link < plan.link_count; ++link) {
    peers.push_back(plan.links[link].peer);
  }
  return peers;
}

TEST(ScheduleTest, EqualHostsTalkOnlyAlongRails) {
  const Job job(Hosts({4, 4, 4}));
  for (const Algorithm algorithm : {Algorithm::kStandard, Algorithm::kOneShot}) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, job.PlanOf(5, {.count = 1 << 20, .method = {algorithm}},
                                                     {.slot_bytes = 4096}));
    EXPECT_EQ(RemotePeers(plan, 4), (std::vector{1, 9}));
  }
}

TEST(ScheduleTest, OnlyOtherHostsAreGreetedIfTheExecutorGreetsNeighbours) {
  const Job job(Hosts({3, 1}));
  const std::vector<size_t> zeros(job.ranks());
  const Call uneven{.collective = Collective::kAllToAllV,
                    .pairs = {zeros.data(), zeros.data(), zeros.data(), zeros.data()}};
  for (const Call& call : {uneven, Call{.collective = Collective::kScatter, .count = 100}}) {
    for (int rank = 0; rank < 3; ++rank) {
      ASSERT_OK_AND_ASSIGN(const Plan plan,
                           job.PlanOf(rank, call, {.slot_bytes = 4096, .greets_neighbours = true}));
      EXPECT_GE(plan.last_stage, 1);
      for (int link = 0; link < 3; ++link) {
        const auto& [sends, receives] = plan.links[link].flows;
        EXPECT_EQ(sends.greeting | receives.greeting, 0) << rank << " and " << link;
      }
      if (rank == 2) EXPECT_NE(plan.links[3].flows[kSend].greeting, 0);
    }
  }
}

TEST(ScheduleTest, NoPassOfAnAllToAllFloodsARank) {
  const Job job(Hosts(std::vector(100, 1)));
  Call call{.collective = Collective::kAllToAll, .count = 16};
  call.method = job.MethodsOf(call.collective)[0];
  for (; call.method.pass < call.method.passes; ++call.method.pass) {
    ASSERT_OK_AND_ASSIGN(const Plan plan, job.PlanOf(37, call, {.slot_bytes = 4096}));
    EXPECT_LE(std::count_if(plan.links, plan.links + plan.link_count,
                            [](const Link& link) { return link.flows[kReceive].stages != 0; }),
              Spreads::kDirectPeers);
  }
}

TEST(ScheduleTest, LengthDoesNotGrowWithTheMessage) {
  ASSERT_OK_AND_ASSIGN(const Plan plan, Job(std::vector(8, 0))
                                            .PlanOf(3, {.count = size_t{1} << 40},
                                                    {.max_lanes = 32, .slot_bytes = 65536}));
  EXPECT_EQ(plan.move_count, 15);
  EXPECT_EQ(plan.chunks, (size_t{1} << 40) / 8 / 32768);
}

TEST(ScheduleTest, TheLargestJobsHavePlans) {
  std::vector<int> odd(16383, 8);
  odd.push_back(1);
  for (const std::vector<int>& sizes : {std::vector(16384, 8), std::vector(131072, 1), odd}) {
    const Job job(Hosts(sizes));
    const int links = job.spreads().remote_links;
    ASSERT_LE(links, kMaxRemoteLinks);
    for (int i = 0; i <= static_cast<int>(Collective::kAllToAll); ++i) {
      Call call{.collective = static_cast<Collective>(i), .root = 77777, .count = 1 << 20};
      for (const Method& method : job.MethodsOf(call.collective)) {
        call.method = method;
        for (const int rank : {0, 77777, job.ranks() - 1}) {
          ASSERT_OK_AND_ASSIGN(
              const Plan plan,
              job.PlanOf(rank, call, {.slot_bytes = job.spreads().least_slot_bytes}));
          EXPECT_LE(plan.link_count, sizes[0] + links);
        }
      }
    }
  }
}

TEST(ScheduleTest, RefusesWhatItCannotPlan) {
  EXPECT_THAT(
      Job(Hosts(std::vector(kMaxRemoteLinks + 2, 1)))
          .PlanOf(0, {.collective = Collective::kAllToAll, .count = 16}, {.slot_bytes = 4096}),
      IsError(absl::StatusCode::kFailedPrecondition, "too many ranks"));
  EXPECT_THAT(Job({0, 0}).PlanOf(0, {.count = size_t{1} << 47}, {.slot_bytes = 64}),
              IsError(absl::StatusCode::kInvalidArgument, "count is too large"));
}

TEST(VerifierTest, CatchesPlantedFaults) {
  const Job job({0, 0, 0});
  Call call{.count = 60 * kUnit};
  const auto expect_caught = [&](const char* fault, const std::function<void(Plan&)>& plant) {
    EXPECT_OK(job.Verify(call, true, {.slot_bytes = 128}));
    EXPECT_THAT(job.Verify(call, true, {.slot_bytes = 128}, plant),
                IsError(absl::StatusCode::kInternal, fault));
  };
  expect_caught("wrong result", [](Plan& plan) {
    Operand* sources = plan.operands + plan.moves[2].first_operand;
    std::swap(sources[0], sources[2]);
  });
  expect_caught("did not write", [](Plan& plan) { --plan.links[0].flows[kReceive].chunks; });
  expect_caught("never sent", [](Plan& plan) { plan.links[2].flows[kReceive].stages |= 1; });
  expect_caught("ignores a message", [](Plan& plan) { plan.links[2].flows[kSend].stages |= 4; });
  expect_caught("race", [](Plan& plan) { plan.moves[3].output_offset += 64 + 192; });
  expect_caught("not its own", [](Plan& plan) { plan.links[0].send_bytes -= kUnit; });
  expect_caught("larger slots", [](Plan& plan) { plan.links[0].send_bytes += kUnit; });
  expect_caught("too many ports", [](Plan& plan) { plan.links[plan.link_count++] = {}; });
  expect_caught("too many lanes", [](Plan& plan) { ++plan.lanes; });

  // Without an order: a contribution that counts twice, and one that is left out.
  call.method.algorithm = Algorithm::kRing;
  expect_caught("wrong result", [](Plan& plan) {
    Operand* sources = plan.operands + plan.moves[1].first_operand;
    sources[1] = sources[0];
  });
  expect_caught("wrong result", [](Plan& plan) { plan.moves[1].flags &= ~Move::kFolds; });
}

TEST(RelayTest, AOneWayCallIsCutIntoAtMostFourUnlessItsRoomNeedsMore) {
  const Job job(Hosts({2}));
  const auto chunks = [&](Collective collective, size_t size_bytes) {
    const Plan plan = job.PlanOf(0, {.collective = collective, .count = size_bytes},
                                 {.max_lanes = 1, .slot_bytes = 128 << 10, .relay_bytes = 8 << 10})
                          .value();
    return plan.links[1].flows[kSend].chunks;
  };
  for (const auto& [kib, expected] :
       {std::pair<size_t, uint32_t>{15, 1}, {16, 2}, {32, 4}, {256, 4}, {512, 8}, {1024, 16}}) {
    EXPECT_EQ(chunks(Collective::kBroadcast, kib << 10), expected) << kib << " KiB";
  }
  EXPECT_EQ(chunks(Collective::kScatter, 1 << 20), 8);
  EXPECT_EQ(chunks(Collective::kAllGather, 32 << 10), 1);
}

}  // namespace
}  // namespace rccl
