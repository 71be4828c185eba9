// What this process holds, as Linux sees it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace rccl::test {

// By name. The fake GPU keeps its threads for good, so they are left out.
struct Holdings {
  Holdings();

  std::string Describe() const;

  std::vector<std::string> descriptors;
  std::vector<std::string> threads;
};

// Waits, since the library may still be freeing in the background.
void ExpectReturnTo(const Holdings& before);

// The size of the memfds whose names begin with `name` and that are mapped or open, each once.
int64_t SharedBytes(std::string_view name);

}  // namespace rccl::test
