#include <optional>
#include <string_view>
#include <vector>

#include "base/log.h"
#include "tools/dev/fuzzer.h"
#include "topology/machine.h"
#include "topology/xml.h"

namespace rccl {
namespace {

constexpr char kMachine[] = R"(<system version="2">
<cpu numaid="0" affinity="0f"><pci busid="01:00.0" class="0x060400" link_speed="16 GT/s" link_width="8">
<pci busid="1B:00.0"><gpu dev="0" gcn="gfx942"><xgmi target="9b:00.0" count="2"/></gpu></pci>
<pci busid="02:00.0"><nic><net name="a" port="1" speed="25000" gdr="1"/></nic></pci></pci></cpu>
<cpu numaid="1"><pci busid="9b:00.0"><gpu dev="1" sm="90"><nvlink target="1b:00.0" count="4"
tclass="0x030200"/></gpu></pci></cpu></system>)";

bool DecodeXml(std::string_view input) {
  const absl::StatusOr<topology::Machine> machine = topology::ParseXml(input, "file");
  RCCL_CHECK(machine.ok() || absl::IsInvalidArgument(machine.status()));
  return machine.ok() && !ToXml(*machine).empty();
}

bool DecodeBusId(std::string_view input) {
  const std::optional<topology::BusId> id = topology::BusId::Parse(input);
  RCCL_CHECK(!id || topology::BusId::Parse(id->ToString()) == id);
  return id.has_value();
}

bool DecodeCpuMask(std::string_view input) {
  const std::optional<topology::CpuSet> cpus = topology::ParseCpuMask(input);
  RCCL_CHECK(!cpus || cpus->empty() || topology::ParseCpuMask(topology::CpuMask(*cpus)) == cpus);
  return cpus.has_value();
}

}  // namespace

std::vector<FuzzedDecoder> FuzzedDecoders() {
  return {
      {{kMachine}, DecodeXml}, {{"0000:1b:00.0"}, DecodeBusId}, {{"ff,0000ffff"}, DecodeCpuMask}};
}

}  // namespace rccl
