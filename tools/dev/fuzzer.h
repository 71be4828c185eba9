// What a fuzz target defines. See cc_fuzzer in fuzzer.bzl.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace rccl {

struct FuzzedDecoder {
  std::vector<std::string> examples;  // Valid input, which the fuzzer starts from.
  // Must neither crash nor fail an RCCL_CHECK. Returns whether the input was accepted.
  std::function<bool(std::string_view input)> decode;
};

// An input's first byte picks among them.
std::vector<FuzzedDecoder> FuzzedDecoders();

}  // namespace rccl
