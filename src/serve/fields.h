#pragma once

// Typed access to the JSON of a request. Each refusal is an ApiError that names the field.

#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace weft::serve {

// Refuses bad syntax, and JSON past the limits of limits.h. `source` names the text in messages.
Json parse_bounded_json(std::string_view text, std::string_view source);

// A value in a request, with its path, such as messages[2].content. It borrows the value.
class Field {
 public:
  Field(const Json* value, std::string path) : value_(value), path_(std::move(path)) {}

  // Whether it is present, and not null. The methods below refuse one that isn't.
  explicit operator bool() const;
  const Json& json() const;

  bool flag() const;
  double number(double least, double most) const;
  int64_t integer(int64_t least, int64_t most) const;
  const std::string& text() const;
  const std::string& one_of(const std::vector<std::string>& words) const;
  const Json& object() const;
  std::vector<Field> items(int64_t least, int64_t most) const;
  // A member of an object, which may be absent.
  Field operator[](const std::string& key) const;

  // The message is the path, followed by `why`.
  [[noreturn]] void reject(std::string_view why, std::string code = "invalid_value") const;

 private:
  const Json* value_;
  std::string path_;
};

// An object that keeps track of the members that were asked for, so that the rest can be refused.
class KnownFields {
 public:
  explicit KnownFields(Field object) : object_(std::move(object)) {}

  Field operator[](const std::string& key);
  bool flag(const std::string& key, bool fallback = false);
  void refuse_others() const;

 private:
  Field object_;
  std::vector<std::string> known_;
};

}  // namespace weft::serve
