// Reads the code that the library embeds for each AMD target. The sequences of cache operations are
// those of the memory models in LLVM's "User Guide for AMDGPU Backend".
#include <algorithm>
#include <cstdlib>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "base/gpu/fake/kernel_registry.h"
#include "base/gpu/hip_image.h"
#include "base/status_matchers.h"
#include "collectives/gpu/kernels.h"
#include "collectives/gpu/machine_code/amd_listing.h"
#include "gtest/gtest.h"

namespace rccl {
namespace {

using Code = std::span<const std::string>;

// A letter for each instruction that bears on the order of global memory:
//   L, S  a flag's load (or swap) or store     l, s  any other
//   w     a wait for all loads                v     a wait for all stores
//   B     a write-back of the L2 cache        |     a barrier
//   I, i  invalidations of the outer and the inner cache
std::string Letters(std::string_view architecture, Code code) {
  const bool has_scopes = architecture == "gfx942" || architecture == "gfx950";
  const bool counts_stores_apart = !architecture.starts_with("gfx9");
  std::string letters;
  for (const std::string& line : code) {
    const bool system = line.ends_with(has_scopes ? " sc0 sc1" : " glc");
    if (line.starts_with("global_load")) letters += system ? "L" : "l";
    if (line.starts_with("global_atomic")) letters += "L";
    if (line.starts_with("global_store")) {
      // Without scopes, a flag looks like any other word.
      const bool word = absl::StrContains(line, "_dwordx2 ") || absl::StrContains(line, "_b64 ");
      letters += (has_scopes ? system : word) ? "S" : "s";
    }
    if (line.starts_with("s_waitcnt ") && absl::StrContains(line, "vmcnt(0)")) {
      letters += counts_stores_apart ? "w" : "wv";
    }
    if (line == "s_waitcnt_vscnt null, 0x0") letters += "v";
    if (line == (has_scopes ? "buffer_wbl2 sc0 sc1" : "buffer_wbl2")) letters += "B";
    if (line == "buffer_inv sc0 sc1") letters += "Ii";
    if (line == "buffer_invl2" || line == "buffer_gl1_inv") letters += "I";
    if (line == "buffer_wbinvl1_vol" || line == "buffer_gl0_inv") letters += "i";
    if (line == "s_barrier") letters += "|";
  }
  return letters;
}

// Empty if every release, acquire and barrier is whole.
std::string FaultIn(std::string_view letters) {
  for (size_t at = 0; at < letters.size(); ++at) {
    const std::string_view before = letters.substr(0, at);
    const std::string_view after = letters.substr(at + 1);
    const std::string_view waits_before = before.substr(before.find_last_not_of("wv") + 1);
    const std::string_view waits_after = after.substr(0, after.find_first_not_of("wv"));
    const auto has = [](std::string_view waits, char wait) {
      return absl::StrContains(waits, wait);
    };
    const char* fault = nullptr;
    if (letters[at] == 'B' && !has(waits_after, 'v')) fault = "a write-back is waited for";
    if (letters[at] == 'I' && !(has(waits_before, 'w') && after.starts_with('i') &&
                                before.substr(0, at - waits_before.size()).ends_with('L'))) {
      fault = "both caches are invalidated after the flag's load has returned";
    }
    if (letters[at] == '|' && !(has(waits_before, 'w') && has(waits_before, 'v'))) {
      fault = "a barrier follows the wave's loads and stores";
    }
    if (fault != nullptr) {
      return absl::StrCat(fault, ": ", letters.substr(at - std::min<size_t>(at, 6), 13));
    }
  }
  return "";
}

TEST(OrderCheckTest, FindsPlantedFaults) {
  const std::vector<std::string> whole = {"global_load_dwordx2 v[0:1], v2, s[0:1] sc0 sc1",
                                          "s_waitcnt vmcnt(0)",
                                          "buffer_inv sc0 sc1",
                                          "global_store_dwordx4 v2, v[4:7], s[2:3]",
                                          "s_waitcnt vmcnt(0) lgkmcnt(0)",
                                          "s_barrier",
                                          "buffer_wbl2 sc0 sc1",
                                          "s_waitcnt vmcnt(0)",
                                          "global_store_dwordx2 v2, v[0:1], s[4:5] sc0 sc1"};
  EXPECT_EQ(FaultIn(Letters("gfx942", whole)), "");
  for (const int dropped : {0, 1, 4, 7}) {
    std::vector<std::string> code = whole;
    code.erase(code.begin() + dropped);
    EXPECT_NE(FaultIn(Letters("gfx942", code)), "") << whole[dropped];
  }
}

bool IsWide(std::string_view line, std::string_view access) {
  return line.starts_with(absl::StrCat(access, "_dwordx4")) ||
         line.starts_with(absl::StrCat(access, "_b128"));
}

// How often 16-byte stores follow 16-byte loads, with no narrower access between them.
struct WideLoops {
  int copies = 0;
  int sums = 0;
};

WideLoops WideLoopsIn(Code code) {
  WideLoops loops;
  bool loaded = false;
  bool added = false;
  for (const std::string& line : code) {
    added |= line.starts_with("v_") && absl::StrContains(line, "add_f32");
    if (!line.starts_with("global_")) continue;
    if (loaded && IsWide(line, "global_store")) ++(added ? loops.sums : loops.copies);
    loaded = IsWide(line, "global_load");
    added = false;
  }
  return loops;
}

class AmdCodeTest : public testing::TestWithParam<size_t> {
 protected:
  void SetUp() override {
    static auto& listed = *new std::map<size_t, std::map<std::string, AmdKernel>>;
    const gpu::hip::CodeObject object = gpu::hip::CodeObjectsIn(kKernelsAmd)[GetParam()];
    architecture_ = object.architecture;
    if (!listed.contains(GetParam())) {
      const char* tools = std::getenv("LLVM_TOOLS");
      ASSERT_NE(tools, nullptr);
      ASSERT_OK_AND_ASSIGN(listed[GetParam()], ListAmdKernels(tools, object.elf));
    }
    kernels_ = listed[GetParam()];
    ASSERT_TRUE(kernels_.contains("ncclPlan"));
  }

