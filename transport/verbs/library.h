// rdma-core's libibverbs, opened at run time. Posting and polling are inline in its header.
#pragma once

#include <infiniband/verbs.h>

#include <string>

#include "absl/status/statusor.h"

namespace rccl::verbs {

// clang-format off
#define RCCL_VERBS_REQUIRED(X)                                                                   \
  X(get_device_list) X(free_device_list) X(open_device) X(close_device) X(query_device)          \
  X(query_port) X(query_gid) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(dereg_mr) X(create_cq)        \
  X(destroy_cq) X(create_qp) X(modify_qp) X(destroy_qp) X(get_async_event) X(ack_async_event)    \
  X(wc_status_str) X(fork_init)
// Null in older releases.
#define RCCL_VERBS_OPTIONAL(X) X(reg_mr_iova2) X(reg_dmabuf_mr) X(is_fork_initialized)
// clang-format on

struct Library {
  static absl::StatusOr<Library> Open();

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares `name`.
#define RCCL_VERBS_FIELD(name) decltype(&ibv_##name) name = nullptr;
  RCCL_VERBS_REQUIRED(RCCL_VERBS_FIELD)
  RCCL_VERBS_OPTIONAL(RCCL_VERBS_FIELD)
#undef RCCL_VERBS_FIELD
  decltype(&_ibv_query_gid_ex) query_gid_ex = nullptr;  // Optional too.

  std::string sysfs = "/sys";
};

}  // namespace rccl::verbs
