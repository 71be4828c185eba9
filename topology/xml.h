// The topology files of NCCL (version 1) and RCCL (version 2).
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "topology/machine.h"

namespace rccl::topology {

inline constexpr size_t kMaxXmlBytes = size_t{4} << 20;
inline constexpr int kMaxXmlDepth = 32;
inline constexpr size_t kMaxXmlDevices = 2048;  // NUMA nodes, PCI devices and NICs, each.
inline constexpr size_t kMaxXmlNameBytes = 255;

// What a link's `tclass` is if it does not lead to a GPU.
inline constexpr uint32_t kNvSwitchClass = 0x068000;
inline constexpr uint32_t kCpuLinkClass = 0x068001;

// Of a file that describes several hosts, the first. A fault is kInvalidArgument, and reads
// "`name`:line: cause".
absl::StatusOr<Machine> ParseXml(std::string_view text, std::string_view name);

// Also kInvalidArgument if the file cannot be read.
absl::StatusOr<Machine> ReadXmlFile(const std::string& path);

// The format has no place for packages, GPUs' names, rails and NICs' kinds.
std::string ToXml(const Machine& machine);

// Nobody sees half of a regular file, even if several ranks write it at once.
absl::Status WriteXmlFile(const Machine& machine, const std::string& path);

}  // namespace rccl::topology
