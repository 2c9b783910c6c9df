#pragma once

// Files of `key = value` lines, with [sections] and # comments.

#include <string>
#include <vector>

#include "core/files.h"

namespace weft {

enum class Quantity : uint8_t { kCount, kNumber, kShare, kSeconds, kBytes, kByteRate, kFlopRate };

struct KeyLine {
  std::string place;         // "machine.ini line 12"
  std::string section, key;  // In lower case, with one underscore between words.
  std::string value;         // Never empty.

  [[noreturn]] void reject(std::string_view why) const;
  // Refuses the key, and suggests the nearest of `known`.
  [[noreturn]] void reject_key(const std::vector<std::string>& known) const;
  // Parses a value with its unit, such as "400 Gbit/s". Negative values are refused.
  double quantity(Quantity kind, bool may_be_zero = false) const;
  std::vector<std::string> words() const;  // The words of the value, in lower case.
};

// Refuses a malformed line, a repeated key, and a file of more than 1 MiB.
std::vector<KeyLine> read_key_file(const Path& path);

// The inverse of KeyLine::quantity().
std::string format_quantity(double value, Quantity kind);

}  // namespace weft
