// What rccl-info says, in a shape that serves both people and programs.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rccl::info {

struct Cell {
  std::string text;  // Safe for a terminal.
  std::string json;
};

// Empty text is "-" and null.
Cell Text(std::string_view text);
Cell Number(std::optional<double> value);
// For a fact that is 0 when it is not known.
Cell Amount(double value);
Cell YesOrNo(bool value);

struct Table {
  std::string title{};  // Empty if it is not for people.
  std::string key{};    // Empty if it is not for programs.
  std::vector<std::string> columns{};
  std::vector<std::vector<Cell>> rows{};
};

// Tables with no rows are left out.
std::string AsText(std::span<const Table> tables);

// An object with an array for each table, of an object for each row, on a line of its own.
std::string AsJson(std::span<const Table> tables);

}  // namespace rccl::info
