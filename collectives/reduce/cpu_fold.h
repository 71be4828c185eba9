// Folds on the CPU, with the widest vectors that it has.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "collectives/reduce/cpu_copy.h"
#include "collectives/reduce/fold.h"

namespace rccl {

// Writes the fold of 1 to kMaxFoldSources `sources` to each of `targets`. `weights` has an entry
// for each source, and is read only by kWeightedSum. Pointers need only element alignment; no byte
// past `size_bytes` is touched. A target may equal a source, but not overlap it otherwise. The
// result does not depend on the caller's floating-point mode, which is left as it was. Allocates
// nothing.
void FoldOnCpu(const Fold& fold, std::span<const std::byte* const> sources, const uint64_t* weights,
               std::span<std::byte* const> targets, size_t size_bytes, Caching caching = {});

}  // namespace rccl
