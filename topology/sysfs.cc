#include "topology/sysfs.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/kfd_sysfs.h>
#include <net/if_arp.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/unique_fd.h"

namespace rccl::topology {
namespace {

// KFD weighs an xGMI route at this much for each hop.
constexpr int kXgmiHopWeight = 15;

// An attribute is at most a page, and comes in one read.
std::string Read(const std::string& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char text[4096];
  const ssize_t count = file.valid() ? TEMP_FAILURE_RETRY(read(file.get(), text, sizeof text)) : 0;
  return std::string(
      absl::StripAsciiWhitespace(std::string_view(text, std::max<ssize_t>(count, 0))));
}

int ReadInteger(const std::string& path, int otherwise) {
  int value = 0;
  return absl::SimpleAtoi(Read(path), &value) ? value : otherwise;
}

template <typename T = uint32_t>
T ReadHex(const std::string& path) {
  T value = 0;
  return absl::SimpleHexAtoi(absl::StrReplaceAll(Read(path), {{":", ""}}), &value) ? value : 0;
}

// Lines of a name and a number. Look-ups of other names give 0.
std::map<std::string, int64_t> ReadProperties(const std::string& folder) {
  std::map<std::string, int64_t> properties;
  const std::string text = Read(folder + "/properties");
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    const std::pair<std::string_view, std::string_view> words = absl::StrSplit(line, ' ');
    if (uint32_t value = 0; absl::SimpleAtoi(words.second, &value)) {
      properties.emplace(words.first, value);
    }
  }
  return properties;
}

std::set<std::string> List(const std::string& folder) {
  std::set<std::string> names;
  DIR* stream = opendir(folder.c_str());
  if (stream == nullptr) return names;
  while (const dirent* entry = readdir(stream)) {
    if (entry->d_name[0] != '.') names.insert(entry->d_name);
  }
  closedir(stream);
  return names;
}

struct Function {
  BusId id;
  std::string folder;
};

// The PCI functions on the way to what `link` points at, from the root complex down.
std::vector<Function> FunctionsTo(const std::string& link) {
  std::vector<Function> functions;
  char path[PATH_MAX];
  if (realpath(link.c_str(), path) == nullptr) return functions;
  std::string folder;
  for (const std::string_view name : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    absl::StrAppend(&folder, "/", name);
    // Another root complex may begin inside a device.
    if (name.starts_with("pci") && name.find(':') != std::string_view::npos) functions.clear();
    const std::optional<BusId> id = BusId::Parse(name);
    if (id && id->ToString() == name) functions.push_back({*id, folder});
  }
  return functions;
}

// What both ends can do. The present speed would mislead, as an idle link slows down.
void ReadLink(const std::string& folder, PciDevice& device) {
  const auto lower = [](auto& value, auto other) {
    if (other > 0 && (value == 0 || other < value)) value = other;
  };
  lower(device.link_gt_s, ParseLinkSpeed(Read(folder + "/max_link_speed")));
  const int width = ReadInteger(folder + "/max_link_width", 0);
  if (width <= kMaxPcieLanes) lower(device.link_width, width);
}

// Above each device or switch is the port that it is plugged into, and above that the switch of
// that port, if any.
void AddBranch(std::vector<Function> functions, Machine& machine) {
  while (!functions.empty() && !machine.pci.contains(functions.back().id)) {
    const auto [id, folder] = functions.back();
    functions.pop_back();
    PciDevice& device = machine.pci[id];
    device = {.numa_node = std::max(ReadInteger(folder + "/numa_node", -1), kUnknownNode),
              .class_code = ReadHex(folder + "/class"),
              .vendor = ReadHex(folder + "/vendor"),
              .device = ReadHex(folder + "/device"),
              .subsystem_vendor = ReadHex(folder + "/subsystem_vendor"),
              .subsystem_device = ReadHex(folder + "/subsystem_device")};
    ReadLink(folder, device);
    if (functions.empty()) return;
    ReadLink(functions.back().folder, device);
    functions.pop_back();
    if (!functions.empty()) device.parent = functions.back().id;
  }
}

// Of an entry in /sys/class.
Place PlaceOfClassDevice(const std::string& folder) {
  const std::vector<Function> functions = FunctionsTo(folder + "/device");
  return functions.empty() ? Place() : Place{functions.back().id};
}

struct Port {
  Nic nic;
  bool up;
};

std::vector<Port> RdmaPorts(const std::string& root) {
  std::vector<Port> ports;
  for (const std::string& name : List(root + "/class/infiniband")) {
    const std::string device = absl::StrCat(root, "/class/infiniband/", name);
    const Place place = PlaceOfClassDevice(device);
    for (const std::string& number : List(device + "/ports")) {
      const std::string port = absl::StrCat(device, "/ports/", number);
      Nic nic{.name = name,
              .place = place,
              .kind = Read(port + "/link_layer") == "InfiniBand" ? NicKind::kInfiniBand
                                                                 : NicKind::kOtherRdma,
              .guid = ReadHex<uint64_t>(device + "/sys_image_guid")};
      if (!absl::SimpleAtoi(number, &nic.port)) continue;
      const std::string rate = Read(port + "/rate");  // "2.5 Gb/sec (1X SDR)"
      if (double gbit_s = 0;
          absl::SimpleAtod(rate.substr(0, rate.find(' ')), &gbit_s) && gbit_s > 0 && gbit_s < 1e6) {
        nic.speed_mbit_s = static_cast<int>(gbit_s * 1000);
      }
      // One that is made in software copies with the CPU.
      if (!place.device) nic.gdr = false;
      ports.push_back({std::move(nic), Read(port + "/state") == "4: ACTIVE"});
    }
  }
  return ports;
}

std::vector<Port> Interfaces(const std::string& root, bool with_device) {
  std::vector<Port> ports;
  for (const std::string& name : List(root + "/class/net")) {
    const std::string folder = absl::StrCat(root, "/class/net/", name);
    if ((access((folder + "/device").c_str(), F_OK) == 0) != with_device) continue;
    if (ReadInteger(folder + "/type", ARPHRD_LOOPBACK) == ARPHRD_LOOPBACK) continue;
    const std::string state = Read(folder + "/operstate");
    ports.push_back({{.name = name,
                      .place = PlaceOfClassDevice(folder),
                      .speed_mbit_s = std::max(ReadInteger(folder + "/speed", 0), 0),
                      .gdr = false},
                     state == "up" || state == "unknown"});
  }
  return ports;
}

}  // namespace

