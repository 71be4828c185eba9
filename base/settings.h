// Every setting of the library, read once into a value that is passed down.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/algorithm_rules.h"
#include "base/backend.h"
#include "base/log.h"
#include "base/setting_texts.h"

namespace rccl {

struct Settings {
  LogLevel debug = LogLevel::kError;                  // NCCL_DEBUG
  std::string debug_file = {};                        // NCCL_DEBUG_FILE
  uint64_t debug_subsystems = kAllSubsystems;         // NCCL_DEBUG_SUBSYS
  std::string trace_file = {};                        // RCCL_TRACE
  std::string conf_file = {};                         // NCCL_CONF_FILE
  std::optional<Backend> device = {};                 // RCCL_DEVICE
  std::string topology_file = {};                     // NCCL_TOPO_FILE
  std::string topology_dump_file = {};                // NCCL_TOPO_DUMP_FILE
  bool ignore_cpu_affinity = false;                   // NCCL_IGNORE_CPU_AFFINITY
  bool multi_rank_gpu = false;                        // NCCL_MULTI_RANK_GPU_ENABLE
  bool check_pointers = false;                        // NCCL_CHECK_POINTERS
  std::optional<bool> blocking = {};                  // NCCL_COMM_BLOCKING
  bool virtual_memory = true;                         // NCCL_CUMEM_ENABLE
  bool p2p_disable = false;                           // NCCL_P2P_DISABLE
  bool local_register = true;                         // NCCL_LOCAL_REGISTER
  std::optional<int> cta_policy = {};                 // NCCL_CTA_POLICY: its flags
  std::optional<int> min_ctas = {};                   // NCCL_MIN_CTAS, else NCCL_MIN_NCHANNELS
  std::optional<int> max_ctas = {};                   // NCCL_MAX_CTAS, else NCCL_MAX_NCHANNELS
  std::optional<size_t> buffer_bytes = {};            // NCCL_BUFFSIZE: staging for each peer
  AlgorithmRules algorithms = {};                     // NCCL_ALGO
  bool any_order = false;                             // RCCL_REDUCTION_ORDER
  std::string tuner_plugin = {};                      // NCCL_TUNER_PLUGIN
  std::string host_id = {};                           // NCCL_HOSTID
  std::string socket_ifname = {};                     // NCCL_SOCKET_IFNAME
  std::string comm_id = {};                           // NCCL_COMM_ID
  std::string job_token = {};                         // RCCL_JOB_TOKEN: a secret, never shown
  bool shm_disable = false;                           // NCCL_SHM_DISABLE
  std::optional<int> sockets_per_thread = {};         // NCCL_NSOCKS_PERTHREAD
  std::optional<int> socket_threads = {};             // NCCL_SOCKET_NTHREADS
  std::string net = {};                               // NCCL_NET
  std::string net_plugin = {};                        // NCCL_NET_PLUGIN
  std::string net_merge_level = "PORT";               // NCCL_NET_MERGE_LEVEL
  std::string net_force_merge = {};                   // NCCL_NET_FORCE_MERGE
  std::string ib_hca = {};                            // NCCL_IB_HCA
  std::optional<int> ib_gid_index = {};               // NCCL_IB_GID_INDEX
  std::optional<int> ib_traffic_class = {};           // NCCL_IB_TC
  std::optional<int> ib_service_level = {};           // NCCL_IB_SL
  int ib_timeout = 20;                                // NCCL_IB_TIMEOUT
  int ib_retry_count = 7;                             // NCCL_IB_RETRY_CNT
  std::optional<int> ib_queue_pairs = {};             // NCCL_IB_QPS_PER_CONNECTION
  bool ib_disable = false;                            // NCCL_IB_DISABLE
  bool ib_relaxed_ordering = true;                    // NCCL_IB_PCI_RELAXED_ORDERING
  bool ib_merge_nics = true;                          // NCCL_IB_MERGE_NICS
  bool ib_warn_rail_local = false;                    // NCCL_IB_WARN_RAIL_LOCAL
  absl::Duration init_timeout = absl::Minutes(10);    // RCCL_INIT_TIMEOUT, in seconds
  absl::Duration destroy_timeout = absl::Seconds(5);  // RCCL_DESTROY_TIMEOUT, likewise
  absl::Duration peer_timeout = absl::Minutes(2);     // RCCL_PEER_TIMEOUT, likewise
  absl::Duration warn_after = absl::Seconds(10);      // RCCL_WARN_AFTER, likewise
  absl::Duration exit_after = absl::Minutes(1);       // RCCL_EXIT_AFTER, likewise
  bool hold_on_error = false;                         // RCCL_ON_ERROR

  // Of a TCP connection, before any limit.
  int64_t sockets() const {
    return int64_t{sockets_per_thread.value_or(1)} * socket_threads.value_or(1);
  }

  bool operator==(const Settings&) const = default;
};

// A row of the table of settings.
struct Setting {
  std::string_view name;
  std::string_view takes;  // Completes "it takes ...".
  std::string_view meaning;
  struct Field {
    bool (*parse)(std::string_view text, Settings& settings);  // False if `text` is not valid.
    std::string (*print)(const Settings& settings);
  } field;

  // Its value in `settings`, as one would type it; empty if the library is left to choose. The
  // value of a secret, whose name has TOKEN, SECRET, KEY or PASS in it, is "(hidden)".
  std::string Show(const Settings& settings) const;
};

std::span<const Setting> AllSettings();

// Gives a setting's text by its name, if it is set.
using SettingSource = absl::FunctionRef<std::optional<std::string>(std::string_view name)>;

// A bad value is kInvalidArgument, with the setting's name, its value and what it takes.
absl::StatusOr<Settings> ParseSettings(SettingSource source);

// The same; an error also says in which file and line the value stands.
absl::StatusOr<Settings> ParseSettings(const SettingTexts& texts);

// From the environment and the files of settings.
absl::StatusOr<Settings> ReadSettings();

}  // namespace rccl
