#include "session/options.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/shape.h"
#include "session/option_values.h"

namespace weft {
namespace {

template <class Number>
Number in_range(const Option& option, Number number) {
  const auto value = static_cast<double>(number);
  if (option.range &&
      (std::isnan(value) || value < option.range->first || value > option.range->second))
    refuse("{} is not a number from {} to {}", number, option.range->first, option.range->second);
  return number;
}

// Sets a variable of each kind from one value's text.
struct Assign {
  const Option& option;
  std::string_view text;

  void operator()(bool* variable) const { *variable = parse_truth_value(text); }
  void operator()(int64_t* variable) const { *variable = in_range(option, parse_integer(text)); }
  void operator()(double* variable) const { *variable = in_range(option, parse_real(text)); }
  void operator()(std::string* variable) const { *variable = text; }
  void operator()(std::optional<std::string>* variable) const {
    *variable = text.empty() ? std::nullopt : std::optional<std::string>(text);
  }
  template <class T>
  void operator()(std::optional<T>* variable) const {
    *variable = parsed<T>();
  }
  template <class T>
  void operator()(std::vector<T>* variable) const {
    variable->push_back(parsed<T>());
  }
  void operator()(const Choice& choice) const {
    const auto found = std::ranges::find(choice.words, folded(text));
    if (found == choice.words.end())
      refuse("{:?} is not one of {}", text, fmt::join(choice.words, ", "));
    choice.set(found - choice.words.begin());
  }

  template <class T>
  T parsed() const {
    T value{};
    (*this)(&value);
    return value;
  }
};

struct ValueAsJson {
  template <class T>
  Json operator()(T* variable) const {
    return *variable;
  }
  template <class T>
  Json operator()(std::optional<T>* variable) const {
    return *variable ? Json(**variable) : Json();
  }
  Json operator()(const Choice& choice) const {
    const size_t index = choice.get();
    return index < choice.words.size() ? Json(choice.words[index]) : Json();
  }
};

template <class... Types>
bool points_to(const Option::Variable& variable) {
  return (std::holds_alternative<Types*>(variable) || ...);
}

}  // namespace

Option& Option::required() {
  is_required = true;
  return *this;
}

Option& Option::within(double least, double most) {
  range = {least, most};
  return *this;
}

Option& Option::comma_separated() {
  splits_at_commas = true;
  return *this;
}

Option& Option::recorded() {
  is_recorded = true;
  return *this;
}

Option& Option::per_rank() {
  is_per_rank = true;
  return *this;
}

void Option::set(std::string_view text) const {
  if (!splits_at_commas || text.empty()) return std::visit(Assign{*this, text}, variable);
  while (!text.empty()) {
    const std::string_view item = text.substr(0, text.find(','));
    text.remove_prefix(std::min(text.size(), item.size() + 1));
    if (!item.empty()) std::visit(Assign{*this, item}, variable);
  }
}

void Option::check() const try {
  if (const Json json = value(); json.is_number()) in_range(*this, json.get<double>());
} catch (const InputError& error) {
  refuse("{}: {}.", name, error.what());
}

Json Option::value() const { return std::visit(ValueAsJson(), variable); }

std::string Option::text() const {
  const Json json = value();
  if (json.is_null()) return "";
  if (json.is_string()) return json.get<std::string>();
  return json.is_number_float() ? fmt::format("{}", json.get<double>()) : json.dump();
}

std::string Option::keyword() const {
  std::string word = name.substr(name.find_first_not_of('-'));
  std::ranges::replace(word, '-', '_');
  return word;
}

std::string Option::type_name() const {
  if (const auto* choice = std::get_if<Choice>(&variable))
    return fmt::format("{{{}}}", fmt::join(choice->words, ","));
  if (points_to<int64_t, std::optional<int64_t>, std::vector<int64_t>>(variable)) return "INT";
  return points_to<double, std::optional<double>>(variable) ? "FLOAT" : "TEXT";
}

bool Option::is_list() const {
  return points_to<std::vector<int64_t>, std::vector<std::string>>(variable);
}

std::string option_name(std::string keyword) {
  keyword.erase(0, keyword.find_first_not_of('-'));
  std::ranges::replace(keyword, '_', '-');
  return "--" + folded(keyword);
}

Option& Options::add(std::string name, Option::Variable variable, std::string help) {
  rows_.push_back({std::move(name), std::move(variable), std::move(help), section_});
  return rows_.back();
}

void Options::take(const Options& from, std::initializer_list<std::string_view> wanted) {
  for (const std::string_view part : wanted) {
    const size_t before = rows_.size();
    for (const Option& row : from.rows_) {
      if (row.section == part) rows_.push_back(row);
      if (row.name == part) rows_.emplace_back(row).section = section_;
    }
    if (rows_.size() == before) fail("the table of options has no {}", part);
  }
}

Option& Options::operator[](std::string_view name) {
  const auto row = std::ranges::find(rows_, name, &Option::name);
  if (row == rows_.end()) fail("the table of options has no {}", name);
  return *row;
}

const Option& Options::row_for(const Setting& setting) const {
  const auto& [name, values, place] = setting;
  std::vector<std::string> known;
  for (const Option& row : rows_) {
    // A row may have a short name before its long one, as in "-n,--iters".
    known.push_back(row.name.substr(row.name.find(',') + 1));
    if (known.back() != name) continue;
    if (values.size() > 1 && !row.is_list()) {
      refuse("{}: `{}` takes one value, and has a list of {}. Keep one.", place, name.substr(2),
             values.size());
    }
    if (row.is_flag() && values.size() == 1 && values[0].empty())
      refuse("{}: `{}` needs true or false.", place, name.substr(2));
    return row;
  }
  std::erase_if(known, [](const std::string& other) { return !other.starts_with("--"); });
  refuse("{}: {}", place, describe_unknown(owner_, name, known));
}

void Options::set(const Setting& setting) const {
  const Option& row = row_for(setting);
  try {
    for (const std::string& value : setting.values) row.set(value);
  } catch (const InputError& error) {
    refuse("{}: {}: {}.", setting.place, setting.name, error.what());
  }
}

}  // namespace weft
