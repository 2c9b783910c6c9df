#pragma once

// Finds the number that a text gives as its answer.

#include <optional>
#include <string>
#include <string_view>

namespace weft {

struct WrittenNumber {
  long double value = 0;
  std::string digits;  // Of a whole number that is too long for `value` to hold exactly.

  bool operator==(const WrittenNumber&) const = default;
};

// The number after GSM8K's "####", else the one in the last \boxed{}, else the last one in <answer>
// tags or, without those, in the text. Numbers may be written as -$1,234.50, .5, 1e-3, 3/4 or
// \frac{3}{4}.
std::optional<WrittenNumber> final_number(std::string_view text);

}  // namespace weft
