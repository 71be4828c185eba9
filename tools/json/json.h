// Writes JSON. Each function gives the text of one value.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace rccl::json {

inline constexpr char kNull[] = "null";

// The length of the well-formed multi-byte character that begins `text`, or 0.
inline size_t Utf8Length(std::string_view text) {
  constexpr uint32_t kLeastCode[] = {0, 0, 0x80, 0x800, 0x10000};
  const size_t length = std::countl_one(static_cast<uint8_t>(text[0]));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = text[0] & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    code = code << 6 | (text[i] & 0x3f);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLeastCode[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

// Bytes that are not UTF-8 become U+FFFD.
inline std::string String(std::string_view text) {
  std::string json = "\"";
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    const size_t length = first < 0x80 ? 1 : Utf8Length(text);
    if (length == 0) {
      json += "\\ufffd";
    } else if (first < 0x20) {
      absl::StrAppendFormat(&json, "\\u%04x", first);
    } else {
      absl::StrAppend(&json, first == '"' || first == '\\' ? "\\" : "", text.substr(0, length));
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  return json + "\"";
}

inline std::string Number(std::optional<double> value) {
  return value && std::isfinite(*value) ? absl::StrCat(*value) : kNull;
}

inline std::string Integer(int64_t value) { return absl::StrCat(value); }

inline std::string Boolean(bool value) { return value ? "true" : "false"; }

using Member = std::pair<std::string_view, std::string>;

inline std::string Members(std::span<const Member> members, std::string_view separator) {
  return absl::StrJoin(members, separator, [](std::string* text, const Member& member) {
    absl::StrAppend(text, String(member.first), ": ", member.second);
  });
}

inline std::string Object(std::initializer_list<Member> members) {
  return "{" + Members(members, ", ") + "}";
}

template <typename Range, typename Format>
std::string Array(const Range& items, Format format, std::string_view before_item = "") {
  std::string text = "[";
  for (const auto& item : items) {
    const bool first = text.size() == 1;
    absl::StrAppend(&text,
                    first                 ? ""
                    : before_item.empty() ? ", "
                                          : ",",
                    before_item, format(item));
  }
  return text + "]";
}

}  // namespace rccl::json
