#pragma once

// From what was typed for an option to what was meant.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace weft {

// Each refuses a bad value, and says what is wanted. Numbers are always decimal, so 010 is ten, and
// an integer may be written 1e4.
int64_t parse_integer(std::string_view text);
double parse_real(std::string_view text);
bool parse_truth_value(std::string_view text);

// Says that `owner` has no such option or command, and suggests the closest of `known`.
std::string describe_unknown(std::string_view owner, std::string_view name,
                             const std::vector<std::string>& known);

}  // namespace weft