void Sysfs::AddNumaNodes(Machine& machine) const {
  const std::string folder = root_ + "/devices/system/node/";
  for (const std::string& name : List(folder)) {
    int id = 0;
    if (!name.starts_with("node") || !absl::SimpleAtoi(name.substr(4), &id)) continue;
    machine.numa_nodes[id].cpus =
        ParseCpuMask(Read(absl::StrCat(folder, name, "/cpumap"))).value_or(CpuSet());
  }
}

void Sysfs::AddPciDevice(const BusId& id, Machine& machine) const {
  const std::string folder = root_ + "/bus/pci/devices/";
  std::vector<Function> functions = FunctionsTo(folder + id.ToString());
  if (functions.empty()) {
    // The partitions of an AMD GPU go by function numbers that the bus does not have.
    functions = FunctionsTo(folder + BusId{id.domain, id.bus, id.device, 0}.ToString());
    if (!functions.empty()) functions.back().id = id;
  }
  AddBranch(std::move(functions), machine);
}

void Sysfs::AddGpus(Machine& machine) const {
  const std::string folder = root_ + "/bus/pci/devices/";
  for (const std::string& name : List(folder)) {
    const std::optional<BusId> id = BusId::Parse(name);
    const PciDevice device{.class_code = ReadHex(absl::StrCat(folder, name, "/class"))};
    if (!id || !device.has_gpu_class()) continue;
    const uint32_t vendor = ReadHex(absl::StrCat(folder, name, "/vendor"));
    if (vendor != kAmdVendor && vendor != kNvidiaVendor) continue;
    machine.gpus[*id].amd = vendor == kAmdVendor;
    AddPciDevice(*id, machine);
  }
  AddKfdFacts(machine);
}

void Sysfs::AddKfdFacts(Machine& machine) const {
  const std::string folder = root_ + "/class/kfd/kfd/topology/nodes/";
  // By node. That of a GPU which is denied to the process cannot be read, and is in neither.
  std::map<std::string, BusId> gpus;
  std::set<std::string> cpus;
  for (const std::string& node : List(folder)) {
    auto properties = ReadProperties(folder + node);
    if (properties["simd_count"] == 0) {
      if (properties["cpu_cores_count"] > 0) cpus.insert(node);
      continue;
    }
    const int64_t location = properties["location_id"];
    const BusId id{static_cast<uint32_t>(properties["domain"]), static_cast<uint8_t>(location >> 8),
                   static_cast<uint8_t>(location >> 3 & 0x1f), static_cast<uint8_t>(location & 7)};
    gpus[node] = id;
    AddPciDevice(id, machine);
    Gpu& gpu = machine.gpus[id];
    gpu.amd = true;
    gpu.compute_units = static_cast<int>(properties["simd_count"] /
                                         std::max<int64_t>(properties["simd_per_cu"], 1));
    // 90010 is gfx90a.
    if (const int64_t version = properties["gfx_target_version"]; version > 0) {
      gpu.architecture = absl::StrCat("gfx", version / 10000, absl::Hex(version / 100 % 100),
                                      absl::Hex(version % 100));
    }
  }
  for (const auto& [node, id] : gpus) {
    const std::string links = absl::StrCat(folder, node, "/io_links/");
    for (const std::string& name : List(links)) {
      auto link = ReadProperties(links + name);
      const int64_t weight = link["weight"];
      const bool relayed = weight > kXgmiHopWeight && weight % kXgmiHopWeight == 0;
      if (link["type"] != HSA_IOLINK_TYPE_XGMI || relayed) continue;
      // The least bandwidth is that of one link, and the most that of all.
      const int64_t one = link["min_bandwidth"];
      const auto count =
          static_cast<int>(std::clamp<int64_t>(one > 0 ? link["max_bandwidth"] / one : 1, 1, 64));
      const std::string peer = absl::StrCat(link["node_to"]);
      if (gpus.contains(peer)) machine.gpus[id].links[gpus.at(peer)] = count;
      if (cpus.contains(peer)) machine.gpus[id].cpu_links = count;
    }
  }
}

void Sysfs::AddNics(Machine& machine) const {
  std::vector<Port> ports = RdmaPorts(root_);
  for (const bool with_device : {true, false}) {
    if (std::ranges::none_of(ports, &Port::up)) ports = Interfaces(root_, with_device);
  }
  // Ports that are down count too, or one bad cable would shift the rails of all after it.
  std::ranges::stable_sort(ports, {}, [](const Port& port) { return port.nic.place.device; });
  int rail = 0;
  for (Port& port : ports) {
    port.nic.rail = rail++;
    if (port.up) machine.nics.push_back(std::move(port.nic));
  }
}

}  // namespace rccl::topology
