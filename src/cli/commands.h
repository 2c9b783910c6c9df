#pragma once

#include <memory>

#include "cli/command_line.h"

namespace weft::cli {

// One file each.

}  // namespace weft::cli
