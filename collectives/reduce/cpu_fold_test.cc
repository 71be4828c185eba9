#include "collectives/reduce/cpu_fold.h"

#include <xmmintrin.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "collectives/reduce/formats.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "tests/reference/arithmetic.h"
#include "tests/reference/samples.h"

namespace rccl {
namespace {

using enum DataType;
using enum FoldOp;
using Values = std::vector<uint64_t>;

constexpr FoldOp kOps[] = {kSum, kProduct, kMax, kMin, kWeightedSum};
constexpr unsigned kDefaultMode = _MM_MASK_MASK;
constexpr std::byte kGuard{0xa5};

const reference::Type& ModelOf(DataType type) { return reference::kTypes[static_cast<int>(type)]; }

// Every value, and the fp32 values at and around each point where rounding changes.
template <DataType T>
void CheckConversions() {
  const reference::Type& model = ModelOf(T);
  std::vector<float> probes = {HUGE_VALF, NAN, 3e38F, 1e6F, 1e-30F, 1e-45F, 0};
  for (uint32_t bits = 0; bits <= model.all_bits(); ++bits) {
    const auto expected = static_cast<float>(reference::Decode(model, bits));
    const auto widened = static_cast<uint32_t>(WidenBits(T, bits | ~model.all_bits()));
    if (std::isnan(expected)) {
      ASSERT_TRUE(std::isnan(std::bit_cast<float>(widened))) << model.name << " " << bits;
      probes.push_back(std::bit_cast<float>(widened));
      continue;
    }
    ASSERT_EQ(widened, std::bit_cast<uint32_t>(expected)) << model.name << " " << bits;
    if (bits == 0 || bits > model.largest_finite) continue;
    const auto half_step = static_cast<float>((expected - reference::Decode(model, bits - 1)) / 2);
    for (const float point : {expected - half_step, expected, expected + half_step}) {
      probes.insert(probes.end(),
                    {std::nextafter(point, 0.0F), point, std::nextafter(point, HUGE_VALF)});
    }
  }
  for (const float probe : probes) {
    for (const float value : {probe, -probe}) {
      ASSERT_EQ(NarrowFloat<T>(value), reference::Encode(model, value))
          << model.name << " " << value;
    }
  }
}

TEST(FormatsTest, ConversionsMatchTheModel) {
  CheckConversions<kFloat16>();
  CheckConversions<kBfloat16>();
  CheckConversions<kFloat8E4M3>();
  CheckConversions<kFloat8E5M2>();
  CheckConversions<kFloat8E4M3Fnuz>();
  CheckConversions<kFloat8E5M2Fnuz>();
}

// The formats' published limits, which tie the model down too.
static_assert(WidenFloat<kFloat16>(0x7bff) == 65504 && WidenFloat<kFloat16>(1) == 0x1p-24F);
static_assert(WidenFloat<kFloat8E4M3>(0x7e) == 448 && WidenFloat<kFloat8E4M3>(1) == 0x1p-9F);
static_assert(WidenFloat<kFloat8E5M2>(0x7b) == 57344 && WidenFloat<kFloat8E5M2>(1) == 0x1p-16F);
static_assert(WidenFloat<kFloat8E4M3Fnuz>(0x7f) == 240 &&
              WidenFloat<kFloat8E4M3Fnuz>(1) == 0x1p-10F);
static_assert(WidenFloat<kFloat8E5M2Fnuz>(0x7f) == 57344 &&
              WidenFloat<kFloat8E5M2Fnuz>(1) == 0x1p-17F);
static_assert(NarrowFloat<kFloat16>(65520) == 0x7c00 && NarrowFloat<kFloat8E5M2>(1e9) == 0x7b);
static_assert(WidenBits(kInt8, 0xfe) == 0xfe && WidenBits(kFloat64, ~0ULL) == ~0ULL);

// A fold's inputs, and what the model makes of them.
struct Problem {
  Fold fold;
  std::vector<Values> sources;
  Values weights;
  Values expected;
};

Problem Solve(const Fold& fold, std::vector<Values> sources, uint64_t seed) {
  const reference::Type& model = ModelOf(fold.type);
  Problem problem = {fold, std::move(sources), {}, {}};
  auto op = static_cast<reference::Op>(fold.op);
  if (fold.op == kWeightedSum) {
    op = reference::Op::kSum;
    for (size_t i = 0; i < problem.sources.size(); ++i) {
      problem.weights.push_back(reference::OrdinarySample(reference::WideType(model), seed + i));
    }
  }
  Values column;
  for (size_t i = 0; i < problem.sources[0].size(); ++i) {
    column.clear();
    for (const Values& source : problem.sources) column.push_back(source[i]);
    const uint64_t total = reference::FoldNode(model, op, column, problem.weights);
    problem.expected.push_back(fold.divisor > 1 ? reference::Divide(model, total, fold.divisor)
                                                : total);
  }
  return problem;
}

Problem RandomProblem(const Fold& fold, int source_count, size_t count) {
  const uint64_t seed = reference::Mix(static_cast<int>(fold.op), source_count);
  std::vector<Values> sources(source_count, Values(count));
  for (int source = 0; source < source_count; ++source) {
    for (size_t i = 0; i < count; ++i) {
      sources[source][i] = reference::Sample(ModelOf(fold.type), seed, source, i);
    }
  }
  return Solve(fold, std::move(sources), seed);
}

struct Call {
  size_t count = 0;  // The problem's first elements.
  size_t target_count = 1;
  bool in_place = false;  // The last source is one more target.
  unsigned mode = kDefaultMode;
  Caching caching = {};
};

testing::AssertionResult Folds(const Problem& problem, const Call& call) {
  const size_t element_bytes = SizeBytes(problem.fold.type);
  const size_t size_bytes = call.count * element_bytes;
  // Each buffer has its own alignment. A source ends with its allocation, for AddressSanitizer.
  std::vector<std::vector<std::byte>> buffers;
  const auto allocate = [&](size_t guard_bytes) {
    const size_t offset = (1 + (buffers.size() + call.count) % 7) * element_bytes;
    return buffers.emplace_back(offset + size_bytes + guard_bytes, kGuard).data() + offset;
  };
  std::vector<const std::byte*> sources;
  std::vector<std::byte*> targets;
  for (const Values& values : problem.sources) {
    const bool is_target = call.in_place && &values == &problem.sources.back();
    std::byte* source = allocate(is_target ? 1 : 0);
    for (size_t i = 0; i < call.count; ++i) {
      std::memcpy(source + i * element_bytes, &values[i], element_bytes);
    }
    sources.push_back(source);
    if (is_target) targets.push_back(source);
  }
  for (size_t i = 0; i < call.target_count; ++i) targets.push_back(allocate(1));

  _mm_setcsr(call.mode);
  FoldOnCpu(problem.fold, sources, problem.weights.data(), targets, size_bytes, call.caching);
  const unsigned mode_after = _mm_getcsr() & ~unsigned{_MM_EXCEPT_MASK};
  _mm_setcsr(kDefaultMode);

  const auto failure = [&] {
    return testing::AssertionFailure()
           << Name(problem.fold.type) << ", op " << static_cast<int>(problem.fold.op) << ", "
           << sources.size() << " sources, " << call.count << " elements: ";
  };
  if (mode_after != call.mode) return failure() << "the mode changed";
  for (const std::byte* target : targets) {
    if (target[-1] != kGuard || target[size_bytes] != kGuard) return failure() << "guard written";
    for (size_t i = 0; i < call.count; ++i) {
      uint64_t actual = 0;
      std::memcpy(&actual, target + i * element_bytes, element_bytes);
      if (actual != problem.expected[i]) {
        return failure() << "element " << i << " is " << actual << ", not " << problem.expected[i];
      }
    }
  }
  return testing::AssertionSuccess();
}

class CpuFoldTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & GetParam()) == 0) GTEST_SKIP() << "this CPU lacks the target";
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(CpuFoldTest, MatchesTheModelInEveryShape) {
  for (int type = 0; type < kDataTypeCount; ++type) {
    for (const FoldOp op : kOps) {
      for (int sources = 1; sources <= kMaxFoldSources; ++sources) {
        const Problem problem = RandomProblem({static_cast<DataType>(type), op}, sources, 301);
        for (const size_t count : {0, 1, 3, 4, 7, 8, 17, 31, 32, 33, 64, 79, 128, 255, 256, 301}) {
          ASSERT_TRUE(Folds(problem, {count, count == 79 ? 16 : 1 + count % 2, count % 3 == 1}));
        }
      }
    }
  }
}

