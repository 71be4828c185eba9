#include "tools/info/table.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tools/json/json.h"

namespace rccl::info {
namespace {

// Escapes whatever a terminal might obey, and bytes that are not UTF-8.
std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto first = static_cast<uint8_t>(text[0]);
    size_t length = first < 0x80 ? absl::ascii_isprint(first) : json::Utf8Length(text);
    if (length == 2 && text < "\xc2\xa0") length = 0;  // The C1 controls.
    if (length == 0) absl::StrAppendFormat(&shown, "\\x%02x", first);
    shown += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

void AppendLine(std::span<const Cell> cells, std::span<const size_t> widths, std::string& text) {
  for (size_t i = 0; i < cells.size(); ++i) {
    absl::StrAppend(&text, "  ", cells[i].text);
    if (i + 1 < cells.size()) text.append(widths[i] - cells[i].text.size(), ' ');
  }
  text += '\n';
}

}  // namespace

Cell Text(std::string_view text) {
  if (text.empty()) return {"-", json::kNull};
  return {Printable(text), json::String(text)};
}

Cell Number(std::optional<double> value) {
  if (!value) return Text("");
  const std::string digits = absl::StrFormat("%.12g", *value);
  return {digits, digits};
}

Cell Amount(double value) { return value > 0 ? Number(value) : Text(""); }

Cell YesOrNo(bool value) { return {value ? "yes" : "no", json::Boolean(value)}; }

std::string AsText(std::span<const Table> tables) {
  std::string text;
  for (const Table& table : tables) {
    if (table.title.empty() || table.rows.empty()) continue;
    std::vector<Cell> header;
    std::vector<size_t> widths;
    for (const std::string& column : table.columns) {
      widths.push_back(header.emplace_back(Text(column)).text.size());
      for (const std::vector<Cell>& row : table.rows) {
        widths.back() = std::max(widths.back(), row[widths.size() - 1].text.size());
      }
    }
    absl::StrAppend(&text, text.empty() ? "" : "\n", table.title, "\n");
    if (header.size() > 1) AppendLine(header, widths, text);
    for (const std::vector<Cell>& row : table.rows) AppendLine(row, widths, text);
  }
  return text;
}

std::string AsJson(std::span<const Table> tables) {
  std::vector<json::Member> arrays;
  for (const Table& table : tables) {
    if (table.key.empty()) continue;
    const auto object = [&](const std::vector<Cell>& row) {
      std::vector<json::Member> members;
      members.reserve(row.size());
      for (size_t i = 0; i < row.size(); ++i) members.emplace_back(table.columns[i], row[i].json);
      return absl::StrCat("{", json::Members(members, ", "), "}");
    };
    arrays.emplace_back(table.key, json::Array(table.rows, object, "\n    "));
  }
  return absl::StrCat("{\n  ", json::Members(arrays, ",\n  "), "\n}\n");
}

}  // namespace rccl::info
