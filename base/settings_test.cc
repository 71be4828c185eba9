#include "base/settings.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_matchers.h"

namespace rccl {
namespace {

using Values = std::map<std::string_view, std::string_view>;

absl::StatusOr<Settings> TryParse(const Values& values) {
  return ParseSettings([&](std::string_view name) -> std::optional<std::string> {
    const auto found = values.find(name);
    if (found == values.end()) return std::nullopt;
    return std::string(found->second);
  });
}

Settings Parse(const Values& values) {
  const absl::StatusOr<Settings> settings = TryParse(values);
  EXPECT_OK(settings);
  return settings.value_or(Settings());
}

TEST(Settings, EachNameSetsItsOwnField) {
  const std::pair<Values, Settings> cases[] = {
      {{}, {}},
      {{{"NCCL_DEBUG", "info"}}, {.debug = LogLevel::kInfo}},
      {{{"NCCL_DEBUG_FILE", "\"/My Logs/%p\"\r"}}, {.debug_file = "/My Logs/%p"}},
      {{{"NCCL_DEBUG_SUBSYS", "init, Net,VERBS"}}, {.debug_subsystems = 1 | 16}},
      {{{"NCCL_DEBUG_SUBSYS", "^RAS"}}, {.debug_subsystems = ~uint64_t{1 << 15}}},
      {{{"NCCL_DEBUG_SUBSYS", "ALL"}}, {}},
      {{{"RCCL_TRACE", "t.json"}}, {.trace_file = "t.json"}},
      {{{"NCCL_CONF_FILE", "my.conf"}}, {.conf_file = "my.conf"}},
      {{{"RCCL_PEER_TIMEOUT", "5m"}}, {.peer_timeout = absl::Minutes(5)}},
      {{{"RCCL_WARN_AFTER", "inf"}}, {.warn_after = absl::InfiniteDuration()}},
      {{{"RCCL_EXIT_AFTER", "7"}}, {.exit_after = absl::Seconds(7)}},
      {{{"RCCL_ON_ERROR", "HOLD"}}, {.hold_on_error = true}},
      {{{"RCCL_ON_ERROR", "exit"}}, {}},
      {{{"RCCL_DEVICE", "HIP"}}, {.device = Backend::kHip}},
      {{{"RCCL_DEVICE", "Cuda"}}, {.device = Backend::kCuda}},
      {{{"RCCL_DEVICE", "cpu"}}, {.device = Backend::kCpu}},
      {{{"NCCL_TOPO_FILE", "a.xml"}}, {.topology_file = "a.xml"}},
      {{{"NCCL_TOPO_DUMP_FILE", "b.xml"}}, {.topology_dump_file = "b.xml"}},
      {{{"NCCL_IGNORE_CPU_AFFINITY", "1"}}, {.ignore_cpu_affinity = true}},
      {{{"NCCL_MULTI_RANK_GPU_ENABLE", "1"}}, {.multi_rank_gpu = true}},
      {{{"NCCL_CHECK_POINTERS", "1"}}, {.check_pointers = true}},
      {{{"NCCL_CUMEM_ENABLE", "0"}}, {.virtual_memory = false}},
      {{{"NCCL_P2P_DISABLE", "1"}}, {.p2p_disable = true}},
      {{{"NCCL_LOCAL_REGISTER", "0"}}, {.local_register = false}},
      {{{"NCCL_CTA_POLICY", "0"}}, {.cta_policy = 0}},
      {{{"NCCL_MIN_CTAS", "0x10"}}, {.min_ctas = 16}},
      {{{"NCCL_MIN_NCHANNELS", "010"}}, {.min_ctas = 8}},
      {{{"NCCL_MAX_CTAS", "+3"}}, {.max_ctas = 3}},
      {{{"NCCL_MAX_NCHANNELS", "4"}}, {.max_ctas = 4}},
      {{{"NCCL_BUFFSIZE", "4096"}}, {.buffer_bytes = 4096}},
      {{{"NCCL_NET", "AWS Libfabric"}}, {.net = "AWS Libfabric"}},
      {{{"NCCL_NET_MERGE_LEVEL", "pix"}}, {.net_merge_level = "PIX"}},
      {{{"NCCL_NET_MERGE_LEVEL", "3"}}, {.net_merge_level = "PHB"}},
      {{{"NCCL_IB_GID_INDEX", "3"}}, {.ib_gid_index = 3}},
      {{{"NCCL_IB_GID_INDEX", "-1"}}, {}},
      {{{"NCCL_IB_TC", "0x6a"}}, {.ib_traffic_class = 106}},
      {{{"NCCL_IB_TIMEOUT", "22"}}, {.ib_timeout = 22}},
      {{{"NCCL_IB_PCI_RELAXED_ORDERING", "2"}}, {}},
      {{{"RCCL_REDUCTION_ORDER", "ANY"}}, {.any_order = true}},
      {{{"RCCL_REDUCTION_ORDER", "Fixed"}}, {}},
      {{{"NCCL_TUNER_PLUGIN", "ofi"}}, {.tuner_plugin = "ofi"}},
      {{{"NCCL_HOSTID", "it's Mine"}}, {.host_id = "it's Mine"}},
      {{{"NCCL_SOCKET_IFNAME", "'^=docker0,lo'"}}, {.socket_ifname = "^=docker0,lo"}},
      {{{"NCCL_COMM_ID", "\"[::1]:29400\"\r"}}, {.comm_id = "[::1]:29400"}},
      {{{"RCCL_JOB_TOKEN", "Open Sesame\n"}}, {.job_token = "Open Sesame"}},
      {{{"NCCL_SHM_DISABLE", "1"}}, {.shm_disable = true}},
      {{{"NCCL_NSOCKS_PERTHREAD", "4"}}, {.sockets_per_thread = 4}},
      {{{"NCCL_SOCKET_NTHREADS", "2"}}, {.socket_threads = 2}},
      {{{"RCCL_INIT_TIMEOUT", "90"}}, {.init_timeout = absl::Seconds(90)}},
  };
  for (const auto& [values, expected] : cases) {
    EXPECT_TRUE(Parse(values) == expected) << testing::PrintToString(values);
  }
}

TEST(Settings, AlgorithmsAreListedForAllCollectivesOrForOne) {
  // For each collective, the numbers of the algorithms that it may use.
  const auto allowed = [](const char* text) {
    const AlgorithmRules rules = Parse({{"NCCL_ALGO", text}}).algorithms;
    std::string found;
    for (int function = 0; function < kNcclFunctions; ++function, found += ' ') {
      for (int i = 0; i < kNcclAlgorithms; ++i) {
        if (rules.Allows(static_cast<NcclFunction>(function), static_cast<NcclAlgorithm>(i))) {
          absl::StrAppend(&found, i);
        }
      }
    }
    return found;
  };
  EXPECT_EQ(allowed("Ring"), "1 1 1 1 1 ");
  EXPECT_EQ(allowed("allreduce:tree"), "0123456 0123456 0123456 0123456 0 ");
  EXPECT_EQ(allowed("'ring, NVLSTree; All_Reduce : ^tree,PAT; reduce:nvls;'\r"),
            "15 4 15 15 12345 ");
  for (const char* bad : {"rings", "allreduce:", "send:ring", "allreduce:tree;ring", "ring,^tree",
                          "^tree,ring,collnetdirect,collnetchain,nvls,nvlstree,pat"}) {
    EXPECT_THAT(TryParse({{"NCCL_ALGO", bad}}), IsError(absl::StatusCode::kInvalidArgument, bad));
  }
}

TEST(Settings, EmptyMeansUnset) {
  for (const Setting& setting : AllSettings()) {
    for (const char* text : {"", " \r\n", "\"\"", "' '"}) {
      EXPECT_TRUE(Parse({{setting.name, text}}) == Settings()) << setting.name << "=" << text;
    }
  }
}

TEST(Settings, ReadsValuesAsPeopleTypeThem) {
  for (const char* text : {"1", " 1\r", "\"1\"", "' True '", "YES", "on", "0x1", "2"}) {
    EXPECT_TRUE(Parse({{"NCCL_P2P_DISABLE", text}}).p2p_disable) << text;
  }
  for (const char* text : {"0", "\t0\n", "False", "no", "OFF"}) {
    EXPECT_FALSE(Parse({{"NCCL_CUMEM_ENABLE", text}}).virtual_memory) << text;
  }
  for (const char* text : {"4194304", "0x400000", "4096k", "4M", "4 MB", "4MiB", "4194304B"}) {
    EXPECT_EQ(Parse({{"NCCL_BUFFSIZE", text}}).buffer_bytes, size_t{4} << 20) << text;
  }
  EXPECT_EQ(Parse({{"NCCL_BUFFSIZE", "2G"}}).buffer_bytes, size_t{2} << 30);
  for (const char* text : {"90", "90.0", "90s", "90 S", "1.5m", "1m30s", "90000ms"}) {
    EXPECT_EQ(Parse({{"RCCL_INIT_TIMEOUT", text}}).init_timeout, absl::Seconds(90)) << text;
  }
  for (const char* text :
       {"2", "zero", "NCCL_CTA_POLICY_ZERO", "nccl_cta_policy_zero", "0 | 0x2"}) {
    EXPECT_EQ(Parse({{"NCCL_CTA_POLICY", text}}).cta_policy, 2) << text;
  }
  EXPECT_EQ(Parse({{"NCCL_CTA_POLICY", "Efficiency|ZERO"}}).cta_policy, 3);
  EXPECT_EQ(Parse({{"RCCL_INIT_TIMEOUT", "inf"}}).init_timeout, absl::InfiniteDuration());
}

TEST(Settings, NcclsWaysOfSayingDefaultGiveTheDefault) {
  for (const char* name : {"NCCL_CUMEM_ENABLE", "NCCL_P2P_DISABLE", "NCCL_BUFFSIZE",
                           "NCCL_MIN_CTAS", "NCCL_MAX_NCHANNELS", "NCCL_CTA_POLICY"}) {
    for (const char* text : {"-1", "-2", "-2147483648"}) {
      EXPECT_TRUE(Parse({{name, text}}) == Settings()) << name << "=" << text;
    }
  }
  EXPECT_TRUE(Parse({{"NCCL_MAX_CTAS", "0"}}) == Settings());
}

TEST(Settings, TheNewerNameAndTheUpperBoundWin) {
  EXPECT_EQ(Parse({{"NCCL_MAX_CTAS", "2"}, {"NCCL_MAX_NCHANNELS", "4"}}).max_ctas, 2);
  EXPECT_EQ(Parse({{"NCCL_MIN_CTAS", "2"}, {"NCCL_MIN_NCHANNELS", "4"}}).min_ctas, 2);
  EXPECT_EQ(Parse({{"NCCL_MAX_CTAS", "0"}, {"NCCL_MAX_NCHANNELS", "4"}}).max_ctas, 4);
  EXPECT_EQ(Parse({{"NCCL_MIN_CTAS", "9"}, {"NCCL_MAX_CTAS", "4"}}).min_ctas, 4);
}

TEST(Settings, NoLogLevelIsFatal) {
  const std::pair<const char*, LogLevel> levels[] = {
      {"NONE", LogLevel::kError},  {"error", LogLevel::kError},     {"0", LogLevel::kError},
      {"Warn", LogLevel::kWarn},   {"VERSION", LogLevel::kVersion}, {"ABORT", LogLevel::kInfo},
      {"TRACE", LogLevel::kTrace}, {"loud", LogLevel::kWarn}};
  for (const auto& [text, level] : levels) {
    EXPECT_EQ(Parse({{"NCCL_DEBUG", text}}).debug, level) << text;
  }
  EXPECT_EQ(LastWarning(), "NCCL_DEBUG=\"loud\" is not a level; using WARN");
}

TEST(Settings, ABadValueIsNamedWithWhatWouldDo) {
  const std::pair<const char*, std::vector<const char*>> cases[] = {
      {"RCCL_DEVICE", {"gpu", "cpu,hip"}},
      {"NCCL_P2P_DISABLE", {"maybe", "1x", "1 0"}},
      {"NCCL_CTA_POLICY", {"4", "none", "ZERO|", "ZERO,DEFAULT"}},
      {"NCCL_MAX_CTAS", {"many", "1.5", "4k", "2147483648", "99999999999999999999"}},
      {"NCCL_BUFFSIZE", {"0", "4095", "3k", "3G", "-1M", "M", "4T", "9007199254740992G"}},
      {"NCCL_IB_SL", {"16", "high"}},
      {"NCCL_NET_MERGE_LEVEL", {"NVL", "5"}},
      {"RCCL_INIT_TIMEOUT", {"0", "0s", "-1", "-inf", "nan", "soon"}}};
  for (const auto& [name, texts] : cases) {
    for (const char* text : texts) {
      EXPECT_THAT(TryParse({{name, text}}),
                  IsError(absl::StatusCode::kInvalidArgument,
                          absl::StrCat(name, "=\"", text, "\" is not valid: it takes ")));
    }
  }
  EXPECT_EQ(TryParse({{"RCCL_DEVICE", "a\nb"}}).status().message(),
            R"(RCCL_DEVICE="a\nb" is not valid: it takes hip, cuda or cpu)");
}

TEST(Settings, ShownValuesReadBackTheSame) {
  const Settings settings = Parse({{"NCCL_DEBUG", "warn"},
                                   {"RCCL_DEVICE", "HIP"},
                                   {"NCCL_CUMEM_ENABLE", "off"},
                                   {"NCCL_COMM_BLOCKING", "no"},
                                   {"NCCL_BUFFSIZE", "1M"},
                                   {"NCCL_HOSTID", "seven"},
                                   {"RCCL_INIT_TIMEOUT", "90.5"}});
  std::map<std::string_view, std::string> shown;
  for (const Setting& setting : AllSettings()) shown[setting.name] = setting.Show(settings);
  EXPECT_TRUE(Parse(Values(shown.begin(), shown.end())) == settings);
}

TEST(Settings, ASecretIsNotShown) {
  const Settings settings = Parse({{"NCCL_HOSTID", "seven"}});
  Setting row = *std::ranges::find(AllSettings(), "NCCL_HOSTID", &Setting::name);
  EXPECT_EQ(row.Show(settings), "seven");
  row.name = "RCCL_JOB_TOKEN";
  EXPECT_EQ(row.Show(settings), "(hidden)");
  EXPECT_EQ(row.Show(Settings()), "");
}

TEST(Settings, ComeFromTheEnvironment) {
  setenv("NCCL_HOSTID", "seven", 1);
  ASSERT_OK_AND_ASSIGN(const Settings settings, ReadSettings());
  EXPECT_EQ(settings.host_id, "seven");
}

TEST(Settings, TheDocumentListsExactlyTheTable) {
  std::vector<std::string> documented;
  std::ifstream document("docs/settings.md");
  for (std::string line; std::getline(document, line);) {
    const std::vector<std::string> cells = absl::StrSplit(line, " | ");
    if (line.starts_with("| `") && cells.size() == 4) {
      documented.push_back(absl::StrCat(cells[0], " ", cells[1], " ", cells[3]));
    }
  }
  std::vector<std::string> table;
  for (const Setting& setting : AllSettings()) {
    table.push_back(
        absl::StrCat("| `", setting.name, "` ", setting.takes, " ", setting.meaning, " |"));
  }
  EXPECT_EQ(documented, table);
}

}  // namespace
}  // namespace rccl
