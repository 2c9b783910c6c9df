#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/error.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

__extension__ using Wide = __int128;

int64_t narrow(Wide number) {
  if (number < INT64_MIN || number > INT64_MAX) refuse("an integer needs more than 64 bits");
  return static_cast<int64_t>(number);
}

Wide power(Wide base, Wide exponent) {
  Wide result = 1;
  Budget::spend(exponent);
  while (exponent-- > 0) result = narrow(result * base);
  return result;
}

// Python rounds a quotient down, so a remainder has the divisor's sign.
template <class Number>
Number arithmetic(Operator op, Number left, Number right) {
  if (op == Operator::kAdd) return left + right;
  if (op == Operator::kSubtract) return left - right;
  if (op == Operator::kMultiply) return left * right;
  constexpr bool kIsReal = std::is_same_v<Number, double>;
  if (op == Operator::kPower) {
    if constexpr (kIsReal)
      return std::pow(left, right);
    else
      return power(left, right);
  }
  if (right == 0) refuse("it divides by zero");
  if (op == Operator::kDivide) return left / right;
  Number remainder;
  if constexpr (kIsReal)
    remainder = std::fmod(left, right);
  else
    remainder = left % right;
  if (remainder != 0 && (remainder < 0) != (right < 0)) remainder += right;
  return op == Operator::kRemainder ? remainder : (left - remainder) / right;
}

Value concatenate(const Value& left, const Value& right) {
  if (left.is<Text>()) {
    if (!right.is<Text>()) right.refuse_as("a string");
    return apply(Operator::kJoin, left, right);
  }
  if (!right.is<List>()) right.refuse_as("a list");
  Items items = left.get<List>()->items;
  items.insert(items.end(), right.get<List>()->items.begin(), right.get<List>()->items.end());
  return {std::move(items), left.get<List>()->is_tuple};
}

Value repeat(const Value& value, int64_t times) {
  Text text;
  Items items;
  for (int64_t i = 0; i < times && value; ++i) {
    if (value.is<Text>()) {
      text.append(*value.get<Text>());
    } else {
      std::ranges::copy(value.sequence()->items, std::back_inserter(items));
    }
  }
  return value.is<Text>() ? Value(std::move(text)) : Value(std::move(items));
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is<Text>()) {
    return find_text(whole.text().bytes(), part.text().bytes()) != std::string::npos;
  }
  if (whole.is<Dict>()) return find(whole.entries(), part) != nullptr;
  const auto list = whole.sequence();
  return std::find(list->items.begin(), list->items.end(), part) != list->items.end();
}

bool is_sequence(const Value& value) { return value.is<Text>() || value.is<List>(); }

Value attribute_of_loop(const Loop& loop, std::string_view name) {
  const Items& items = loop.list->items;
  const int64_t left = std::ssize(items) - loop.index;
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return left == 1;
  if (name == "length") return int64_t{std::ssize(items)};
  if (name == "revindex") return left;
  if (name == "revindex0") return left - 1;
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && left > 1) return items[loop.index + 1];
  return Undefined{name};
}

