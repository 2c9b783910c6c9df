#pragma once

#include <functional>

#include "core/json.h"

namespace weft::report {

// Gives `take` each line of a JSON Lines file that may still be growing. A last line without its
// end is left out if it is not yet JSON. What `take` refuses is refused with the file and line.
void read_lines(const Path& path, const std::function<void(Json)>& take);

}  // namespace weft::report
