#include "formats/table.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

// A table has no lists, so a cell holds a conversation as JSON.
Json value_of_cell(std::string cell) {
  for (const std::string_view key : {"role", "content", "from"}) {
    if (cell.starts_with(fmt::format("[{{'{}': ", key))) {
      refuse(
          "a cell holds a list as Python prints it. Write it with json.dumps, or save as JSONL.");
    }
    if (cell.starts_with(fmt::format("[{{\"{}\":", key))) {
      const bool turns = cell.find(key == "from" ? "\"value\":" : "\"content\":") != cell.npos &&
                         cell.find(key == "from" ? "\"from\":" : "\"role\":") != cell.npos;
      if (turns) return parse_json(cell, "a cell's conversation");
    }
  }
  return cell;
}

}  // namespace

bool are_blank(std::span<const std::string> cells) {
  return std::ranges::all_of(
      cells, [](auto& cell) { return cell.find_first_not_of(" \t") == std::string::npos; });
}

void require_distinct(Cells names, std::string_view place) {
  std::erase(names, "");
  std::ranges::sort(names);
  if (const auto twice = std::ranges::adjacent_find(names); twice != names.end()) {
    refuse("{}: two columns are named {}. Rename one.", place, to_json_line(*twice));
  }
}

Json row_as_object(Cells cells, const Cells& names) {
  Json object = Json::object();
  for (size_t i = 0; i < std::min(names.size(), cells.size()); ++i) {
    if (!names[i].empty()) object[names[i]] = value_of_cell(std::move(cells[i]));
  }
  return object;
}

}  // namespace weft
