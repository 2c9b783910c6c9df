#pragma once

#include <optional>
#include <string>

#include "grammar/automaton.h"

namespace weft::grammar {

// What a schema's "format" allows. Of the rarer ones' forms, it has those that every reader takes.
struct StringFormat {
  static std::optional<StringFormat> named(std::string_view name);

  std::string pattern;  // Empty for a format that says only how a string is used.
  int32_t max_length = kMany;
};

}  // namespace weft::grammar
