#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft {

// How many letters must be inserted, removed or replaced to turn one text into the other.
size_t edit_distance(std::string_view a, std::string_view b);

// The entry of `known` that is closest to a misspelt `name`. `known` must not be empty.
const std::string& nearest(std::string_view name, const std::vector<std::string>& known);

}  // namespace weft
