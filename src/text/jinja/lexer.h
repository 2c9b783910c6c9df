#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace weft::jinja {

struct Token {
  enum Kind { kData, kOpenOutput, kOpenStatement, kClose, kName, kString, kNumber, kSymbol, kEnd };

  Kind kind;
  std::string text;
  int line;
};

// Ends with kEnd. White space is treated as under trim_blocks and lstrip_blocks. `line` is kept up
// to date, for error messages.
std::vector<Token> lex(std::string_view source, int& line);

}  // namespace weft::jinja
