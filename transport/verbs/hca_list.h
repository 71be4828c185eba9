// NCCL_IB_HCA.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace rccl::verbs {

// Entries of the form name[:port[:rail[:plane]]]. A leading "^" excludes them, and a "=" after that
// makes the names exact; otherwise they are prefixes.
class HcaList {
 public:
  struct Choice {
    std::optional<int> rail{};
    std::optional<int> plane{};

    bool operator==(const Choice&) const = default;
  };

  static absl::StatusOr<HcaList> Parse(std::string_view text);

  // Nothing if the port may not be used.
  std::optional<Choice> Choose(std::string_view device, int port) const;

 private:
  struct Entry {
    std::string name;
    bool exact;
    std::optional<int> port;
    Choice choice;
  };

  bool excludes_ = false;
  std::vector<Entry> entries_;
};

}  // namespace rccl::verbs
