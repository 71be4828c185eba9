#include "collectives/reduce/cpu_copy.h"

#include <algorithm>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace rccl {
namespace {

constexpr std::byte kGuard{0xa5};

// `bytes` at `offset` from a line's start, between guards.
struct Guarded {
  Guarded(size_t offset, size_t size_bytes)
      : memory(size_bytes + 4 * kCacheLineBytes, kGuard),
        bytes(memory.data() + kCacheLineBytes + offset +
                  -reinterpret_cast<uintptr_t>(memory.data()) % kCacheLineBytes,
              size_bytes) {}

  bool Holds(const std::vector<std::byte>& wanted) const {
    std::vector<std::byte> whole(memory.size(), kGuard);
    std::ranges::copy(wanted, whole.begin() + (bytes.data() - memory.data()));
    return whole == memory;
  }

  std::vector<std::byte> memory;
  std::span<std::byte> bytes;
};

class CpuCopyTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) GTEST_SKIP() << "this CPU lacks the target";
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuCopyTest, CopiesAtEveryAlignmentWhateverIsStreamed) {
  std::mt19937 random(1);
  for (const size_t size_bytes : {size_t{1}, size_t{63}, size_t{64}, size_t{1100}, kPieceBytes - 1,
                                  kPieceBytes, kPieceBytes + 1, 3 * kPieceBytes + 70}) {
    std::vector<std::byte> wanted(size_bytes);
    for (std::byte& value : wanted) value = static_cast<std::byte>(random());
    for (size_t offset = 0; offset < kCacheLineBytes; ++offset) {
      for (size_t count = 1; count <= 3; ++count) {
        for (uint32_t streamed = 0; streamed < 1U << count; ++streamed) {
          const Guarded source(random() % kCacheLineBytes, size_bytes);
          const Guarded first(offset, size_bytes);
          const Guarded second(random() % kCacheLineBytes, size_bytes);
          std::ranges::copy(wanted, source.bytes.begin());
          std::byte* const targets[] = {first.bytes.data(), second.bytes.data(),
                                        source.bytes.data()};
          CopyOnCpu(source.bytes.data(), {targets, count}, size_bytes,
                    {streamed, static_cast<uint32_t>(random() % 2)});
          ASSERT_TRUE(source.Holds(wanted) && first.Holds(wanted) &&
                      second.Holds(count > 1 ? wanted : std::vector<std::byte>()))
              << size_bytes << " bytes at " << offset << " to " << count << ", " << streamed;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, CpuCopyTest, testing::Values(HWY_AVX3, HWY_AVX2, HWY_SSE2),
                         [](const auto& info) { return hwy::TargetName(info.param); });

}  // namespace
}  // namespace rccl
