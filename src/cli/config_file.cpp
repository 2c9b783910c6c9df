#include "cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "core/units.h"

namespace weft::cli {
namespace {

// `name = value` becomes `name: value`, which makes flat TOML and INI files YAML.
std::string with_colons(const std::string& text) {
  std::istringstream lines(text);
  std::string result;
  for (std::string line; std::getline(lines, line);) {
    const size_t sign = line.find_first_of("=:#\"'");
    const bool assigns = sign != std::string::npos && line[sign] == '=' && line[0] != ' ';
    if (assigns && !line.starts_with("- ")) line.replace(sign, 1, ": ");
    result += line + "\n";
  }
  return result;
}

std::string option_name(std::string key) {
  key.erase(0, key.find_first_not_of('-'));
  std::ranges::transform(key, key.begin(),
                         [](unsigned char c) { return c == '_' ? '-' : std::tolower(c); });
  return key;
}

}  // namespace

std::vector<Setting> read_config_file(const Path& path) {
  const std::string text = read_file(path, kMiB);
  const bool utf16 = text.find('\0') != std::string::npos;  // yaml-cpp decodes it.
  YAML::Node root;
  try {
    root = YAML::Load(utf16 ? text : with_colons(text));
  } catch (const YAML::Exception& error) {
    refuse("{} line {}: {}.", path.string(), error.mark.line + 1, error.msg);
  }
  if (!root.IsMap() && !root.IsNull()) {
    refuse("{} should hold lines such as `lr: 3e-4`.", path.string());
  }
  std::vector<Setting> settings;
  for (const auto& entry : root) {
    Setting setting{option_name(entry.first.Scalar()), {}, entry.first.Mark().line + 1};
    const auto add = [&](const YAML::Node& value) {
      if (!value.IsScalar()) {
        refuse("{} line {}: `{}` needs a value, or a list of values.", path.string(), setting.line,
               setting.name);
      }
      setting.values.push_back(value.Scalar());
    };
    if (entry.second.IsSequence()) {
      for (const YAML::Node& value : entry.second) add(value);
    } else {
      add(entry.second);
    }
    if (std::ranges::count(settings, setting.name, &Setting::name) > 0) {
      refuse("{} line {}: `{}` is set twice. Keep one.", path.string(), setting.line, setting.name);
    }
    settings.push_back(std::move(setting));
  }
  return settings;
}

}  // namespace weft::cli
