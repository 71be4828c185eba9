#include <string_view>
#include <vector>

#include "tools/dev/fuzzer.h"
#include "transport/verbs/hca_list.h"

namespace rccl {

std::vector<FuzzedDecoder> FuzzedDecoders() {
  const auto decode = [](std::string_view input) {
    const absl::StatusOr<verbs::HcaList> list = verbs::HcaList::Parse(input);
    return list.ok() && list->Choose("mlx5_0", 1).has_value();
  };
  return {{{"=mlx5_0:1:2:3,mlx5_1", "^=rxe:2"}, decode}};
}

}  // namespace rccl
