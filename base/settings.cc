#include "base/settings.h"

#include <array>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"

namespace rccl {
namespace {

std::string Quote(std::string_view text) {
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text), "\"");
}

template <typename T, size_t kCount>
std::optional<T> FindWord(std::string_view text,
                          const std::pair<std::string_view, T> (&words)[kCount]) {
  for (const auto& [word, value] : words) {
    if (absl::EqualsIgnoreCase(text, word)) return value;
  }
  return std::nullopt;
}

// Removes an integer in any C base from the start of `text`.
std::optional<int64_t> ConsumeInteger(std::string_view& text) {
  const std::string terminated(text);
  char* end = nullptr;
  errno = 0;
  const int64_t value = strtoll(terminated.c_str(), &end, 0);
  if (end == terminated.c_str() || errno != 0) return std::nullopt;
  text.remove_prefix(end - terminated.c_str());
  return value;
}

std::optional<int64_t> ToInteger(std::string_view text) {
  const std::optional<int64_t> value = ConsumeInteger(text);
  return text.empty() ? value : std::nullopt;
}

// The parsers. Each gets text that is not empty, and returns whether it was valid. NCCL spells
// "the default" as a negative number, so such a value leaves the field as it is.

bool ParseText(std::string_view text, std::string& field) {
  field = text;
  return true;
}

template <typename Field>
bool ParseSwitch(std::string_view text, Field& field) {
  constexpr std::pair<std::string_view, int64_t> kWords[] = {{"true", 1},  {"yes", 1}, {"on", 1},
                                                             {"false", 0}, {"no", 0},  {"off", 0}};
  std::optional<int64_t> value = FindWord(text, kWords);
  if (!value) value = ToInteger(text);
  if (!value) return false;
  if (*value >= 0) field = *value != 0;
  return true;
}

bool ParseCount(std::string_view text, std::optional<int>& field) {
  const std::optional<int64_t> value = ToInteger(text);
  if (!value || *value > INT_MAX) return false;
  if (*value > 0) field = static_cast<int>(*value);
  return true;
}

template <int kMost, typename Field>
bool ParseUpTo(std::string_view text, Field& field) {
  const std::optional<int64_t> value = ToInteger(text);
  if (!value || *value > kMost) return false;
  if (*value >= 0) field = static_cast<int>(*value);
  return true;
}

// The numbers are those of NCCL's older settings of a distance.
bool ParseMergeLevel(std::string_view text, std::string& field) {
  constexpr std::pair<std::string_view, std::string_view> kLevels[] = {
      {"LOC", "LOC"}, {"PORT", "PORT"}, {"PIX", "PIX"}, {"PXB", "PXB"},
      {"PHB", "PHB"}, {"SYS", "SYS"},   {"0", "LOC"},   {"1", "PIX"},
      {"2", "PXB"},   {"3", "PHB"},     {"4", "SYS"}};
  const std::optional<std::string_view> level = FindWord(text, kLevels);
  if (level) field = *level;
  return level.has_value();
}

template <int64_t kLeast, int64_t kMost>
bool ParseBytes(std::string_view text, std::optional<size_t>& field) {
  constexpr std::pair<std::string_view, int> kShifts[] = {
      {"", 0},    {"b", 0},    {"k", 10}, {"kb", 10}, {"kib", 10}, {"m", 20},
      {"mb", 20}, {"mib", 20}, {"g", 30}, {"gb", 30}, {"gib", 30}};
  const std::optional<int64_t> value = ConsumeInteger(text);
  const std::optional<int> shift = FindWord(absl::StripAsciiWhitespace(text), kShifts);
  if (!value || !shift) return false;
  if (*value < 0) return text.empty();
  if (*value > (kMost >> *shift) || (*value << *shift) < kLeast) return false;
  field = *value << *shift;
  return true;
}

bool ParseTimeout(std::string_view text, absl::Duration& field) {
  absl::Duration value;
  if (double seconds = 0; absl::SimpleAtod(text, &seconds)) {
    if (!(seconds > 0)) return false;  // NaN too.
    value = absl::Seconds(seconds);
  } else {
    std::string compact = absl::AsciiStrToLower(text);
    std::erase(compact, ' ');
    if (!absl::ParseDuration(compact, &value)) return false;
  }
  if (value <= absl::ZeroDuration()) return false;
  field = value;
  return true;
}