bool is_method_of_mappings(std::string_view name) {
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

// [characters + 1]: where each starts, and the end.
std::vector<size_t> character_starts(const Text& text) {
  Budget::spend(text.size() / 2);
  std::vector<size_t> starts = {0};
  while (starts.back() < text.size()) starts.push_back(utf8::next(text.bytes(), starts.back()));
  return starts;
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right) {
  switch (op) {
    case Operator::kEqual:
      return left == right;
    case Operator::kNotEqual:
      return left != right;
    case Operator::kLess:
      return left < right;
    case Operator::kLessOrEqual:
      return left < right || left == right;
    case Operator::kGreater:
      return right < left;
    case Operator::kGreaterOrEqual:
      return right < left || left == right;
    case Operator::kIn:
      return contains(right, left);
    case Operator::kNotIn:
      return !contains(right, left);
    case Operator::kJoin: {
      Text text = to_text(left);
      print(right, text);
      return text;
    }
    default:
      break;
  }
  if (op == Operator::kAdd && is_sequence(left)) return concatenate(left, right);
  if (op == Operator::kMultiply && is_sequence(left)) return repeat(left, right.integer());
  if (op == Operator::kMultiply && is_sequence(right)) return repeat(right, left.integer());
  if (left.is_integer() && right.is_integer() && op != Operator::kDivide &&
      (op != Operator::kPower || right.integer() >= 0)) {
    return narrow(arithmetic<Wide>(op, left.integer(), right.integer()));
  }
  const double first = left.number();
  return arithmetic(op, first, right.number());
}

// Jinja tries the attribute first and then the item, and for value[key] the other way round.
Value attribute_of(const Value& value, std::string_view name) {
  if (value.is<Undefined>()) value.refuse_as("a mapping");
  if (const auto* loop = value.get<Loop>()) return attribute_of_loop(*loop, name);
  const Value* found = nullptr;
  if (const auto* space = value.get<Namespace>()) found = find(*space->entries, name);
  if (const auto* dict = value.get<Dict>()) {
    if (is_method_of_mappings(name)) return Callable{};
    found = find(dict->entries, name);
  }
  return found != nullptr ? *found : Undefined{name};
}

Value item_of(const Value& value, const Value& key) {
  if (value.is<Undefined>()) value.refuse_as("a list or a mapping");
  if (const Value* found = value.is<Dict>() ? find(value.entries(), key) : nullptr) return *found;
  if (key.is<Text>()) {
    const Value attribute = attribute_of(value, key.text().bytes());
    return attribute.is<Undefined>() ? Value() : attribute;
  }
  if (!is_sequence(value) || !key.is_integer()) return {};
  const int64_t length = length_of(value);
  const int64_t index = key.integer() < 0 ? key.integer() + length : key.integer();
  if (index < 0 || index >= length) return {};
  return value.is<List>() ? value.get<List>()->items[index] : slice_of(value, index, index + 1, {});
}

Value slice_of(const Value& value, const Value& start, const Value& stop, const Value& step) {
  if (!is_sequence(value)) value.refuse_as("a list or a string");
  const int64_t length = length_of(value);
  const int64_t stride = step.is_absent() ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) refuse("a slice has a step of zero");
  const int64_t least = stride > 0 ? 0 : -1;
  const auto bound = [&](const Value& given, bool low) {
    if (given.is_absent()) return low ? least : least + length;
    const int64_t index = given.integer();
    return std::clamp(index < 0 ? index + length : index, least, least + length);
  };
  const int64_t first = bound(start, stride > 0);
  const int64_t count = (bound(stop, stride < 0) - first + stride + (stride > 0 ? -1 : 1)) / stride;

  if (const auto* list = value.get<List>()) {
    Items items;
    for (int64_t i = 0; i < count; ++i) items.push_back(list->items[first + i * stride]);
    return {std::move(items), list->is_tuple};
  }
  const Text& text = value.text();
  const std::vector<size_t> starts = character_starts(text);
  if (stride == 1 && count > 0) return text.slice(starts[first], starts[first + count]);
  Text part;
  for (int64_t i = 0, at = first; i < count; ++i, at += stride) {
    part.append(text, starts[at], starts[at + 1]);
  }
  return part;
}

int64_t length_of(const Value& value) {
  if (value.is<Text>()) {
    const std::string& bytes = value.text().bytes();
    return std::ssize(bytes) - std::ranges::count_if(bytes, utf8::is_continuation);
  }
  return std::ssize(value.is<List>() ? value.get<List>()->items : value.sequence()->items);
}

Text indentation(const Value& width) {
  return width.is<Text>() ? width.text() : repeat(Text(" "), width.integer()).text();
}

size_t find_text(std::string_view text, std::string_view part, size_t from) {
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  return found != nullptr ? static_cast<const char*>(found) - text.data() : std::string::npos;
}

}  // namespace weft::jinja
