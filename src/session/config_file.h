#pragma once

#include "core/files.h"
#include "session/options.h"

namespace weft {

// Reads a flat mapping of options to values or lists, in YAML, TOML or JSON.
std::vector<Setting> read_config_file(const Path& path);

}  // namespace weft