TEST_P(CpuFoldTest, StreamingChangesNoBit) {
  for (const Fold fold :
       {Fold{kInt8, kSum, 3}, Fold{kBfloat16, kWeightedSum}, Fold{kFloat64, kMax}}) {
    const size_t piece = kPieceBytes / SizeBytes(fold.type);
    const Problem problem = RandomProblem(fold, 3, 3 * piece + 9);
    for (const size_t count : {size_t{1}, piece, piece + 1, 2 * piece - 1, 3 * piece + 9}) {
      for (uint32_t streamed = 1; streamed < 8; ++streamed) {
        ASSERT_TRUE(Folds(problem, {count, 2, true, kDefaultMode, {streamed, streamed % 2}}))
            << streamed;
      }
    }
  }
}

TEST_P(CpuFoldTest, FoldsEveryPairOfFp8Values) {
  std::vector<Values> pairs(2);
  for (uint64_t pair = 0; pair < 1 << 16; ++pair) {
    pairs[0].push_back(pair >> 8);
    pairs[1].push_back(pair & 0xff);
  }
  for (const DataType type : {kFloat8E4M3, kFloat8E5M2, kFloat8E4M3Fnuz, kFloat8E5M2Fnuz}) {
    for (const FoldOp op : kOps) ASSERT_TRUE(Folds(Solve({type, op}, pairs, 1), {1 << 16}));
  }
}

