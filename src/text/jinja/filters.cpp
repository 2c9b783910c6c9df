// Jinja's filters and tests.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace weft::jinja {
namespace {

using Self = const Value&;
using With = const Arguments&;

Value as_string(Self self) { return self.is<Text>() ? self : Value(to_text(self)); }

Value or_else(const Value& given, const Value& otherwise) {
  return given.is<Undefined>() ? otherwise : given;
}

// Follows a path such as "function.name" or "0"; with no path, gives the item itself.
Value follow(Value item, const Value& path) {
  if (!path.is<Text>()) return path.is_absent() ? item : item_of(item, path);
  const auto steps = call_method("split", path, {{Text(".")}}).sequence();
  for (const Value& step : steps->items) {
    const std::string& name = step.text().bytes();
    int64_t index = 0;
    const auto parsed = std::from_chars(name.data(), name.data() + name.size(), index);
    item = item_of(item, parsed.ptr == name.data() + name.size() ? Value(index) : step);
  }
  return item;
}

// Pairs each item with the key that it is compared by.
Entries with_keys(Self self, const Value& path, const Value& case_sensitive) {
  Entries keyed;
  for (const auto list = self.sequence(); const Value& item : list->items) {
    const Value key = follow(item, path);
    keyed.emplace_back(key.is<Text>() && !case_sensitive ? call_method("lower", key, {}) : key,
                       item);
  }
  return keyed;
}

Value items_of(const Entries& keyed) {
  Items items;
  for (const auto& entry : keyed) items.push_back(entry.second);
  return items;
}

Value sorted(Entries keyed, bool reverse) {
  std::ranges::stable_sort(keyed, [&](const auto& left, const auto& right) {
    return reverse ? right.first < left.first : left.first < right.first;
  });
  return items_of(keyed);
}

Value sort(Self self, With with) {
  return sorted(with_keys(self, with(2, "attribute"), with(1, "case_sensitive")),
                bool(with(0, "reverse")));
}

Value dictsort(Self self, With with) {
  const int64_t by = with(1, "by") == Value(Text("value")) ? 1 : 0;
  return sorted(with_keys(call_method("items", self, {}), by, with(0, "case_sensitive")),
                bool(with(2, "reverse")));
}

template <bool kGreatest>
Value extreme(Self self, With with) {
  const Entries keyed = with_keys(self, with(1, "attribute"), with(0, "case_sensitive"));
  return item_of(sorted(keyed, kGreatest), int64_t{0});
}

Value unique(Self self, With with) {
  Entries seen;
  for (auto& entry : with_keys(self, with(1, "attribute"), with(0, "case_sensitive"))) {
    if (find(seen, entry.first) == nullptr) seen.push_back(std::move(entry));
  }
  return items_of(seen);
}

// The arguments after `position`, which are passed on to the filter or test that is named there.
Arguments after(size_t position, With with) {
  const auto first = with.positional.begin() + std::min(position + 1, with.positional.size());
  return {{first, with.positional.end()}, with.named};
}

template <bool kKeep, bool kByAttribute>
Value select(Self self, With with) {
  const size_t position = kByAttribute ? 1 : 0;
  const Value& test = with(position);
  const Arguments rest = after(position, with);
  Items items;
  for (const auto list = self ? self.sequence() : Value().sequence();
       const Value& item : list->items) {
    const Value tested = kByAttribute ? follow(item, with(0)) : item;
    const bool passes = test ? passes_test(test.text().bytes(), tested, rest) : bool(tested);
    if (passes == kKeep) items.push_back(item);
  }
  return items;
}

Value map(Self self, With with) {
  if (with(0) == Value(Text("map"))) refuse("map of map is not implemented");
  const Arguments rest = after(0, with);
  Items items;
  for (const auto list = self ? self.sequence() : Value().sequence();
       const Value& item : list->items) {
    items.push_back(with.positional.empty()
                        ? or_else(follow(item, with(0, "attribute")), with(1, "default"))
                        : apply_filter(with(0).text().bytes(), item, rest));
  }
  return items;
}

Value join_items(Self self, With with) {
  Items texts;
  for (const auto list = self.sequence(); const Value& item : list->items) {
    texts.push_back(as_string(follow(item, with(1, "attribute"))));
  }
  return call_method("join", as_string(with(0, "d")), {{Value(std::move(texts))}});
}

Value sum(Self self, With with) {
  Value total = or_else(with(1, "start"), int64_t{0});
  for (const auto list = self.sequence(); const Value& item : list->items) {
    total = apply(Operator::kAdd, total, follow(item, with(0, "attribute")));
  }
  return total;
}

Value indent(Self self, With with) {
  const Text margin = indentation(or_else(with(0, "width"), int64_t{4}));
  Text result;
  const auto lines = call_method("split", self, {{Text("\n")}}).sequence();
  for (const Value& line : lines->items) {
    const bool is_first = &line == lines->items.data();
    if (!is_first) result.append("\n");
    if (is_first ? bool(with(1, "first")) : line || with(2, "blank")) result.append(margin);
    result.append(line.text());
  }
  return result;
}

std::optional<double> number_in(Self self) {
  if (self.is<Undefined>() || self.is_number()) return self.number();
  if (!self.is<Text>()) return std::nullopt;
  const std::string text = call_method("strip", self, {}).text().bytes();
  const char* end = text.data() + text.size();
  double number = 0;
  const auto parsed = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

Value to_int(Self self, With with) {
  if (self.is_integer()) return self.integer();
  const std::optional<double> number = number_in(self);
  if (number && std::abs(*number) < 0x1p63) return static_cast<int64_t>(*number);
  return or_else(with(0, "default"), int64_t{0});
}

Value to_float(Self self, With with) {
  const std::optional<double> number = number_in(self);
  return number ? Value(*number) : or_else(with(0, "default"), 0.0);
}

Value with_default(Self self, With with) {
  const bool missing = self.is<Undefined>() || (with(1, "boolean") && !self);
  return missing ? or_else(with(0, "default_value"), Text()) : self;
}

Value as_list(Self self, With /*with*/) { return self.sequence()->items; }
Value length(Self self, With /*with*/) { return length_of(self); }

template <class Type>
bool has_type(Self self, With /*with*/) {
  return self.is<Type>();
}

template <Operator kOp>
bool compares(Self self, With with) {
  return bool(apply(kOp, self, with(0)));
}

bool leaves(Self self, const Value& divisor, int64_t remainder) {
  return apply(Operator::kRemainder, self, divisor) == Value(remainder);
}

bool is_iterable(Self self, With /*with*/) {
  return self.is<Text>() || self.is<List>() || self.is<Dict>() || self.is<Undefined>();
}

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, Value (*)(Self, With)> filters = {
      {"count", length},
      {"d", with_default},
      {"default", with_default},
      {"dictsort", dictsort},
      {"float", to_float},
      {"indent", indent},
      {"int", to_int},
      {"join", join_items},
      {"length", length},
      {"list", as_list},
      {"map", map},
      {"max", extreme<true>},
      {"min", extreme<false>},
      {"reject", select<false, false>},
      {"rejectattr", select<false, true>},
      {"select", select<true, false>},
      {"selectattr", select<true, true>},
      {"sort", sort},
      {"sum", sum},
      {"tojson", to_json},
      {"unique", unique},
      {"first", [](Self self, With) { return item_of(as_list(self, {}), int64_t{0}); }},
      {"last", [](Self self, With) { return item_of(as_list(self, {}), int64_t{-1}); }},
      {"reverse", [](Self self, With) { return slice_of(self, {}, {}, int64_t{-1}); }},
      {"safe", [](Self self, With) { return as_string(self); }},
      {"string", [](Self self, With) { return as_string(self); }},
      {"trim", [](Self self, With with) { return call_method("strip", as_string(self), with); }},
      {"items",
       [](Self self, With) { return call_method("items", or_else(self, Entries()), {}); }}};
  if (const auto found = filters.find(name); found != filters.end()) {
    return found->second(value, arguments);
  }
  for (const std::string_view method : {"lower", "upper", "capitalize", "title", "replace"}) {
    if (name == method) return call_method(name, as_string(value), arguments);
  }
  refuse("the filter '{}' is not implemented", name);
}

bool passes_test(std::string_view name, const Value& value, const Arguments& arguments) {
  static const std::unordered_map<std::string_view, bool (*)(Self, With)> tests = {
      {"undefined", has_type<Undefined>},
      {"none", has_type<None>},
      {"boolean", has_type<bool>},
      {"integer", has_type<int64_t>},
      {"float", has_type<double>},
      {"string", has_type<Text>},
      {"mapping", has_type<Dict>},
      {"callable", has_type<Callable>},
      {"iterable", is_iterable},
      {"sequence", is_iterable},
      {"in", compares<Operator::kIn>},
      {"equalto", compares<Operator::kEqual>},
      {"eq", compares<Operator::kEqual>},
      {"==", compares<Operator::kEqual>},
      {"ne", compares<Operator::kNotEqual>},
      {"!=", compares<Operator::kNotEqual>},
      {"lt", compares<Operator::kLess>},
      {"le", compares<Operator::kLessOrEqual>},
      {"gt", compares<Operator::kGreater>},
      {"ge", compares<Operator::kGreaterOrEqual>},
      {"defined", [](Self self, With) { return !self.is<Undefined>(); }},
      {"number", [](Self self, With) { return self.is_number(); }},
      {"true", [](Self self, With) { return self.is<bool>() && self; }},
      {"false", [](Self self, With) { return self.is<bool>() && !self; }},
      {"sameas",
       [](Self self, With with) {
         return self.is<bool>() == with(0).is<bool>() && self == with(0);
       }},
      {"even", [](Self self, With) { return leaves(self, int64_t{2}, 0); }},
      {"odd", [](Self self, With) { return leaves(self, int64_t{2}, 1); }},
      {"divisibleby", [](Self self, With with) { return leaves(self, with(0), 0); }}};
  const auto found = tests.find(name);
  if (found == tests.end()) refuse("the test '{}' is not implemented", name);
  return found->second(value, arguments);
}

}  // namespace weft::jinja