  std::string_view architecture_;
  std::map<std::string, AmdKernel> kernels_;
};

// Scalar registers may spill: they go to lanes of vector registers.
TEST_P(AmdCodeTest, NoKernelSpillsToMemory) {
  for (const auto& [name, kernel] : kernels_) {
    EXPECT_EQ(kernel.facts.at("private_segment_fixed_size"), 0U) << name;
  }
}

TEST_P(AmdCodeTest, TheArgumentIsLaidOutAsOnTheHost) {
  for (const auto& [name, kernel] : kernels_) {
    const gpu::fake::HostKernel* host = gpu::fake::HostKernel::Find(name);
    ASSERT_NE(host, nullptr) << name;
    ASSERT_EQ(kernel.arguments.size(), 1U) << name;
    EXPECT_EQ(kernel.arguments[0].offset, 0U) << name;
    EXPECT_EQ(kernel.arguments[0].size_bytes, host->argument_bytes()) << name;
  }
}

TEST_P(AmdCodeTest, CopiesAndSumsMoveSixteenBytesAtOnce) {
  for (const char* name : {"ncclPlan", "ncclShortPlan", "ncclDirect", "ncclGroup", "ncclSendRecv",
                           "ncclMail", "ncclRootCopies"}) {
    EXPECT_GT(WideLoopsIn(kernels_[name].instructions).copies, 0) << name;
  }
  // One at least for each of fp32, bf16 and fp16.
  for (const char* name : {"ncclPlan", "ncclShortPlan", "ncclDirect", "ncclGroup"}) {
    EXPECT_GE(WideLoopsIn(kernels_[name].instructions).sums, 3) << name;
  }
}

TEST_P(AmdCodeTest, FlagsHaveTheirCacheOperations) {
  if (architecture_.starts_with("gfx12")) GTEST_SKIP() << "its cache operations are not known here";
  for (const auto& [name, kernel] : kernels_) {
    EXPECT_EQ(FaultIn(Letters(architecture_, kernel.instructions)), "") << name;
  }
  // RDNA's release writes nothing back.
  const char* release = architecture_.starts_with("gfx9") ? "B" : "wvS";
  for (const char* name : {"ncclPlan", "ncclShortPlan", "ncclDirect", "ncclGroup", "ncclSendRecv",
                           "ncclMail", "ncclSignals"}) {
    const std::string letters = Letters(architecture_, kernels_[name].instructions);
    EXPECT_TRUE(absl::StrContains(letters, release) && absl::StrContains(letters, "Ii")) << name;
  }
}

// So the conversions are those of formats.h, which //collectives/reduce checks for every value. The
// hardware's differ between chips.
TEST_P(AmdCodeTest, EightBitFloatsAreConvertedInSoftware) {
  for (const auto& [name, kernel] : kernels_) {
    for (const std::string& line : kernel.instructions) {
      ASSERT_FALSE(absl::StrContains(line, "_fp8") || absl::StrContains(line, "_bf8")) << name;
    }
  }
}

// The folds fuse nothing, so a mixed multiply-add is the compiler's: a product plus zero, which
// loses the sign of -0.
TEST_P(AmdCodeTest, HalfProductsKeepTheSignOfZero) {
  for (const auto& [name, kernel] : kernels_) {
    for (const std::string& line : kernel.instructions) {
      ASSERT_FALSE(line.starts_with("v_fma_mix") || line.starts_with("v_mad_mix"))
          << name << ": " << line;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, AmdCodeTest,
                         testing::Range(size_t{0}, gpu::hip::CodeObjectsIn(kKernelsAmd).size()),
                         [](const auto& info) {
                           return std::string(
                               gpu::hip::CodeObjectsIn(kKernelsAmd)[info.param].architecture);
                         });

}  // namespace
}  // namespace rccl
