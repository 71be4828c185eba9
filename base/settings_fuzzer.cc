#include <string_view>
#include <vector>

#include "base/log.h"
#include "base/setting_texts.h"
#include "base/settings.h"
#include "base/stray_settings.h"
#include "tools/dev/fuzzer.h"

namespace rccl {
namespace {

bool DecodeFile(std::string_view input) {
  SettingTexts texts;
  texts.AddFile(input, "file");
  for (const StraySetting& stray : FindStraySettings(texts)) RCCL_CHECK(!stray.nearest.empty());
  return ParseSettings(texts).ok() && texts.complaints.empty();
}

// The same text as the value of each setting in turn.
bool DecodeValue(std::string_view input) {
  bool accepted = false;
  for (const Setting& setting : AllSettings()) {
    Settings settings;
    if (input.empty() || !setting.field.parse(input, settings)) continue;
    accepted |= !setting.Show(settings).empty();
  }
  return accepted;
}

}  // namespace

std::vector<FuzzedDecoder> FuzzedDecoders() {
  return {{{"# a\r\nexport NCCL_DEBUG = \"INFO\" # b\nRCCL_PEER_TIMEOTU=5m\n"}, DecodeFile},
          {{"0x10", "4 MiB", "1h30m", "ring,tree;allreduce:^tree", "ZERO|1", "^INIT,NET"},
           DecodeValue}};
}

}  // namespace rccl
