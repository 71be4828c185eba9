#include "collectives/gpu/direct_launch.h"

#include <algorithm>
#include <bit>

#include "base/sizes.h"

namespace rccl {
namespace {

// In the order of Direct::JobAt.
Forecast ForecastOf(const Direct& direct) {
  Forecast forecast = {};
  uint8_t count = 0;
  for (int rank = 0; rank < direct.ranks; ++rank) {
    forecast.places[rank][0] = direct.offers[rank].input != nullptr ? count++ : Forecast::kNowhere;
  }
  forecast.source_count = count;
  for (int rank = 0; rank < direct.ranks; ++rank) {
    forecast.places[rank][1] = direct.offers[rank].output != nullptr ? count++ : Forecast::kNowhere;
  }
  forecast.target_count = direct.pairwise ? 0 : count - forecast.source_count;
  return forecast;
}

}  // namespace

void PrepareDirect(DirectArguments& arguments, int block_threads, int wave_size) {
  const Direct& direct = arguments.direct;
  // Smaller tiles, as far as that gives more waves work.
  const uint64_t share =
      DivideUp(direct.size_bytes * direct.job_count(), uint64_t{direct.lanes} * block_threads);
  const uint64_t most = kTileBytesPerThread >> (FansOut(arguments.call) ? 1 : 0);
  arguments.largest_tile = wave_size * std::bit_ceil(std::clamp<uint64_t>(share, 16, most));
  arguments.forecast = ForecastOf(direct);
}

}  // namespace rccl
