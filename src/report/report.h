#pragma once

#include <vector>

#include "core/json.h"

namespace weft::report {

constexpr size_t kMostFolders = 64;

// All that the page shows of runs' and plans' folders: {"runs": [...], "plans": [...]}.
Json gather(const std::vector<std::string>& folders);

// One HTML file, which loads nothing from outside.
std::string make_page(const Json& gathered);

// The bytes that every such file begins with.
std::string_view page_opening();

}  // namespace weft::report