TEST_P(CpuFoldTest, ScalesEvery16BitValue) {
  Values all(1 << 16);
  for (size_t i = 0; i < all.size(); ++i) all[i] = i;
  for (const DataType type : {kFloat16, kBfloat16}) {
    for (const FoldOp op : {kSum, kWeightedSum}) {
      ASSERT_TRUE(Folds(Solve({type, op}, {all}, 1), {all.size()}));
    }
  }
}

TEST_P(CpuFoldTest, DividesIntegerSumsTowardZero) {
  for (const DataType type : {kInt8, kUint8, kInt32, kUint32, kInt64, kUint64}) {
    for (const uint32_t divisor : {2U, 3U, 49U, 128U, 1000U, 0x7fffffffU}) {
      const Problem problem = RandomProblem({type, kSum, divisor}, divisor % 2 == 0 ? 3 : 1, 4500);
      for (const size_t count : {0, 5, 2048, 4500}) ASSERT_TRUE(Folds(problem, {count, 2, true}));
    }
  }
}

TEST_P(CpuFoldTest, IgnoresAndKeepsTheCallersMode) {
  constexpr unsigned kFlushDenormals = 0x8040;  // FTZ and DAZ.
  constexpr unsigned kTrapEverything = 0;
  for (int type = static_cast<int>(kFloat16); type < kDataTypeCount; ++type) {
    for (const FoldOp op : kOps) {
      const Problem problem = RandomProblem({static_cast<DataType>(type), op}, 3, 301);
      for (const unsigned mode :
           {kDefaultMode | kFlushDenormals, kDefaultMode | _MM_ROUND_UP,
            kDefaultMode | _MM_ROUND_DOWN, kDefaultMode | _MM_ROUND_TOWARD_ZERO, kTrapEverything}) {
        ASSERT_TRUE(Folds(problem, {.count = 301, .mode = mode})) << "mode " << mode;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, CpuFoldTest, testing::Values(HWY_AVX3, HWY_AVX2, HWY_SSE2),
                         [](const auto& info) { return hwy::TargetName(info.param); });

}  // namespace
}  // namespace rccl
