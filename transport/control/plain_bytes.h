// Plain structs in letters, between ranks that run the same build.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace rccl {

template <typename T>
std::string ToBytes(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>, "padding must not travel");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Nothing if there are too many bytes or too few.
template <typename T>
std::optional<T> FromBytes(std::string_view bytes) {
  if (bytes.size() != sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), bytes.size());
  return value;
}

}  // namespace rccl
