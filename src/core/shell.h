#pragma once

#include <string>
#include <string_view>

namespace weft {

// One word for bash, on one line: sbatch refuses a script with a carriage return in it.
std::string shell_word(std::string_view text);

}  // namespace weft
