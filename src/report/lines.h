#pragma once

#include <functional>

#include "core/json.h"

namespace weft::report {

// Calls `take` on each line of a JSON Lines file that may still be growing. An unterminated last
// line is skipped if it isn't valid JSON yet. Errors from `take` gain the file and the line.
void read_lines(const Path& path, const std::function<void(Json)>& take);

}  // namespace weft::report
