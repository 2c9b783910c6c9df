#pragma once

#include "text/jinja/value.h"

namespace weft::jinja {

// As Python's str().
void print(const Value& value, Text& out);
Text to_text(const Value& value);

// As Python's json.dumps(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False).
Value to_json(const Value& value, const Arguments& arguments);

}  // namespace weft::jinja
