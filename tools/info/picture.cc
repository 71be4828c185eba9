#include "tools/info/picture.h"

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"

namespace rccl::info {
namespace {

using topology::BusId;
using topology::FusedNic;
using topology::Gpu;
using topology::Machine;

// Graphviz gives a meaning to backslashes and to HTML's entities, even between quotes.
std::string Label(std::initializer_list<std::string_view> lines) {
  std::string label;
  for (const std::string_view line : lines) {
    if (line.empty()) continue;
    absl::StrAppend(
        &label, label.empty() ? "" : "\\n",
        absl::StrReplaceAll(
            absl::CHexEscape(line),
            {{"\\\"", "\\\""}, {"\\'", "'"}, {"\\\\", "\\\\"}, {"\\", "\\\\"}, {"&", "&amp;"}}));
  }
  return absl::StrCat("label=\"", label, "\"");
}

// Names in the graph are never outside text.
class Graph {
 public:
  void Node(std::string_view name, std::string_view label, std::string_view colour) {
    absl::StrAppend(&text_, "  \"", name, "\" [", label, " fillcolor=", colour, "];\n");
  }
  void Edge(std::string_view from, std::string_view to, std::string_view label,
            std::string_view style = "") {
    absl::StrAppend(&text_, "  \"", from, "\" -- \"", to, "\" [",
                    label.empty() ? "" : Label({label}), style, "];\n");
  }
  std::string Finish() const {
    return absl::StrCat(
        "graph topology {\n"
        "  label=\"Bandwidths are modelled. Red: xGMI or NVLink, wider for more links. "
        "Dashed: the NICs for a rank in each place.\";\n"
        "  node [shape=box style=filled];\n",
        text_, "}\n");
  }

 private:
  std::string text_;
};

void DrawLinks(const Machine& machine, Graph& graph) {
  bool switched = false;
  for (const auto& [id, gpu] : machine.gpus) {
    const auto draw = [&](std::string_view to, int count) {
      if (count > 0) graph.Edge(id.ToString(), to, absl::StrCat(count, " links"), " color=red");
    };
    // Labels between the GPUs of a mesh would hide each other.
    for (const auto& [peer, count] : gpu.links) {
      if (peer < id) continue;
      graph.Edge(id.ToString(), peer.ToString(), "",
                 absl::StrCat("color=red constraint=false penwidth=", count));
    }
    draw("NVSwitch", gpu.switch_links);
    draw(NameOf({.numa_node = machine.PlaceOf(id).numa_node}), gpu.cpu_links);
    if (gpu.switch_links > 0) switched = true;
  }
  if (switched) graph.Node("NVSwitch", Label({"NVSwitch"}), "mistyrose");
}

}  // namespace

std::string AsGraphviz(const Findings& findings) {
  const Machine& machine = findings.machine;
  Graph graph;
  for (const auto& [id, node] : machine.numa_nodes) {
    const std::string name = NameOf({.numa_node = id});
    graph.Node(name, Label({name, node.vendor, topology::CpuList(node.cpus)}), "lightblue");
  }
  for (const auto& [id, device] : machine.pci) {
    const std::string name = id.ToString();
    if (machine.gpus.contains(id)) {
      const Gpu& gpu = machine.gpus.at(id);
      graph.Node(name, Label({"GPU", name, gpu.name, gpu.architecture}), "palegreen");
    } else {
      graph.Node(name, Label({RoleOf(machine, id), name}), "gray90");
    }
    graph.Edge(NameOf({device.parent, device.numa_node}), name,
               absl::StrCat(topology::PcieGbPerSecond(device), " GB/s"));
    for (const BusId& other : device.side_links) {
      graph.Edge(name, other.ToString(), "", "constraint=false");
    }
  }
  for (size_t i = 0; i < findings.nics.size(); ++i) {
    const FusedNic& nic = findings.nics[i];
    const std::string name = absl::StrCat("nic ", i);
    graph.Node(name, Label({nic.name, absl::StrCat("rail ", nic.rail)}), "khaki");
    for (const size_t member : nic.members) {
      const int speed = machine.nics[member].speed_mbit_s;
      graph.Edge(NameOf(machine.nics[member].place), name,
                 speed > 0 ? absl::StrCat(speed / 1e3, " Gb/s") : "");
    }
  }
  DrawLinks(machine, graph);
  for (size_t i = 0; i < findings.places.size(); ++i) {
    for (const size_t nic : findings.shares[i].nics) {
      graph.Edge(NameOf(findings.places[i]), absl::StrCat("nic ", nic), "",
                 "style=dashed constraint=false");
    }
  }
  return graph.Finish();
}

}  // namespace rccl::info