bool ParseBackend(std::string_view text, std::optional<Backend>& field) {
  for (const Backend backend : {Backend::kCpu, Backend::kCuda, Backend::kHip}) {
    if (absl::EqualsIgnoreCase(text, Name(backend))) field = backend;
  }
  return field.has_value();
}

bool ParseAlgorithms(std::string_view text, AlgorithmRules& field) {
  const std::optional<AlgorithmRules> rules = AlgorithmRules::Parse(text);
  if (rules) field = *rules;
  return rules.has_value();
}

bool ParseOrder(std::string_view text, Settings& settings) {
  settings.any_order = absl::EqualsIgnoreCase(text, "any");
  return settings.any_order || absl::EqualsIgnoreCase(text, "fixed");
}
std::string PrintOrder(const Settings& settings) { return settings.any_order ? "any" : "fixed"; }

bool ParseOnError(std::string_view text, Settings& settings) {
  settings.hold_on_error = absl::EqualsIgnoreCase(text, "hold");
  return settings.hold_on_error || absl::EqualsIgnoreCase(text, "exit");
}
std::string PrintOnError(const Settings& settings) {
  return settings.hold_on_error ? "hold" : "exit";
}

// By their bits.
constexpr auto kSubsystems = std::to_array<std::string_view>(
    {"INIT", "COLL", "P2P", "SHM", "NET", "GRAPH", "TUNING", "ENV", "ALLOC", "CALL", "PROXY",
     "NVLS", "BOOTSTRAP", "REG", "PROFILE", "RAS"});

// Each release of NCCL and RCCL has more names, so one that is unknown selects nothing.
bool ParseSubsystems(std::string_view text, Settings& settings) {
  const bool inverted = absl::ConsumePrefix(&text, "^");
  uint64_t bits = 0;
  for (const std::string_view word : absl::StrSplit(text, absl::ByAnyChar(", \t"))) {
    if (absl::EqualsIgnoreCase(word, "ALL")) bits = kAllSubsystems;
    for (size_t bit = 0; bit < kSubsystems.size(); ++bit) {
      if (absl::EqualsIgnoreCase(word, kSubsystems[bit])) bits |= uint64_t{1} << bit;
    }
  }
  settings.debug_subsystems = inverted ? ~bits : bits;
  return true;
}
std::string PrintSubsystems(const Settings& settings) {
  if (settings.debug_subsystems == kAllSubsystems) return "ALL";
  std::vector<std::string_view> names;
  for (size_t bit = 0; bit < kSubsystems.size(); ++bit) {
    if ((settings.debug_subsystems >> bit & 1) != 0) names.push_back(kSubsystems[bit]);
  }
  return names.empty() ? "^ALL" : absl::StrJoin(names, ",");
}

// Names or numbers, with `|` between them.
bool ParseCtaPolicy(std::string_view text, std::optional<int>& field) {
  constexpr std::pair<std::string_view, int64_t> kNames[] = {
      {"DEFAULT", 0}, {"EFFICIENCY", 1}, {"ZERO", 2}};
  constexpr std::string_view kPrefix = "NCCL_CTA_POLICY_";
  int64_t flags = 0;
  for (std::string_view word : absl::StrSplit(text, '|')) {
    word = absl::StripAsciiWhitespace(word);
    if (absl::StartsWithIgnoreCase(word, kPrefix)) word.remove_prefix(kPrefix.size());
    std::optional<int64_t> value = FindWord(word, kNames);
    if (!value) value = ToInteger(word);
    if (!value || *value > 3) return false;
    flags |= *value;
  }
  if (flags >= 0) field = static_cast<int>(flags);
  return true;
}

// NCCL runs whatever the level says, so a wrong one must not stop a program here either.
bool ParseLogLevel(std::string_view text, LogLevel& field) {
  constexpr std::pair<std::string_view, LogLevel> kLevels[] = {
      {"NONE", LogLevel::kError}, {"ERROR", LogLevel::kError}, {"VERSION", LogLevel::kVersion},
      {"WARN", LogLevel::kWarn},  {"INFO", LogLevel::kInfo},   {"ABORT", LogLevel::kInfo},
      {"TRACE", LogLevel::kTrace}};
  std::optional<LogLevel> level = FindWord(text, kLevels);
  if (bool on = true; ParseSwitch(text, on) && !on) level = LogLevel::kError;
  if (!level) {
    Log(LogLevel::kError, absl::StrCat("NCCL_DEBUG=", Quote(text), " is not a level; using WARN"));
  }
  field = level.value_or(LogLevel::kWarn);
  return true;
}

