// The function through which one of NCCL's plugins logs.
#pragma once

#include <cstdint>
#include <string>

namespace rccl {

using PluginLogger = void(int level, uint64_t subsystems, const char* file, int line,
                          const char* format, ...);

// NCCL's levels are NONE, VERSION, WARN, INFO and more. RCCL has ERROR after the first.
constexpr int PluginWarnLevel(bool on_amd) { return on_amd ? 3 : 2; }

// One that writes to the library's log.
PluginLogger* LoggerForPlugins(bool on_amd);

// The last warning that a plugin logged on this thread, which is then forgotten.
std::string TakePluginWarning();

}  // namespace rccl
