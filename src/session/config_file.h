#pragma once

#include "core/files.h"
#include "session/options.h"

namespace weft {

// Reads a flat mapping of options to values or lists, in YAML, TOML or JSON.
std::vector<Setting> read_config_file(const Path& path);

// Sets `given`, and then the options of `config_file` that aren't among them. One of `given` may be
// what sets that path.
void set_options(const Options& table, const std::vector<Setting>& given,
                 const std::string& config_file);

}  // namespace weft