template <typename T>
std::string Print(const T& value) {
  return absl::StrCat(value);
}
std::string Print(const AlgorithmRules& value) { return value.text(); }
std::string Print(Backend value) { return Name(value); }
std::string Print(absl::Duration value) { return absl::FormatDuration(value); }
std::string Print(LogLevel value) {
  constexpr const char* kNames[] = {"ERROR", "VERSION", "WARN", "INFO", "TRACE"};
  return kNames[static_cast<int>(value)];
}
template <typename T>
std::string Print(const std::optional<T>& value) {
  return value ? Print(*value) : "";
}

template <auto kParse, auto kField>
constexpr Setting::Field Into = {
    [](std::string_view text, Settings& settings) { return kParse(text, settings.*kField); },
    [](const Settings& settings) { return Print(settings.*kField); }};

constexpr std::string_view kSwitch = "1 or 0";
constexpr std::string_view kCount = "a whole number";
constexpr std::string_view kTime = "seconds above 0, a time such as 5m, or inf";

// A new setting is a field of Settings, a row here and a row in docs/settings.md. Where two rows
// set one field, the later wins.
constexpr auto kTable = std::to_array<Setting>({
    {"NCCL_DEBUG", "NONE, ERROR, VERSION, WARN, INFO, ABORT or TRACE", "How much is logged",
     Into<ParseLogLevel, &Settings::debug>},
    {"NCCL_DEBUG_FILE", "a path", "Where the log goes", Into<ParseText, &Settings::debug_file>},
    {"NCCL_DEBUG_SUBSYS",
     "a list such as INIT,NET or ^TUNING, or ALL",
     "What INFO lines are about",
     {ParseSubsystems, PrintSubsystems}},
    {"RCCL_TRACE", "a path", "Where a timeline of the calls goes",
     Into<ParseText, &Settings::trace_file>},
    {"NCCL_CONF_FILE", "a path, or none", "The user's file of settings",
     Into<ParseText, &Settings::conf_file>},
    {"RCCL_DEVICE", "hip, cuda or cpu", "The back end", Into<ParseBackend, &Settings::device>},
    {"NCCL_TOPO_FILE", "a path", "A topology file, which overrides what is discovered",
     Into<ParseText, &Settings::topology_file>},
    {"NCCL_TOPO_DUMP_FILE", "a path", "Where rank 0 writes its host's topology",
     Into<ParseText, &Settings::topology_dump_file>},
    {"NCCL_IGNORE_CPU_AFFINITY", kSwitch,
     "Lets the progress thread leave the caller's CPUs to be near its GPU",
     Into<ParseSwitch<bool>, &Settings::ignore_cpu_affinity>},
    {"NCCL_MULTI_RANK_GPU_ENABLE", kSwitch, "Lets ranks of one communicator share a GPU",
     Into<ParseSwitch<bool>, &Settings::multi_rank_gpu>},
    {"NCCL_CHECK_POINTERS", kSwitch, "Checks the buffers of each call",
     Into<ParseSwitch<bool>, &Settings::check_pointers>},
    {"NCCL_COMM_BLOCKING", kSwitch, "Overrides `blocking` in every communicator's config",
     Into<ParseSwitch<std::optional<bool>>, &Settings::blocking>},
    {"NCCL_CUMEM_ENABLE", kSwitch, "Uses the GPU's virtual memory API for shared buffers",
     Into<ParseSwitch<bool>, &Settings::virtual_memory>},
    {"NCCL_P2P_DISABLE", kSwitch, "Keeps GPUs from mapping each other's memory",
     Into<ParseSwitch<bool>, &Settings::p2p_disable>},
    {"NCCL_LOCAL_REGISTER", kSwitch, "Lets peers use the buffers of `ncclCommRegister` in place",
     Into<ParseSwitch<bool>, &Settings::local_register>},
    {"NCCL_CTA_POLICY", "DEFAULT, EFFICIENCY or ZERO, or their flags from 0 to 3",
     "Overrides `CTAPolicy` in every config; ZERO prefers the copy engines",
     Into<ParseCtaPolicy, &Settings::cta_policy>},
    {"NCCL_MIN_NCHANNELS", kCount, "The older name of NCCL_MIN_CTAS",
     Into<ParseCount, &Settings::min_ctas>},
    {"NCCL_MIN_CTAS", kCount, "Raises the default of NCCL_MAX_CTAS; small calls still use fewer",
     Into<ParseCount, &Settings::min_ctas>},
    {"NCCL_MAX_NCHANNELS", kCount, "The older name of NCCL_MAX_CTAS",
     Into<ParseCount, &Settings::max_ctas>},
    {"NCCL_MAX_CTAS", kCount, "The most thread blocks of a kernel",
     Into<ParseCount, &Settings::max_ctas>},
    {"NCCL_BUFFSIZE", "a size from 4K to 2G", "Lowers the staging memory for each peer",
     Into<ParseBytes<int64_t{4} << 10, int64_t{2} << 30>, &Settings::buffer_bytes>},
    {"NCCL_ALGO",
     "Tree, Ring, CollNetDirect, CollNetChain, NVLS, NVLSTree or PAT, in lists such as "
     "ring,tree;allreduce:^tree",
     "Limits the choice of schedules, but never changes a result",
     Into<ParseAlgorithms, &Settings::algorithms>},
    {"RCCL_REDUCTION_ORDER",
     "fixed or any",
     "With any, sums and products of floats may take a ring or binary trees",
     {ParseOrder, PrintOrder}},
    {"NCCL_TUNER_PLUGIN", "a library, its suffix, or none", "A tuner, which picks schedules",
     Into<ParseText, &Settings::tuner_plugin>},
    {"NCCL_HOSTID", "any text", "Replaces the identity of this host",
     Into<ParseText, &Settings::host_id>},
    {"NCCL_SOCKET_IFNAME", "a list of interfaces", "The network interfaces that sockets may use",
     Into<ParseText, &Settings::socket_ifname>},
    {"NCCL_COMM_ID", "HOST:PORT or [IPV6]:PORT",
     "Where rank 0 listens, so that no unique id has to be passed around",
     Into<ParseText, &Settings::comm_id>},
    {"RCCL_JOB_TOKEN", "any text", "The secret that ranks prove at NCCL_COMM_ID",
     Into<ParseText, &Settings::job_token>},
    {"NCCL_SHM_DISABLE", kSwitch, "Keeps ranks from sharing host memory",
     Into<ParseSwitch<bool>, &Settings::shm_disable>},
    {"NCCL_NSOCKS_PERTHREAD", kCount, "The sockets of a TCP connection; at most 8 are used",
     Into<ParseCount, &Settings::sockets_per_thread>},
    {"NCCL_SOCKET_NTHREADS", kCount, "Multiplies NCCL_NSOCKS_PERTHREAD, and starts no thread",
     Into<ParseCount, &Settings::socket_threads>},
    {"NCCL_NET", "IB, Socket or a plugin's name", "The network between hosts",
     Into<ParseText, &Settings::net>},
    {"NCCL_NET_PLUGIN", "a list of libraries or their suffixes, or none",
     "Net plugins, in the order to try them", Into<ParseText, &Settings::net_plugin>},
    {"NCCL_NET_MERGE_LEVEL", "LOC, PORT, PIX, PXB, PHB or SYS",
     "How far apart NICs may be and still fuse", Into<ParseMergeLevel, &Settings::net_merge_level>},
    {"NCCL_NET_FORCE_MERGE", "groups of NICs such as mlx5_0,mlx5_1;mlx5_2,mlx5_3",
     "NICs that fuse wherever they are", Into<ParseText, &Settings::net_force_merge>},
    {"NCCL_IB_DISABLE", kSwitch, "Turns the verbs transport off",
     Into<ParseSwitch<bool>, &Settings::ib_disable>},
    {"NCCL_IB_HCA", "a list of name:port:rail:plane", "The RDMA ports that may be used",
     Into<ParseText, &Settings::ib_hca>},
    {"NCCL_IB_GID_INDEX", "a number up to 255", "The GID that a RoCE port uses",
     Into<ParseUpTo<255, std::optional<int>>, &Settings::ib_gid_index>},
    {"NCCL_IB_TC", "a number up to 255", "The traffic class of routed packets",
     Into<ParseUpTo<255, std::optional<int>>, &Settings::ib_traffic_class>},
    {"NCCL_IB_SL", "a number up to 15", "The service level",
     Into<ParseUpTo<15, std::optional<int>>, &Settings::ib_service_level>},
    {"NCCL_IB_TIMEOUT", kCount,
     "A packet is sent again after 4.096 µs times 2 to this power; never for 0 or over 31",
     Into<ParseUpTo<INT_MAX, int>, &Settings::ib_timeout>},
    {"NCCL_IB_RETRY_CNT", kCount, "How often a packet is sent again; at most 7 count",
     Into<ParseUpTo<INT_MAX, int>, &Settings::ib_retry_count>},
    {"NCCL_IB_QPS_PER_CONNECTION", kCount,
     "Queue pairs for each port of a connection; at most 128 in all are used",
     Into<ParseCount, &Settings::ib_queue_pairs>},
    {"NCCL_IB_PCI_RELAXED_ORDERING", kSwitch,
     "Lets NICs reorder their writes over PCIe, where they can",
     Into<ParseSwitch<bool>, &Settings::ib_relaxed_ordering>},
    {"NCCL_IB_MERGE_NICS", kSwitch, "Lets NICs fuse",
     Into<ParseSwitch<bool>, &Settings::ib_merge_nics>},
    {"NCCL_IB_WARN_RAIL_LOCAL", kSwitch,
     "Warns when the ends of a connection use different NICs of their hosts",
     Into<ParseSwitch<bool>, &Settings::ib_warn_rail_local>},
    {"RCCL_INIT_TIMEOUT", kTime, "How long a new communicator waits for its ranks",
     Into<ParseTimeout, &Settings::init_timeout>},
    {"RCCL_DESTROY_TIMEOUT", kTime, "How long a destroyed communicator's work waits for a peer",
     Into<ParseTimeout, &Settings::destroy_timeout>},
    {"RCCL_PEER_TIMEOUT", kTime,
     "How long a rank may be stopped or cut off before that is an error",
     Into<ParseTimeout, &Settings::peer_timeout>},
    {"RCCL_WARN_AFTER", kTime, "How long a rank may be silent or late before a warning names it",
     Into<ParseTimeout, &Settings::warn_after>},
    {"RCCL_ON_ERROR",
     "exit or hold",
     "What the process does when a failure holds a stream and nobody asks",
     {ParseOnError, PrintOnError}},
    {"RCCL_EXIT_AFTER", kTime, "How long such a failure may go unread",
     Into<ParseTimeout, &Settings::exit_after>},
});

}  // namespace

