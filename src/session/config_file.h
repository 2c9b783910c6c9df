#pragma once

#include <string>
#include <vector>

#include "core/files.h"

namespace weft::cli {

struct Setting {
  std::string name;  // An option's name, without the leading dashes.
  std::vector<std::string> values;
  std::string place;  // "job.yaml line 3"
};

// A flat mapping of options to values or lists, in YAML, TOML or JSON.
std::vector<Setting> read_config_file(const Path& path);

}  // namespace weft::cli
