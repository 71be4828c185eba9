// For code that runs as another library's plugin.
#pragma once

#include <string_view>

#include "base/log.h"

namespace rccl {

// From now on `relay` gets every line but those of kTrace, and nothing is printed.
void RelayLog(void (*relay)(LogLevel level, std::string_view text));

}  // namespace rccl
