#include "model/settings.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"

namespace weft {
namespace {

constexpr double kLargestNumber = 1e30;

}  // namespace

Settings::Settings(const Path& file) : Settings(read_json_object(file), file) {}

Settings::Settings(const Json& object, std::string source)
    : object_(std::make_shared<Json>(object)), file_(std::move(source)) {}

void Settings::reject(const std::string& key, std::string_view why) const {
  const std::string value = object_->contains(key) ? to_json_line(object_->at(key)) : "missing";
  refuse("{}: `{}{}` is {:.80}, {}.", file_, prefix_, key, value, why);
}

const Json* Settings::find(const std::string& key, bool required) const {
  if (has(key)) return &object_->at(key);
  if (required) reject(key, "and this model needs it");
  return nullptr;
}

std::vector<std::string> Settings::keys() const {
  std::vector<std::string> names;
  for (const auto& item : object_->items()) names.push_back(item.key());
  return names;
}

bool Settings::has(const std::string& key) const { return object_->contains(key) && !is_null(key); }

bool Settings::is_null(const std::string& key) const {
  return object_->contains(key) && object_->at(key).is_null();
}

bool Settings::is_set(const std::string& key) const {
  const Json* value = find(key, false);
  if (value != nullptr && value->is_string()) return !text(key).empty();
  return value != nullptr && !value->empty() && *value != false && *value != 0;
}

int64_t Settings::integer(const std::string& key, std::optional<int64_t> fallback, int64_t least,
                          int64_t most) const {
  const Json* value = find(key, !fallback);
  if (value == nullptr) return *fallback;
  const double number = value->is_number() ? value->get<double>() : NAN;
  if (number != std::floor(number) || number < least || number > most) {
    reject(key, fmt::format("and should be a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(number);
}

double Settings::number(const std::string& key, std::optional<double> fallback) const {
  const Json* value = find(key, !fallback);
  if (value == nullptr) return *fallback;
  if (!value->is_number() || *value < 0) reject(key, "and should be a number, 0 or more");
  if (*value > kLargestNumber) reject(key, "which is too large for fp32");
  return *value;
}

double Settings::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback);
  if (value <= 0) reject(key, "and should be above 0");
  if (value < 1 / kLargestNumber) reject(key, "which is too small for fp32");
  return value;
}

bool Settings::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key, false);
  if (value != nullptr && !value->is_boolean()) reject(key, "and should be true or false");
  return value != nullptr ? value->get<bool>() : fallback;
}

std::string Settings::text(const std::string& key, std::optional<std::string> fallback) const {
  const Json* value = find(key, !fallback);
  if (value != nullptr && !value->is_string()) reject(key, "and should be a string");
  return value != nullptr ? value->get<std::string>() : *std::move(fallback);
}

std::vector<int32_t> Settings::integers(const std::string& key) const {
  std::vector<int32_t> values;
  if (!has(key)) return values;
  for (const Json& value : object_->at(key)) {  // A number iterates as itself.
    if (!value.is_number_integer()) reject(key, "and should be a whole number, or a list of them");
    values.push_back(value);
  }
  return values;
}

std::vector<double> Settings::numbers(const std::string& key) const {
  const Json infinity = {{"__float__", "Infinity"}};  // As Transformers writes it.
  std::vector<double> values;
  if (!has(key)) return values;
  for (const Json& value : object_->at(key)) {
    if (!value.is_number() && value != infinity) reject(key, "and should be a list of numbers");
    values.push_back(value.is_number() ? value.get<double>() : INFINITY);
  }
  return values;
}

Settings Settings::with_defaults(std::string_view defaults) const {
  Json whole = *object_;
  const Json fallbacks = parse_json(defaults, "a default");
  for (const auto& [key, value] : fallbacks.items()) {
    if (!whole.contains(key) || (is_null(key) && value.is_object())) whole[key] = value;
  }
  Settings result = *this;
  result.object_ = std::make_shared<Json>(std::move(whole));
  return result;
}

std::vector<std::string> Settings::texts(const std::string& key) const {
  std::vector<std::string> values;
  if (!has(key)) return values;
  for (const Json& value : object_->at(key)) {
    if (!value.is_string()) reject(key, "and should be a list of strings");
    values.push_back(value);
  }
  return values;
}

Settings Settings::section(const std::string& key) const {
  const Json* value = find(key, false);
  if (value != nullptr && !value->is_object()) reject(key, "and should be an object");
  Settings inner = *this;
  inner.object_ = std::make_shared<Json>(value != nullptr ? *value : Json::object());
  inner.prefix_ += key + ".";
  return inner;
}

Settings Settings::with(const Json& changes) const {
  Json object = *object_;
  object.update(changes);
  Settings changed = *this;
  changed.object_ = std::make_shared<Json>(std::move(object));
  return changed;
}

}  // namespace weft
