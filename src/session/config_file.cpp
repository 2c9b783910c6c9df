#include "session/config_file.h"

#include <toml++/toml.h>
#include <yaml-cpp/yaml.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/input.h"
#include "core/json.h"
#include "core/units.h"
#include "data/shape.h"

namespace weft {
namespace {

Setting setting_for(const std::string& key, std::string place) {
  return {option_name(key), {}, std::move(place)};
}

[[noreturn]] void refuse_nesting(const Setting& setting) {
  refuse("{}: `{}` needs a value, or a list of values.", setting.place, setting.name.substr(2));
}

std::vector<Setting> yaml_settings(const std::string& text, const std::string& path) {
  std::vector<YAML::Node> documents;
  try {
    documents = YAML::LoadAll(text);
  } catch (const YAML::Exception& error) {
    refuse("{} line {}: {}.", path, error.mark.line + 1, error.msg);
  }
  std::vector<Setting> settings;
  for (const YAML::Node& root : documents) {
    if (!root.IsMap() && !root.IsNull()) refuse("{} should hold lines such as `lr: 3e-4`.", path);
    for (const auto& entry : root) {
      Setting& setting = settings.emplace_back(setting_for(
          entry.first.Scalar(), fmt::format("{} line {}", path, entry.first.Mark().line + 1)));
      const auto add = [&](const YAML::Node& value) {
        if (!value.IsScalar()) refuse_nesting(setting);
        setting.values.push_back(value.Scalar());
      };
      if (!entry.second.IsSequence()) add(entry.second);
      for (const YAML::Node& value : entry.second) add(value);
    }
  }
  return settings;
}

std::string toml_text(const toml::node& value, const Setting& setting) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* number = value.as_integer()) return fmt::format("{}", number->get());
  if (const auto* number = value.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* truth = value.as_boolean()) return fmt::format("{}", truth->get());
  if (value.is_value()) refuse("{}: put quotes around the date or time.", setting.place);
  refuse_nesting(setting);
}

std::vector<Setting> toml_settings(const std::string& text, const std::string& path) {
  toml::table root;
  try {
    root = toml::parse(text);
  } catch (const toml::parse_error& error) {
    refuse("{} line {} is not valid TOML, where text needs quotes: {}.", path,
           error.source().begin.line, error.description());
  }
  std::vector<Setting> settings;
  for (const auto& [key, value] : root) {
    Setting& setting = settings.emplace_back(setting_for(
        std::string(key.str()), fmt::format("{} line {}", path, key.source().begin.line)));
    if (const toml::array* list = value.as_array()) {
      for (const toml::node& item : *list) setting.values.push_back(toml_text(item, setting));
    } else {
      setting.values.push_back(toml_text(value, setting));
    }
  }
  return settings;
}

std::vector<Setting> json_settings(const std::string& text, const std::string& path) {
  const Json root = parse_json(text, path);
  if (!root.is_object()) refuse(R"({} should hold an object such as {{"lr": 3e-4}}.)", path);
  // An object keeps only the last of two equal keys, so they are taken as the parser meets them.
  std::vector<Setting> settings;
  const auto take = [&](int depth, Json::parse_event_t event, const Json& value) {
    using Event = Json::parse_event_t;
    if (event == Event::key && depth == 1) {
      settings.push_back(setting_for(value, path));
    } else if (event == Event::value && !value.is_null()) {
      settings.back().values.push_back(value.is_string() ? value.get<std::string>() : value.dump());
    } else if (depth > 1 ||
               (depth == 1 && event != Event::array_start && event != Event::array_end)) {
      refuse_nesting(settings.back());
    }
    return true;
  };
  std::ignore = Json::parse(text, take);
  return settings;
}

// A pipe has no extension. Its first setting tells TOML from YAML, of which JSON is a part.
bool assigns_with_equals(std::string_view text) {
  size_t mark = text.find_first_of("#=:");
  while (mark != std::string_view::npos && text[mark] == '#') {
    mark = text.find_first_of("#=:", text.find('\n', mark));
  }
  return mark != std::string_view::npos && text[mark] == '=';
}

std::vector<Setting> parse_settings(const Path& path) {
  const std::string text = read_text(path, kMiB);
  const std::string kind = folded(path.extension().native());
  if (kind == ".json") return json_settings(text, path);
  const bool is_toml =
      kind == ".toml" || (kind != ".yaml" && kind != ".yml" && assigns_with_equals(text));
  return is_toml ? toml_settings(text, path) : yaml_settings(text, path);
}

}  // namespace

std::vector<Setting> read_config_file(const Path& path) {
  std::vector<Setting> settings = parse_settings(path);
  std::set<std::string> names;
  for (const Setting& setting : settings) {
    if (setting.name == "--config") refuse("{}: a config file can't name another.", setting.place);
    if (!names.insert(setting.name).second) {
      refuse("{}: `{}` is set twice. Keep one.", setting.place, setting.name.substr(2));
    }
  }
  return settings;
}

void set_options(const Options& table, const std::vector<Setting>& given,
                 const std::string& config_file) {
  for (const Setting& setting : given) table.set(setting);
  if (config_file.empty()) return;
  for (const Setting& setting : read_config_file(config_file)) {
    if (std::ranges::count(given, setting.name, &Setting::name) == 0) table.set(setting);
  }
}

}  // namespace weft
