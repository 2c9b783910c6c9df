#pragma once

#include "text/jinja/value.h"

namespace weft::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kRemainder,
  kPower,
  kJoin,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

// As in Python, but an integer past 64 bits is refused.
Value apply(Operator op, const Value& left, const Value& right);

// value.name, value[key] and value[start:stop:step]. `name` must outlive the result.
Value attribute_of(const Value& value, std::string_view name);
Value item_of(const Value& value, const Value& key);
Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step);

int64_t length_of(const Value& value);
// A string as it is, or that many spaces.
Text indentation(const Value& width);
// Where `part` next stands in `text`, or npos, in linear time.
size_t find_text(std::string_view text, std::string_view part, size_t from = 0);

}  // namespace weft::jinja
