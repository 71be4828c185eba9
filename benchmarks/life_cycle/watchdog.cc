#include "benchmarks/life_cycle/watchdog.h"

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

namespace rccl::life_cycle {
namespace {

char message[256];

void OnAlarm(int /*signal*/) {
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, message, std::strlen(message));
  _exit(1);
}

}  // namespace

void Watch(std::string_view step, int seconds) {
  alarm(0);
  std::snprintf(message, sizeof(message), "%s: %.*s: not done after %d s\n",
                program_invocation_short_name, static_cast<int>(step.size()), step.data(), seconds);
  std::signal(SIGALRM, OnAlarm);
  alarm(seconds);
}

}  // namespace rccl::life_cycle
