#include "tools/dev/fuzzer.h"

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <fstream>

#include "absl/base/no_destructor.h"
#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace rccl {
namespace {

const std::vector<FuzzedDecoder>& Decoders() {
  static const absl::NoDestructor<std::vector<FuzzedDecoder>> decoders(FuzzedDecoders());
  return *decoders;
}

}  // namespace
}  // namespace rccl

// Writes the examples into the folder FUZZ_CORPUS.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* const folder = std::getenv("FUZZ_CORPUS");
  int files = 0;
  char selector = 0;
  for (const rccl::FuzzedDecoder& decoder : rccl::Decoders()) {
    for (const std::string& example : decoder.examples) {
      RCCL_CHECK(decoder.decode(example));
      if (folder == nullptr) continue;
      std::ofstream(absl::StrCat(folder, "/example", files++)) << selector << example;
    }
    ++selector;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::vector<rccl::FuzzedDecoder>& decoders = rccl::Decoders();
  // Aligned, as what the library reads is, and with no slack to hide an overrun.
  const std::vector<char> input(data + 1, data + size);
  decoders[data[0] % decoders.size()].decode({input.data(), input.size()});
  return 0;
}
