#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "collectives/watch/report.h"
#include "tools/dev/fuzzer.h"

namespace rccl {

std::vector<FuzzedDecoder> FuzzedDecoders() {
  CallHistory history;
  history.Add({.count = 4});
  history.Add({.collective = Collective::kSendTo, .root = 1});
  const auto decode = [](std::string_view input) {
    const std::optional<Standing> standing = Standing::Decode(input, 2);
    if (!standing) return false;
    const Report report = {.standings = {{0, *standing}, {1, {}}},
                           .own_calls = standing->last_batch};
    return !(report.Verdict([](int) { return std::string(); }) + report.Details()).empty();
  };
  return {{{Standing::Of(history, true).Encode()}, decode}};
}

}  // namespace rccl
