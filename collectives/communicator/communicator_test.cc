#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/gpu/fake/fake_driver.h"
#include "base/status_matchers.h"
#include "collectives/communicator/agreement.h"
#include "collectives/communicator/making.h"
#include "collectives/communicator/runtime.h"
#include "transport/control/test_ranks.h"

namespace rccl {
namespace {

using enum MemoryKind;

// Ranks with a capable GPU each. `hosts` has each host's number of ranks.
std::vector<Card> GpuCards(const std::vector<int>& hosts) {
  std::vector<Card> cards;
  for (size_t host = 0; host < hosts.size(); ++host) {
    for (int gpu = 0; gpu < hosts[host]; ++gpu) {
      cards.push_back({.facts = {.compute_units = 132,
                                 .max_lanes = 32,
                                 .backend = Backend::kHip,
                                 .virtual_memory = 1,
                                 .peer_access = 1,
                                 .uuid = {static_cast<uint8_t>(gpu)}},
                       .host_key = absl::StrCat("host ", host)});
      absl::StrCat("0000:", gpu, ":00.0").copy(cards.back().facts.pci_bus_id.data(), 16);
    }
  }
  return cards;
}

absl::StatusOr<Agreement> Reach(const std::vector<std::string_view>& cards) {
  return Agreement::Reach(cards, [](int rank) { return absl::StrCat("rank ", rank); });
}

absl::StatusOr<Agreement> Reach(const std::vector<Card>& cards) {
  std::vector<std::string> encoded;
  encoded.reserve(cards.size());
  for (const Card& card : cards) encoded.push_back(card.Encode());
  return Reach(std::vector<std::string_view>(encoded.begin(), encoded.end()));
}

auto IsRefused(const std::string& text) {
  return IsError(absl::StatusCode::kFailedPrecondition, text);
}

TEST(AgreementTest, RefusesAnotherVersionOrBackEnd) {
  std::vector<Card> cards = GpuCards({3});
  const std::string whole = cards[0].Encode();
  for (const size_t length : {size_t{0}, sizeof(Card::Facts) - 1}) {
    EXPECT_THAT(Reach(std::vector<std::string_view>{whole, whole.substr(0, length)}),
                IsRefused("rank 1 runs another version"));
  }
  cards[2].facts.backend = Backend::kCpu;
  EXPECT_THAT(Reach(cards), IsRefused("rank 0 runs on hip but rank 2 on cpu; set RCCL_DEVICE"));
  ++cards[2].facts.protocol;
  EXPECT_THAT(Reach(cards), IsRefused("rank 2 runs another version"));
}

TEST(AgreementTest, RanksShareAGpuOnlyIfAllOfThemMay) {
  std::vector<Card> cards = GpuCards({3, 3});
  EXPECT_OK(Reach(cards));  // Two hosts' GPUs may have one address.
  cards[5].facts.pci_bus_id = cards[4].facts.pci_bus_id;
  EXPECT_OK(Reach(cards));  // So may two partitions of one GPU.
  cards[5].facts.uuid = cards[4].facts.uuid;
  EXPECT_THAT(Reach(cards), IsRefused("rank 4 and rank 5 both use the GPU at 0000:1:00.0;"));
  cards[4].facts.may_share_gpu = 1;
  EXPECT_THAT(Reach(cards), IsRefused("NCCL_MULTI_RANK_GPU_ENABLE=1"));
  cards[5].facts.may_share_gpu = 1;
  EXPECT_OK(Reach(cards));
}

TEST(AgreementTest, CpuRanksAreCrowdedIfTheyOutnumberTheProcessorsThatTheyShare) {
  std::vector<Card> cards(3, {.facts = {.compute_units = 3}, .host_key = "host"});
  EXPECT_FALSE(Reach(cards).value().budget.crowded);
  cards[2].facts.compute_units = 2;
  EXPECT_TRUE(Reach(cards).value().budget.crowded);
  cards[1].facts.uuid[0] = 1;  // It has other processors.
  EXPECT_FALSE(Reach(cards).value().budget.crowded);
  cards[1] = cards[0];
  cards[0].host_key = "another";
  EXPECT_FALSE(Reach(cards).value().budget.crowded);
}

TEST(AgreementTest, OneRanksStripesCountForAll) {
  std::vector<Card> cards(3);
  EXPECT_FALSE(Reach(cards).value().budget.striped);
  cards[1].facts.stripes = 1;
  EXPECT_TRUE(Reach(cards).value().budget.striped);
}

TEST(AgreementTest, ALargeHostCountsAsSeveralOfEvenSizes) {
  const auto parted = [](const std::vector<int>& hosts) {
    const Placement placement = Reach(GpuCards(hosts)).value().placement;
    std::vector<int> sizes;
    for (int host = 0; host < placement.host_count(); ++host) {
      const std::span<const int> ranks = placement.ranks_on(host);
      sizes.push_back(static_cast<int>(ranks.size()));
      EXPECT_EQ(ranks.back() - ranks.front() + 1, sizes.back());
    }
    return sizes;
  };
  EXPECT_EQ(parted(std::vector(100, 64)), std::vector(100, 64));
  EXPECT_EQ(parted({65}), std::vector({33, 32}));
  EXPECT_EQ(parted({128, 3, 129}), std::vector({64, 64, 3, 43, 43, 43}));
}

TEST(AgreementTest, RanksOfOneGpuAreFoundInAnyPartOfALargeHost) {
  std::vector<Card> cards = GpuCards({70});
  cards[69] = cards[0];
  EXPECT_THAT(Reach(cards), IsRefused("rank 0 and rank 69 both use the GPU"));
  cards[0].facts.may_share_gpu = 1;
  std::ranges::fill(cards, Card(cards[0]));
  EXPECT_EQ(Reach(cards).value().budget.max_lanes, 132 / 70);
}

TEST(AgreementTest, TheSmallestBudgetWinsAndAllBlocksFitOnTheirGpu) {
  std::vector<Card> cards = GpuCards({4});
  const auto budget = [&] { return Reach(cards).value().budget; };
  EXPECT_TRUE(budget().on_gpu);
  EXPECT_EQ(budget().max_lanes, 32);
  for (Card& card : cards) card.facts.max_lanes = 1000;
  EXPECT_EQ(budget().max_lanes, kMaxLanes);
  cards[1].facts.may_share_gpu = 1;
  cards[2] = cards[3] = cards[1];
  EXPECT_EQ(budget().max_lanes, 132 / 3);
  cards[0].facts.max_lanes = 7;
  EXPECT_EQ(budget().max_lanes, 7);
  cards[3].facts.compute_units = 2;
  EXPECT_EQ(budget().max_lanes, 1);

  EXPECT_FALSE(budget().bytes_per_peer.has_value());
  cards[1].facts.bytes_per_peer = 8192;
  cards[2].facts.bytes_per_peer = 1 << 20;
  EXPECT_EQ(budget().bytes_per_peer.value_or(0), 8192);
}

TEST(AgreementTest, KindsOfMemoryAreThoseThatEveryRankAllows) {
  std::vector<Card> cards = GpuCards({3});
  EXPECT_EQ(Reach(cards).value().kinds, std::vector({kVirtual, kIpc, kHost}));
  cards[1].facts.virtual_memory = 0;
  EXPECT_EQ(Reach(cards).value().kinds, std::vector({kIpc, kHost}));
  cards[2].facts.peer_access = 0;
  EXPECT_EQ(Reach(cards).value().kinds, std::vector({kHost}));

  ASSERT_OK_AND_ASSIGN(const Agreement cpu,
                       Reach(std::vector<Card>{{{}, "a"}, {{}, ""}, {{}, "a"}}));
  EXPECT_EQ(cpu.kinds, std::vector({kHost}));
  EXPECT_FALSE(cpu.budget.on_gpu);
  EXPECT_THAT(std::vector(cpu.placement.neighbours(0).begin(), cpu.placement.neighbours(0).end()),
              testing::ElementsAre(0, 2));
}

TEST(AgreementTest, RanksWithNoMemoryToShareCountAsHosts) {
  std::vector<Card> cards = GpuCards({3, 2});
  cards[1].facts.host_memory = 0;
  EXPECT_EQ(Reach(cards).value().kinds, std::vector({kVirtual, kIpc}));
  EXPECT_EQ(Reach(cards).value().placement.host_count(), 2);
  cards[4].facts.peer_access = 0;
  EXPECT_EQ(Reach(cards).value().placement.host_count(), 5);
  cards[0] = cards[1];
  EXPECT_THAT(Reach(cards), IsRefused("rank 0 and rank 1 both use the GPU"));

  std::vector<Card> cpus(3);
  cpus[2].facts.host_memory = 0;
  EXPECT_EQ(Reach(cpus).value().placement.host_count(), 3);
}

TEST(RuntimeTest, IsSharedAndGoesAwayWithItsLastUser) {
  const int descriptors = CountDescriptors();
  ASSERT_OK_AND_ASSIGN(std::shared_ptr<Runtime> runtime, Runtime::Acquire({.socket_ifname = "lo"}));
  EXPECT_EQ(Runtime::Acquire({.socket_ifname = "lo"}).value(), runtime);
  JoinRequest request;
  request.settings.socket_ifname = "lo";
  ASSERT_OK_AND_ASSIGN(const UniqueId id, runtime->MakeId());
  runtime->ForgetServedIds();
  const std::weak_ptr<Runtime> watched = std::exchange(runtime, nullptr);
  ASSERT_FALSE(watched.expired()) << "The id still waits for its ranks.";

  std::vector<Making> makings;
  std::shared_ptr<Communicator> ranks[2];
  for (const int rank : {0, 1}) {
    ranks[rank] = makings.emplace_back(Making::Init(request, {id}, rank, 2)).child;
  }
  ASSERT_OK(MakeAll(std::move(makings)));
  for (auto& rank : ranks) {
    EXPECT_FALSE(watched.expired());
    rank.reset();
  }
  EXPECT_TRUE(watched.expired());
  EXPECT_EQ(CountDescriptors(), descriptors);
}

TEST(RuntimeTest, LoadsKernelsOnceForEachDeviceWhileTheyAreUsed) {
  const std::unique_ptr<gpu::Driver> driver = gpu::fake::MakeFakeDriver({.device_count = 2});
  ASSERT_OK_AND_ASSIGN(const std::shared_ptr<Runtime> runtime,
                       Runtime::Acquire({.socket_ifname = "lo"}));
  ASSERT_OK_AND_ASSIGN(auto kernels, runtime->KernelsOn(*driver, 1));
  EXPECT_EQ(kernels->device->ordinal(), 1);
  EXPECT_EQ(runtime->KernelsOn(*driver, 1).value(), kernels);
  EXPECT_EQ(runtime->KernelsOn(*driver, 0).value()->device->ordinal(), 0);
  EXPECT_THAT(runtime->KernelsOn(*driver, 2), IsError(absl::StatusCode::kInvalidArgument, "GPU 2"));
  const std::weak_ptr<const LoadedKernels> watched = std::exchange(kernels, nullptr);
  EXPECT_TRUE(watched.expired());
}

}  // namespace
}  // namespace rccl
