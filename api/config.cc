#include "api/config.h"

#include <algorithm>
#include <climits>
#include <cstddef>
#include <cstring>
#include <span>

#include "api/results.h"
#include "base/status.h"

namespace rccl {
namespace {

struct Field {
  const char* name;
  size_t offset;
  unsigned since;
  int least;
  int most;
};

#define FIELD(name, minor, patch, least, most) \
  Field { #name, offsetof(ncclConfig_t, name), NCCL_VERSION(2, minor, patch), least, most }

// The fields that have invalid values.
constexpr Field kBlocking = FIELD(blocking, 14, 0, 0, 1);
constexpr Field kMinCtas = FIELD(minCTAs, 17, 0, 1, INT_MAX);
constexpr Field kMaxCtas = FIELD(maxCTAs, 17, 0, 1, INT_MAX);
constexpr Field kSplitShare = FIELD(splitShare, 18, 0, 0, 1);
constexpr Field kPolicy =
    FIELD(CTAPolicy, 27, 0, 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO);
constexpr Field kShrinkShare = FIELD(shrinkShare, 27, 0, 0, 1);
constexpr Field kFields[] = {
    kBlocking,
    FIELD(cgaClusterSize, 17, 0, 0, INT_MAX),
    kMinCtas,
    kMaxCtas,
    kSplitShare,
    FIELD(collnetEnable, 27, 0, 0, 1),
    kPolicy,
    kShrinkShare,
    FIELD(nvlsCTAs, 27, 0, 1, INT_MAX),
    FIELD(nChannelsPerNetPeer, 28, 0, 1, INT_MAX),
    FIELD(nvlinkCentricSched, 28, 0, 0, 1),
    FIELD(graphUsageMode, 29, 0, 0, 2),
    FIELD(numRmaCtx, 29, 0, 0, INT_MAX),
    FIELD(maxP2pPeers, 30, 3, 1, INT_MAX),
    FIELD(graphStreamOrdering, 30, 7, 0, 1),
};

#undef FIELD

#define FIELD(name, least, most) \
  Field { #name, offsetof(ncclCollConfig_t, name), 0, least, most }

constexpr Field kCallMinCtas = FIELD(minCTAs, 1, INT_MAX);
constexpr Field kCallMaxCtas = FIELD(maxCTAs, 1, INT_MAX);
constexpr Field kForce = FIELD(forceAlgSelection, 0, 1);
constexpr Field kCallPolicy =
    FIELD(CTAPolicy, 0, NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO);
constexpr Field kCallFields[] = {
    kCallMinCtas, kCallMaxCtas, FIELD(nvlsCTAs, 1, INT_MAX), FIELD(cgaClusterSize, 0, INT_MAX),
    kForce,       kCallPolicy,
};

#undef FIELD

// The caller's struct may be shorter than ours, so it is only ever read as bytes.
class Versioned {
 public:
  explicit Versioned(const void* config) : bytes_(static_cast<const char*>(config)) {}

  // Nothing if the struct ends before it.
  template <typename T>
  std::optional<T> At(size_t offset, unsigned since = 0) const {
    if (offset + sizeof(T) > Read<size_t>(offsetof(ncclConfig_t, size)) ||
        Read<unsigned>(offsetof(ncclConfig_t, version)) < since) {
      return std::nullopt;
    }
    return Read<T>(offset);
  }

  // Nothing if it is undefined, too.
  std::optional<int> Get(const Field& field) const {
    const std::optional<int> value = At<int>(field.offset, field.since);
    return value == NCCL_CONFIG_UNDEF_INT ? std::nullopt : value;
  }

  absl::Status Check(const char* initializer, std::span<const Field> fields, const Field& min_ctas,
                     const Field& max_ctas) const {
    if (!At<unsigned>(offsetof(ncclConfig_t, version)) ||
        Read<unsigned>(offsetof(ncclConfig_t, magic)) != NCCL_API_MAGIC) {
      return BadArgument("config has a wrong size or magic; start it from ", initializer);
    }
    for (const Field& field : fields) {
      const std::optional<int> value = Get(field);
      if (!value || (*value >= field.least && *value <= field.most)) continue;
      return BadArgument("config->", field.name, " is ", *value, "; it must be at least ",
                         field.least,
                         field.most == INT_MAX ? "" : absl::StrCat(" and at most ", field.most));
    }
    const int least = Get(min_ctas).value_or(1);
    const int most = Get(max_ctas).value_or(INT_MAX);
    if (least <= most) return absl::OkStatus();
    return BadArgument("config->minCTAs is ", least, ", more than config->maxCTAs, ", most);
  }

 private:
  template <typename T>
  T Read(size_t offset) const {
    T value;
    std::memcpy(static_cast<void*>(&value), bytes_ + offset, sizeof(T));
    return value;
  }

  const char* bytes_;
};

}  // namespace

absl::StatusOr<CommunicatorConfig> ReadConfig(const ncclConfig_t* config) {
  if (config == nullptr) return CommunicatorConfig();
  const Versioned fields(config);
  RETURN_IF_ERROR(fields.Check("NCCL_CONFIG_INITIALIZER", kFields, kMinCtas, kMaxCtas));
  const char* net_name =
      fields.At<const char*>(offsetof(ncclConfig_t, netName), NCCL_VERSION(2, 17, 0))
          .value_or(nullptr);
  const int traffic_class =
      fields.At<int>(offsetof(ncclConfig_t, trafficClass), NCCL_VERSION(2, 26, 0)).value_or(-1);
  return CommunicatorConfig{
      .blocking = fields.Get(kBlocking) != 0,
      .min_ctas = fields.Get(kMinCtas),
      .max_ctas = fields.Get(kMaxCtas),
      .cta_policy = fields.Get(kPolicy).value_or(0),
      .split_share = fields.Get(kSplitShare) == 1,
      .shrink_share = fields.Get(kShrinkShare) == 1,
      .net_name = net_name != nullptr ? net_name : "",
      .traffic_class = traffic_class >= 0 ? std::optional(traffic_class) : std::nullopt};
}

absl::Status ReadCollConfig(const ncclCollConfig_t* config, Call& call, int& policy) {
  if (config == nullptr) return absl::OkStatus();
  const Versioned fields(config);
  RETURN_IF_ERROR(
      fields.Check("NCCL_COLLCONFIG_INITIALIZER", kCallFields, kCallMinCtas, kCallMaxCtas));
  const char* selection =
      fields.At<const char*>(offsetof(ncclCollConfig_t, algSelection)).value_or(nullptr);
  if (selection != nullptr && *selection != '\0' && fields.Get(kForce) != 0) {
    return BadArgument(
        "config->algSelection is set, but this library selects algorithms only by NCCL_ALGO; "
        "set config->forceAlgSelection to 0 to let it choose");
  }
  policy = fields.Get(kCallPolicy).value_or(policy);
  call.max_blocks = std::min<int>(fields.Get(kCallMaxCtas).value_or(0), UINT8_MAX);
  call.launch_event =
      fields.At<void*>(offsetof(ncclCollConfig_t, launchCompletionEvent), NCCL_VERSION(2, 32, 0))
          .value_or(nullptr);
  return absl::OkStatus();
}

}  // namespace rccl