std::string Setting::Show(const Settings& settings) const {
  std::string value = field.print(settings);
  for (const char* word : {"TOKEN", "SECRET", "KEY", "PASS"}) {
    if (!value.empty() && absl::StrContains(name, word)) return "(hidden)";
  }
  return value;
}

std::span<const Setting> AllSettings() { return kTable; }

absl::StatusOr<Settings> ParseSettings(SettingSource source) {
  Settings settings;
  for (const Setting& setting : kTable) {
    const std::string raw = source(setting.name).value_or("");
    const std::string_view text = Unwrap(raw);
    if (!text.empty() && !setting.field.parse(text, settings)) {
      return absl::InvalidArgumentError(
          absl::StrCat(setting.name, "=", Quote(text), " is not valid: it takes ", setting.takes));
    }
  }
  if (settings.min_ctas && settings.max_ctas && *settings.min_ctas > *settings.max_ctas) {
    settings.min_ctas = settings.max_ctas;
  }
  return settings;
}

absl::StatusOr<Settings> ParseSettings(const SettingTexts& texts) {
  std::string_view origin;  // Of the last text that was asked for, which an error is about.
  absl::StatusOr<Settings> settings =
      ParseSettings([&](std::string_view name) -> std::optional<std::string> {
        const auto found = texts.by_name.find(name);
        if (found == texts.by_name.end()) return std::nullopt;
        origin = found->second.origin;
        return found->second.value;
      });
  if (settings.ok() || origin.empty()) return settings;
  return WithContext(settings.status(), origin);
}

absl::StatusOr<Settings> ReadSettings() { return ParseSettings(GatherSettingTexts()); }

}  // namespace rccl
