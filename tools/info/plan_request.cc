#include "tools/info/plan_request.h"

#include <algorithm>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/sizes.h"
#include "base/status.h"
#include "collectives/schedule/plan.h"
#include "transport/control/team.h"

namespace rccl::info {
namespace {

class Reader {
 public:
  explicit Reader(const std::map<std::string, std::string>& flags) : flags_(flags) {}

  bool Has(const std::string& name) const { return flags_.contains(name); }
  std::string_view Get(const std::string& name, std::string_view otherwise) const {
    return Has(name) ? absl::StripAsciiWhitespace(flags_.at(name)) : otherwise;
  }

  absl::Status Refuse(const std::string& name, std::string_view takes) const {
    return absl::InvalidArgumentError(absl::StrCat(name, " takes ", takes, ", not \"",
                                                   absl::Utf8SafeCHexEscape(Get(name, "")), "\""));
  }

  absl::StatusOr<int> Integer(const std::string& name, int otherwise, int least, int most) const {
    int value = otherwise;
    if (!Has(name)) return value;
    if (absl::SimpleAtoi(Get(name, ""), &value) && value >= least && value <= most) return value;
    return Refuse(name, absl::StrCat("a number from ", least, " to ", most));
  }

  // The index of a word, whatever its case and its dashes or underscores.
  absl::StatusOr<int> Word(const std::string& name, int otherwise,
                           std::span<const std::string> words) const {
    if (!Has(name)) return otherwise;
    const auto plain = [](std::string_view word) {
      std::string text = absl::AsciiStrToLower(word);
      std::erase_if(text, [](char letter) { return letter == '-' || letter == '_'; });
      return std::string(absl::StripPrefix(text, "nccl"));
    };
    const auto found = std::ranges::find(words, plain(Get(name, "")), plain);
    if (found != words.end()) return static_cast<int>(found - words.begin());
    return Refuse(name, absl::StrJoin(words, ", "));
  }

  absl::StatusOr<uint64_t> Bytes(const std::string& name, std::string_view otherwise) const {
    constexpr std::string_view kUnits = "kmgt";
    const std::string lower = absl::AsciiStrToLower(Get(name, otherwise));
    std::string_view text = absl::StripSuffix(absl::StripSuffix(lower, "ib"), "b");
    const size_t unit = text.empty() ? std::string_view::npos : kUnits.find(text.back());
    if (unit != std::string_view::npos) text.remove_suffix(1);
    const size_t shift = 10 * (unit + 1);
    uint64_t value = 0;
    if (absl::SimpleAtoi(text, &value) && value > 0 && value <= kMaxBufferBytes >> shift) {
      return value << shift;
    }
    return Refuse(name, "a size from 1 to 256T, such as 64M");
  }

 private:
  const std::map<std::string, std::string>& flags_;
};

// How many ranks each host has.
absl::StatusOr<std::vector<int>> ReadHosts(const Reader& flags) {
  const std::string_view text = flags.Get("--hosts", "1");
  if (text.find(',') == std::string_view::npos) {
    ASSIGN_OR_RETURN(const int hosts, flags.Integer("--hosts", 1, 1, kMaxTeamSize));
    const int most = std::min(hosts * kMaxLocalRanks, kMaxTeamSize);
    ASSIGN_OR_RETURN(const int ranks,
                     flags.Integer("--ranks", std::min(8 * hosts, most), hosts, most));
    std::vector<int> sizes(hosts, ranks / hosts);
    std::fill_n(sizes.begin(), ranks % hosts, ranks / hosts + 1);
    return sizes;
  }
  std::vector<int> sizes;
  int ranks = 0;
  for (const std::string_view word : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    int& size = sizes.emplace_back();
    if (!absl::SimpleAtoi(word, &size) || size < 1 || size > kMaxLocalRanks ||
        ranks + size > kMaxTeamSize) {
      sizes.clear();
      break;
    }
    ranks += size;
  }
  if (sizes.empty()) {
    return flags.Refuse(
        "--hosts", absl::StrCat("a list of 1 to ", kMaxLocalRanks, " ranks a host, ", kMaxTeamSize,
                                " at most in all"));
  }
  RETURN_IF_ERROR(flags.Integer("--ranks", ranks, ranks, ranks).status());
  return sizes;
}

template <typename Enum>
std::vector<std::string> NamesUpTo(Enum last) {
  std::vector<std::string> names;
  for (int i = 0; i <= static_cast<int>(last); ++i) names.push_back(Name(static_cast<Enum>(i)));
  return names;
}

}  // namespace

absl::StatusOr<PlanRequest> PlanRequest::Read(const std::map<std::string, std::string>& given) {
  const Reader flags(given);
  PlanRequest request;
  ASSIGN_OR_RETURN(const std::vector<int> sizes, ReadHosts(flags));
  for (size_t host = 0; host < sizes.size(); ++host) {
    request.host_keys.insert(request.host_keys.end(), sizes[host], absl::StrCat(host));
  }
  const int ranks = static_cast<int>(request.host_keys.size());
  Call& call = request.call;
  ASSIGN_OR_RETURN(const int collective,
                   flags.Word("--collective", 0, NamesUpTo(Collective::kScatter)));
  call.collective = static_cast<Collective>(collective);
  ASSIGN_OR_RETURN(const int type, flags.Word("--type", static_cast<int>(DataType::kFloat32),
                                              NamesUpTo(DataType::kFloat8E5M2)));
  call.type = static_cast<DataType>(type);
  ASSIGN_OR_RETURN(const int op, flags.Word("--op", 0, NamesUpTo(ReduceOp::kPreMulSum)));
  if (Reduces(call.collective)) call.op = static_cast<ReduceOp>(op);
  ASSIGN_OR_RETURN(call.root, flags.Integer("--root", 0, 0, ranks - 1));
  ASSIGN_OR_RETURN(request.rank, flags.Integer("--rank", 0, 0, ranks - 1));
  ASSIGN_OR_RETURN(const uint64_t bytes, flags.Bytes("--bytes", "64M"));
  const bool blocks = InputHasBlocks(call.collective) || OutputHasBlocks(call.collective) ||
                      call.collective == Collective::kAllToAllV;
  call.count = DivideUp(bytes, uint64_t{SizeBytes(call.type)} * (blocks ? ranks : 1));
  const std::string devices[] = {"cpu", "gpu"};
  ASSIGN_OR_RETURN(const int device, flags.Word("--device", -1, devices));
  if (device >= 0) request.on_gpu = device == 1;
  return request;
}

}  // namespace rccl::info
