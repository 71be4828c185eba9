// Reads the PTX that the library embeds.
#include <cstdlib>
#include <fstream>
#include <span>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "gtest/gtest.h"

namespace rccl {
namespace {

// What comes before the first kernel, and then each kernel from its name on.
std::vector<std::string> PtxParts() {
  const char* path = std::getenv("PTX");
  std::ostringstream text;
  if (path != nullptr) text << std::ifstream(path).rdbuf();
  return absl::StrSplit(text.str(), ".entry ");
}

std::string_view NameOf(std::string_view kernel) { return kernel.substr(0, kernel.find('(')); }

// A function that is not inlined, or a choice between two addresses in the argument, makes every
// read of it a load from global memory.
TEST(NvidiaCodeTest, KernelsReadTheirArgumentAsConstants) {
  const std::vector<std::string> parts = PtxParts();
  ASSERT_GT(parts.size(), 1);
  for (const std::string_view kernel : std::span(parts).subspan(1)) {
    EXPECT_FALSE(absl::StrContains(kernel, "cvta.param")) << NameOf(kernel);
  }
}

// After barrier.sync the parts of a wave stay apart, and a plan takes up to half as long again.
TEST(NvidiaCodeTest, BarriersJoinTheirWaves) {
  int with_barriers = 0;
  for (const std::string_view kernel : PtxParts()) {
    EXPECT_FALSE(absl::StrContains(kernel, "barrier.sync")) << NameOf(kernel);
    with_barriers += absl::StrContains(kernel, "bar.sync") ? 1 : 0;
  }
  EXPECT_GT(with_barriers, 0);
}

TEST(NvidiaCodeTest, KernelsThatMayStartEarlyWaitBeforeTheyTouchMemory) {
  const std::vector<std::string> parts = PtxParts();
  ASSERT_GT(parts.size(), 1);
  const bool early = !absl::StrContains(parts[0], ".target sm_8");
  for (const std::string_view kernel : std::span(parts).subspan(1)) {
    EXPECT_EQ(kernel.find("griddepcontrol.wait") < kernel.find(".global"), early) << NameOf(kernel);
  }
}

}  // namespace
}  // namespace rccl
