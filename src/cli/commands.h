#pragma once

#include <memory>

#include "cli/command_line.h"

namespace weft::cli {

// One file each.
std::unique_ptr<Command> data_command();
std::unique_ptr<Command> tokenize_command();

}  // namespace weft::cli
