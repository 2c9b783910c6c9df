#pragma once

#include <string>
#include <string_view>

namespace weft {

// Quotes `text` as one bash word on one line, because sbatch refuses a script that contains a
// carriage return.
std::string shell_word(std::string_view text);

}  // namespace weft
