#include "deploy/manifest.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "text/utf8.h"

namespace weft::deploy {
namespace {

// Kubernetes reads YAML 1.1, in which these are booleans and null.
bool is_keyword(std::string word) {
  constexpr std::string_view kKeywords[] = {"y",   "n",    "yes",   "no",  "on",
                                            "off", "true", "false", "null"};
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  return std::ranges::count(kKeywords, word) > 0;
}

// Whether every YAML parser reads `text` as the same string when it is unquoted.
bool stands_bare(const std::string& text) {
  const size_t first = text.starts_with("--") ? 2 : text.starts_with('/') ? 1 : 0;
  const auto fits = [](unsigned char c) {
    return std::isalnum(c) || c == '-' || c == '_' || c == '.' || c == '/';
  };
  return first < text.size() && std::isalpha(static_cast<unsigned char>(text[first])) &&
         std::ranges::all_of(text, fits) && !is_keyword(text);
}

std::string yaml_string(const std::string& text) {
  if (stands_bare(text)) return text;
  if (utf8::valid_size(text) < text.size())
    refuse("{:?} is not UTF-8, which is all that Kubernetes can carry. Rename it.", text);
  std::string quoted = "\"";
  for (size_t at = 0; at < text.size(); at = utf8::next(text, at)) {
    const char32_t letter = utf8::char_at(text, at);
    const char group = utf8::category(letter).front();  // Controls, and separators of lines.
    if (letter == '"' || letter == '\\' || letter == '\n') {
      quoted += {'\\', letter == '\n' ? 'n' : static_cast<char>(letter)};
    } else if (letter != ' ' && (group == 'C' || group == 'Z')) {
      quoted += fmt::format("\\U{:08x}", static_cast<uint32_t>(letter));
    } else {
      quoted += utf8::encode(letter);
    }
  }
  return quoted + '"';
}

bool has_lines(const Json& value) { return value.is_structured() && !value.empty(); }

// Appends `value` to `yaml`. For a value of several lines, `yaml` ends at column `indent`.
void write_yaml(const Json& value, size_t indent, std::string& yaml) {
  if (!has_lines(value)) {
    yaml += (value.is_string() ? yaml_string(value.get<std::string>()) : value.dump()) + "\n";
    return;
  }
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) yaml.append(indent, ' ');
    if (value.is_array()) {
      yaml += "- ";
    } else {
      yaml += yaml_string(item.key()) + (has_lines(*item) ? ":\n" : ": ");
      if (has_lines(*item)) yaml.append(indent + 2, ' ');
    }
    write_yaml(*item, indent + 2, yaml);
  }
}

}  // namespace

Manifest::Manifest(std::string name_space)
    : namespace_(std::move(name_space)),
      list_(new Json{{"apiVersion", "v1"}, {"kind", "List"}, {"items", Json::array()}}) {}

void Manifest::comment(std::string_view text) { comments_ += as_comment(text); }

void Manifest::add(std::string_view version, std::string_view kind, std::string_view name,
                   Json fields) {
  if (!namespace_.empty()) fields["metadata"]["namespace"] = namespace_;
  add_to_cluster(version, kind, name, fields);
}

void Manifest::add_to_cluster(std::string_view version, std::string_view kind,
                              std::string_view name, const Json& fields) {
  Json object = {{"apiVersion", version}, {"kind", kind}, {"metadata", {{"name", name}}}};
  object.update(fields, true);
  yaml_ += (yaml_.empty() ? "" : "---\n") + std::exchange(comments_, {});
  write_yaml(object, 0, yaml_);
  (*list_)["items"].push_back(std::move(object));
}

std::string as_comment(std::string_view text) {
  constexpr size_t kWidth = 98;
  std::string lines;
  while (!text.empty()) {
    const size_t end = text.size() <= kWidth ? text.size() : text.rfind(' ', kWidth);
    const std::string_view line = text.substr(0, std::min(end, text.find('\n')));
    lines += fmt::format("# {}\n", line);
    text.remove_prefix(std::min(text.size(), line.size() + 1));
  }
  return lines;
}

}  // namespace weft::deploy
