// A machine as a graph in Graphviz's language.
#pragma once

#include <string>

#include "tools/info/topology_report.h"

namespace rccl::info {

std::string AsGraphviz(const Findings& findings);

}  // namespace rccl::info
