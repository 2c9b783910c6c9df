#include "importing/translation.h"

#include <fmt/format.h>
#include <fnmatch.h>
#include <yaml-cpp/yaml.h>

#include <ranges>

#include "core/error.h"

namespace weft::importing {
namespace {

template <class T>
std::optional<T> as_yaml_reads(const std::string& text) {
  T value{};
  return YAML::convert<T>::decode(YAML::Node(text), value) ? std::optional(value) : std::nullopt;
}

bool is_off(const Json& value) {
  if (!value.is_string()) return value.empty();
  return as_yaml_reads<bool>(value) == false || as_yaml_reads<double>(value) == 0.0;
}

}  // namespace

Keys::Keys(Json map, Imported& out, std::string prefix)
    : map_(map.is_null() ? Json::object() : std::move(map)), out_(out), prefix_(std::move(prefix)) {
  if (!map_.is_object())
    refuse("`{}` should hold keys with their values.", prefix_.substr(0, prefix_.size() - 1));
}

Json Keys::take(const std::string& key) {
  Json value = map_.value(key, Json());
  map_.erase(key);
  return value;
}

std::string Keys::text(const std::string& key, const std::string& otherwise) {
  const Json value = take(key);
  if (value.is_structured()) refuse("`{}{}` should be one value.", prefix_, key);
  return value.is_null() ? otherwise : value.get<std::string>();
}

std::optional<double> Keys::number(const std::string& key) {
  const std::string given = text(key);
  const std::optional<double> value = as_yaml_reads<double>(given);
  if (!value && !given.empty()) refuse("`{}{}` should be a number.", prefix_, key);
  return value;
}

bool Keys::flag(const std::string& key, bool otherwise) {
  const std::optional<bool> value = as_yaml_reads<bool>(text(key, otherwise ? "true" : "false"));
  if (!value) refuse("`{}{}` should be true or false.", prefix_, key);
  return *value;
}

Words Keys::words(const std::string& key) {
  Words all;
  for (const Json& item : take(key)) {
    if (!item.is_string()) refuse("`{}{}` should be a list of names.", prefix_, key);
    for (const auto& part : std::views::split(item.get_ref<const std::string&>(), ',')) {
      std::string word(part.begin(), part.end());
      word.erase(word.find_last_not_of(' ') + 1).erase(0, word.find_first_not_of(' '));
      if (!word.empty()) all.push_back(std::move(word));
    }
  }
  return all;
}

void Keys::set(const std::string& option, const std::string& value) {
  out_.options[option] = value;
}

void Keys::set(const std::string& option, double value) { set(option, fmt::format("{}", value)); }

void Keys::append(const std::string& option, const Words& values) {
  for (const std::string& value : values) out_.options[option].push_back(value);
}

void Keys::copy(const std::string& key, const std::string& option, const std::string& otherwise) {
  if (const std::string value = text(key, otherwise); !value.empty()) set(option, value);
}

void Keys::choose(const std::string& key, const std::string& option,
                  const std::map<std::string, std::string>& values, const std::string& otherwise) {
  const std::string value = text(key, otherwise);
  if (const auto found = values.find(value); found != values.end())
    return set(option, found->second);
  if (value.empty()) return;
  const auto known = std::views::keys(values);
  cannot(key,
         fmt::format("weft has no {}, but {}", value, fmt::join(known.begin(), known.end(), ", ")));
}

void Keys::differs(const std::string& key, const std::string& how) {
  out_.differences.push_back({prefix_ + key, how});
}

void Keys::cannot(const std::string& key, const std::string& why) {
  out_.unsupported.push_back({prefix_ + key, why});
}

Words Keys::matching(const Words& patterns) const {
  Words keys;
  for (const auto& [key, value] : map_.items()) {
    const auto matches = [text = key.c_str()](const std::string& pattern) {
      return fnmatch(pattern.c_str(), text, 0) == 0;
    };
    if (std::ranges::any_of(patterns, matches)) keys.push_back(key);
  }
  return keys;
}

void Keys::differ_if_given(const Words& patterns, const std::string& how) {
  for (const std::string& key : matching(patterns))
    is_off(take(key)) ? out_.not_needed.push_back(prefix_ + key) : differs(key, how);
}

void Keys::ignore(const Words& patterns) {
  for (const std::string& key : matching(patterns)) {
    map_.erase(key);
    out_.not_needed.push_back(prefix_ + key);
  }
}

void Keys::require_off(const Words& patterns, const std::string& why) {
  for (const std::string& key : matching(patterns))
    is_off(take(key)) ? out_.not_needed.push_back(prefix_ + key) : cannot(key, why);
}

void Keys::require_one_of(const std::string& key, const Words& values) {
  for (const std::string& word : words(key)) {
    const auto is_same = [&](const std::string& value) {
      const std::optional<double> number = as_yaml_reads<double>(value);
      const std::optional<bool> truth = as_yaml_reads<bool>(value);
      return value == word || (number && number == as_yaml_reads<double>(word)) ||
             (truth && truth == as_yaml_reads<bool>(word));
    };
    if (std::ranges::none_of(values, is_same))
      return cannot(key, fmt::format("weft has only {}", fmt::join(values, " and ")));
  }
}

void Keys::finish() {
  for (const std::string& key : matching({"*"}))
    take(key).is_null() ? out_.not_needed.push_back(prefix_ + key)
                        : cannot(key, "weft has no such setting");
}

bool SourceText::take_slice(const std::string& slice) {
  if (slice.empty()) return true;
  const size_t colon = slice.find(':');
  if ((!slice.starts_with("[:") && !slice.starts_with("[0:")) ||
      slice.find_first_not_of("0123456789%", colon + 1) != slice.size() - 1)
    return false;
  settings.push_back("first=" + slice.substr(colon + 1, slice.size() - colon - 2));
  return true;
}

void SourceText::set_hub_name(const std::string& name, const std::string& config,
                              const std::string& split, const std::string& revision) {
  const auto part = [](char mark, const std::string& value) {
    return value.empty() ? "" : mark + value;
  };
  place = "hf:" + name + part('/', config) + part(':', split) + part('@', revision);
}

void SourceText::set_column(const std::string& field, const std::string& column) {
  if (!column.empty() && column != field) settings.push_back(field + "=" + column);
}

std::string SourceText::text() const {
  return settings.empty() ? place : fmt::format("{}::{}", place, fmt::join(settings, ","));
}

}  // namespace weft::importing
