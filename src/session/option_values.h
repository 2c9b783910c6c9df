#pragma once

// What was typed for an option, and what was meant.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft::cli {

// Each gives the value's plainest spelling, or refuses and says what is wanted. Numbers are always
// decimal, so 010 is ten, and a whole number may be written 1e4.
std::string as_whole_number(std::string_view text);
std::string as_number(std::string_view text);
std::string as_truth_value(std::string_view text);

// The one of `known` that an unknown option or command most likely stands for, if any is close.
std::optional<std::string> suggest_name(std::string_view name,
                                        const std::vector<std::string>& known);

}  // namespace weft::cli
