// NCCL_ALGO: which of NCCL's algorithms each collective may use.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace rccl {

// Both are numbered as tuner plugins know them.
enum class NcclFunction : uint8_t { kBroadcast, kReduce, kAllGather, kReduceScatter, kAllReduce };
enum class NcclAlgorithm : uint8_t {
  kTree,
  kRing,
  kCollNetDirect,
  kCollNetChain,
  kNvls,
  kNvlsTree,
  kPat
};
inline constexpr int kNcclFunctions = 5;
inline constexpr int kNcclAlgorithms = 7;

class AlgorithmRules {
 public:
  // Such as "ring,tree;allreduce:^tree", in any case. Nothing if a name is unknown, or a collective
  // is left with no algorithm.
  static std::optional<AlgorithmRules> Parse(std::string_view text);

  bool Allows(NcclFunction function, NcclAlgorithm algorithm) const {
    return (forbidden_[static_cast<int>(function)] >> static_cast<int>(algorithm) & 1) == 0;
  }
  // Empty for the default, which allows all.
  const std::string& text() const { return text_; }

  bool operator==(const AlgorithmRules&) const = default;

 private:
  std::array<uint8_t, kNcclFunctions> forbidden_ = {};
  std::string text_ = {};
};

}  // namespace rccl
