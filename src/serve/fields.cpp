#include "serve/fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/nearest.h"
#include "serve/api_error.h"
#include "serve/limits.h"

namespace weft::serve {
namespace {

constexpr size_t kLongestQuote = 64;  // Of a client's text, in a message.

void check_bounds(const SortedJson& value, int64_t depth, int64_t& count, std::string_view source) {
  if (++count > kMostValues) refuse("{} has more than {} values.", source, kMostValues);
  if (!value.is_structured()) return;
  if (depth == kMostNesting) refuse("{} nests deeper than {} levels.", source, kMostNesting);
  if (value.is_object() && std::ssize(value) > kMostKeys)
    refuse("{} has an object with more than {} keys.", source, kMostKeys);
  for (const SortedJson& item : value) check_bounds(item, depth + 1, count, source);
}

}  // namespace

// A SortedJson is quick to parse whatever its shape, so the bounds are checked on one.
Json parse_bounded_json(std::string_view text, std::string_view source) {
  int64_t count = 0;
  check_bounds(parse_sorted_json(text, source), 0, count, source);
  return parse_json(text, source);
}

Field::operator bool() const { return value_ != nullptr && !value_->is_null(); }

const Json& Field::json() const {
  if (!*this) reject("is required", "missing_required_parameter");
  return *value_;
}

bool Field::flag() const {
  if (!json().is_boolean()) reject("should be true or false", "invalid_type");
  return json().get<bool>();
}

double Field::number(double least, double most) const {
  if (!json().is_number() || json().get<double>() < least || json().get<double>() > most)
    reject(fmt::format("should be a number from {} to {}", least, most));
  return json().get<double>();
}

int64_t Field::integer(int64_t least, int64_t most) const {
  const Json& value = json();
  // Some clients write every number with a fraction.
  const auto is_whole = [](double x) { return std::abs(x) <= 0x1p53 && x == std::floor(x); };
  const bool fits = value.is_number_unsigned() ? value.get<uint64_t>() <= INT64_MAX
                    : value.is_number_float()  ? is_whole(value.get<double>())
                                               : value.is_number_integer();
  if (!fits || value.get<int64_t>() < least || value.get<int64_t>() > most)
    reject(fmt::format("should be an integer from {} to {}", least, most));
  return value.get<int64_t>();
}

const std::string& Field::text() const {
  if (!json().is_string()) reject("should be a string", "invalid_type");
  return json().get_ref<const std::string&>();
}

const std::string& Field::one_of(const std::vector<std::string>& words) const {
  if (std::ranges::find(words, text()) == words.end()) {
    reject(fmt::format("is {}, and should be {}{}", to_json_line(text().substr(0, kLongestQuote)),
                       words.size() > 1 ? "one of " : "", fmt::join(words, ", ")));
  }
  return text();
}

const Json& Field::object() const {
  if (!json().is_object()) reject("should be an object", "invalid_type");
  return json();
}

std::vector<Field> Field::items(int64_t least, int64_t most) const {
  if (!json().is_array()) reject("should be a list", "invalid_type");
  if (std::ssize(json()) < least) reject("is empty");
  if (std::ssize(json()) > most) reject(fmt::format("has more than {} items", most));
  std::vector<Field> fields;
  fields.reserve(json().size());
  for (const Json& item : json())
    fields.emplace_back(&item, fmt::format("{}[{}]", path_, fields.size()));
  return fields;
}

Field Field::operator[](const std::string& key) const {
  const auto found = object().find(key);
  return {found == object().end() ? nullptr : &*found,
          path_ + (path_.empty() ? "" : ".") + key.substr(0, kLongestQuote)};
}

void Field::reject(std::string_view why, std::string code) const {
  throw ApiError(400, fmt::format("{} {}.", path_.empty() ? "the request" : path_, why), path_,
                 std::move(code));
}

Field KnownFields::operator[](const std::string& key) {
  known_.push_back(key);
  return object_[key];
}

bool KnownFields::flag(const std::string& key, bool fallback) {
  const Field field = (*this)[key];
  return field ? field.flag() : fallback;
}

void KnownFields::refuse_others() const {
  for (const auto& [key, value] : object_.object().items()) {
    if (value.is_null() || std::ranges::find(known_, key) != known_.end()) continue;
    const std::string shown = key.substr(0, kLongestQuote);
    const std::string& meant = nearest(shown, known_);
    object_[key].reject(edit_distance(shown, meant) <= 2
                            ? "isn't a field that weft knows. The nearest is " + meant
                            : "isn't implemented. Leave it out",
                        "unsupported_parameter");
  }
}

}  // namespace weft::serve
