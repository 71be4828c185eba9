// What the library holds on each device, over all ledgers of the process.
#pragma once

#include <cstddef>

#include "base/backend.h"

namespace rccl {

// Own blocks that have memory now: neither imported nor released ones.
struct Holdings {
  size_t block_count = 0;
  size_t bytes = 0;

  bool operator==(const Holdings&) const = default;
};

// All host memory counts under the CPU's device 0. Devices from 256 up are not counted, and a
// forked child starts with nothing. Takes no lock, so the two numbers may be a block apart.
Holdings HoldingsOn(Backend backend, int ordinal);

// Counts one block while it lives. Any thread may make or destroy one, during exit too.
class Holding {
 public:
  Holding(Backend backend, int ordinal, size_t size_bytes);
  Holding(const Holding&) = delete;
  Holding& operator=(const Holding&) = delete;
  ~Holding();

  struct Counters;

 private:
  Counters* const counters_;
  const size_t size_bytes_;
};

}  // namespace rccl
