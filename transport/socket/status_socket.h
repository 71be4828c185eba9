// Where a process tells its own user how its communicators stand. It never reads from a caller.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/unique_fd.h"

namespace rccl {

// A Unix socket that is named after this process, and leaves no file.
absl::StatusOr<UniqueFd> ListenForStatusCallers();

// A caller that is this user or root, if one waits. Others are dropped. Never blocks.
UniqueFd AcceptStatusCaller(const UniqueFd& listener);

// Removes from `text` what could be sent without blocking, or all of it if the caller has gone.
void SendStatus(const UniqueFd& caller, std::string& text);

// All that process `pid` has to say. It must be in this network namespace.
absl::StatusOr<std::string> AskForStatus(int pid, absl::Duration patience);

}  // namespace rccl
