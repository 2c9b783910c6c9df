#include "formats/arrow/row_writer.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/util/float16.h>
#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/records.h"

namespace weft {
namespace {

using arrow::Scalar;
using arrow::Type;

constexpr int kMostDecimalPlaces = 1000;

template <class Kind>
const Kind& as(const Scalar& value) {
  return static_cast<const Kind&>(value);
}

std::string_view bytes_in(const Scalar& value) { return as<arrow::BaseBinaryScalar>(value).view(); }

std::string json_string(std::string_view text) try {
  return Json(text).dump();
} catch (const Json::type_error&) {
  refuse("a value holds bytes that are not UTF-8 text.");
}

// Some writers store text as binary. Real binary data may be valid UTF-8 too, but nearly always has
// a NUL.
std::string json_binary(std::string_view bytes) {
  if (bytes.find('\0') != std::string_view::npos) refuse("a value holds bytes that are not text.");
  return json_string(bytes);
}

// The shortest spelling that gives the same value in its own width: 0.1, and not 0.10000000149.
template <class Float>
std::string json_float(Float value) {
  if (std::isnan(value)) return "null";  // This is how pandas marks a missing number.
  const std::string text = fmt::format("{}", value);
  if (std::isinf(value)) return json_string(text);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

// Writes all decimal places, and no exponent: 12.50.
std::string json_decimal(const Scalar& value) {
  const int scale = static_cast<const arrow::DecimalType&>(*value.type).scale();
  if (scale > kMostDecimalPlaces || scale < -kMostDecimalPlaces) {
    refuse("a decimal has more than {} places.", kMostDecimalPlaces);
  }
  std::string text = value.ToString();
  if (scale <= 0 || text.find('E') == std::string::npos) return text;
  const bool negative = text.starts_with('-');
  text.resize(text.find('E'));
  std::erase_if(text, [](char letter) { return letter == '-' || letter == '.'; });
  return fmt::format("{}0.{:0>{}}", negative ? "-" : "", text, scale);
}

// ISO 8601. Arrow writes every digit of the type's unit, so a fraction's last zeros are dropped.
std::string json_time(const Scalar& value) {
  std::string text = value.ToString();
  if (const size_t point = text.find('.'); point != std::string::npos) {
    const size_t end = text.find_last_of("0123456789") + 1;
    const size_t last = text.find_last_not_of('0', end - 1);
    const size_t kept = last == point ? point : last + 1;
    text.erase(kept, end - kept);
  }
  return json_string(text);
}

std::string json_duration(const Scalar& value) {
  constexpr double kPerSecond[] = {1, 1e3, 1e6, 1e9};
  const auto unit = static_cast<const arrow::DurationType&>(*value.type).unit();
  const auto count = static_cast<double>(as<arrow::DurationScalar>(value).value);
  return json_string(fmt::format("{} s", count / kPerSecond[unit]));
}

// A ClassLabel is stored as the index of its name, or as -1 where there is none.
std::string json_integer(const Scalar& value, const Json& feature) {
  std::string digits = value.ToString();
  const Json& names = part_of(feature, "names");
  if (part_of(feature, "_type") != "ClassLabel" || !names.is_array()) return digits;
  if (digits == "-1") return "null";
  const size_t index = std::stoull(digits);
  if (index >= names.size()) refuse("the label {} has no name.", digits);
  return to_json_line(names[index]);
}

// A struct has the fields of all rows, and null in those that this row never had.
void append_struct(const arrow::StructScalar& value, const Json& feature, std::string& out) {
  const Json& fields = feature.contains("_type") ? part_of(feature, "feature") : feature;
  out += '{';
  for (int i = 0; i < value.type->num_fields(); ++i) {
    if (!value.value[i]->is_valid) continue;
    const std::string& name = value.type->field(i)->name();
    if (out.back() != '{') out += ',';
    out += json_string(name) + ':';
    append_json(*value.value[i], part_of(fields, name), out);
  }
  out += '}';
}

std::shared_ptr<Scalar> element_of(const arrow::Array& array, int64_t index) {
  arrow::Result<std::shared_ptr<Scalar>> element = array.GetScalar(index);
  if (!element.ok()) refuse("a value cannot be read: {}.", element.status().message());
  return element.MoveValueUnsafe();
}

void append_list(const arrow::Array& items, const Json& feature, std::string& out) {
  const bool bare = feature.is_array() && !feature.empty();
  const Json& each =
      bare ? feature[0] : (feature.contains("feature") ? feature["feature"] : feature);
  out += '[';
  for (int64_t i = 0; i < items.length(); ++i) {
    if (i > 0) out += ',';
    append_json(*element_of(items, i), each, out);
  }
  out += ']';
}

void append_map(const arrow::Array& entries, std::string& out) {
  out += '{';
  for (int64_t i = 0; i < entries.length(); ++i) {
    const std::shared_ptr<Scalar> entry = element_of(entries, i);
    const arrow::ScalarVector& sides = as<arrow::StructScalar>(*entry).value;
    std::string key;
    append_json(*sides[0], {}, key);
    out += fmt::format("{}{}:", i > 0 ? "," : "", key.starts_with('"') ? key : json_string(key));
    append_json(*sides[1], {}, out);
  }
  out += '}';
}

void append_extension(const arrow::ExtensionScalar& value, const Json& feature, std::string& out) {
  const std::string name = static_cast<const arrow::ExtensionType&>(*value.type).extension_name();
  if (name == "arrow.json") {
    const std::string_view text = bytes_in(*value.value);
    if (!Json::accept(text)) refuse("a value of a JSON column is not valid JSON.");
    out += text;
  } else if (name == "arrow.uuid") {
    std::string digits;
    for (const unsigned char byte : bytes_in(*value.value)) digits += fmt::format("{:02x}", byte);
    for (const int at : {20, 16, 12, 8}) digits.insert(at, "-");
    out += json_string(digits);
  } else if (name == "arrow.bool8") {
    out += as<arrow::Int8Scalar>(*value.value).value != 0 ? "true" : "false";
  } else {
    append_json(*value.value, feature, out);
  }
}

}  // namespace

const Json& part_of(const Json& feature, const std::string& key) {
  static const Json kNone;
  return feature.contains(key) ? feature[key] : kNone;
}

void append_json(const Scalar& value, const Json& feature, std::string& out) {
  const Type::type type = value.type->id();
  if (!value.is_valid) {
    out += "null";
  } else if (arrow::is_string(type) || type == Type::STRING_VIEW) {
    out += json_string(bytes_in(value));
  } else if (arrow::is_binary(type) || type == Type::BINARY_VIEW ||
             type == Type::FIXED_SIZE_BINARY) {
    out += json_binary(bytes_in(value));
  } else if (arrow::is_integer(type)) {
    out += json_integer(value, feature);
  } else if (type == Type::BOOL) {
    out += value.ToString();
  } else if (type == Type::DOUBLE) {
    out += json_float(as<arrow::DoubleScalar>(value).value);
  } else if (type == Type::FLOAT) {
    out += json_float(as<arrow::FloatScalar>(value).value);
  } else if (type == Type::HALF_FLOAT) {
    const uint16_t bits = as<arrow::HalfFloatScalar>(value).value;
    out += json_float(arrow::util::Float16::FromBits(bits).ToFloat());
  } else if (arrow::is_decimal(type)) {
    out += json_decimal(value);
  } else if (type == Type::DURATION) {
    out += json_duration(value);
  } else if (arrow::is_temporal(type)) {
    out += json_time(value);
  } else if (type == Type::STRUCT) {
    append_struct(as<arrow::StructScalar>(value), feature, out);
  } else if (type == Type::MAP) {
    append_map(*as<arrow::MapScalar>(value).value, out);
  } else if (arrow::is_list_like(type) || arrow::is_list_view(type)) {
    append_list(*as<arrow::BaseListScalar>(value).value, feature, out);
  } else if (type == Type::DICTIONARY) {
    const auto entry = as<arrow::DictionaryScalar>(value).GetEncodedValue();
    if (!entry.ok()) refuse("a value is missing from its column's dictionary.");
    append_json(**entry, feature, out);
  } else if (arrow::is_union(type)) {
    append_json(*as<arrow::UnionScalar>(value).child_value(), feature, out);
  } else if (type == Type::RUN_END_ENCODED) {
    append_json(*as<arrow::RunEndEncodedScalar>(value).value, feature, out);
  } else if (type == Type::EXTENSION) {
    append_extension(as<arrow::ExtensionScalar>(value), feature, out);
  } else {
    refuse("a value of the type {} has no text.", value.type->ToString());
  }
  // A few bytes of a file can stand for billions of values, so a row is measured as it grows.
  if (std::ssize(out) > kMaxRecordBytes) {
    refuse("the row is larger than the limit of {}.", format_bytes(kMaxRecordBytes));
  }
}

}  // namespace weft
