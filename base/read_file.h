// Reads a file that a user has named.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/statusor.h"

namespace rccl {

// Stops soon after `most_bytes`, so a longer result means that the file is too large. An error
// starts with the path.
absl::StatusOr<std::string> ReadFileUpTo(const std::string& path, size_t most_bytes);

}  // namespace rccl
