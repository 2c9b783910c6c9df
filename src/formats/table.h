#pragma once

// What CSV files and workbooks share: a header, and rows of cells that are text.

#include <span>
#include <string>
#include <vector>

#include "core/json.h"

namespace weft {

using Cells = std::vector<std::string>;

constexpr int kMostTitleLines = 50;  // The header is among this many first rows.

bool are_blank(std::span<const std::string> cells);

// Refuses a header that has a name twice. `place` locates the header in the message.
void require_distinct(Cells names, std::string_view place);

// The cells under their columns' names. A column with no name is left out.
Json row_as_object(Cells cells, const Cells& names);

}  // namespace weft
