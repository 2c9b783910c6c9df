#pragma once

#include <optional>
#include <string>

#include "core/json.h"
#include "grammar/automaton.h"

namespace weft::grammar {

// A JSON number's digits, with no exponent.
std::string decimal_text(const Json& number);

// The numbers that a schema's bounds allow. All of its numbers are as decimal_text() gives them.
struct NumberRange {
  struct Bound {
    std::string number;
    bool is_upper = false, is_exclusive = false;

    auto operator<=>(const Bound&) const = default;
  };
  static constexpr size_t kMaxBounds = 4;

  // They are written with no exponent. An integer has up to 19 digits. A fraction has up to 15
  // significant ones, so that it compares with a bound in the same way after rounding to a double.
  Automaton automaton(Budget& budget) const;

  auto operator<=>(const NumberRange&) const = default;

  std::vector<Bound> bounds;
  std::optional<std::string> multiple_of;  // Positive.
  bool is_integer = false;
};

}  // namespace weft::grammar
