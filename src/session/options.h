#pragma once

// A table of options. The command line, config files and library callers all set values through
// one, so they take the same names and refuse the same mistakes.

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "core/json.h"

namespace weft {

// A variable that takes one of a few values, each of which has a word.
struct Choice {
  std::vector<std::string> words;
  std::function<size_t()> get;  // The index of the value's word, or words.size() if it has none.
  std::function<void(size_t)> set;
};

// One row of the table. It points to the variable that it sets, whose first value is the default.
struct Option {
  using Variable = std::variant<bool*, int64_t*, double*, std::string*, std::optional<int64_t>*,
                                std::optional<double>*, std::optional<std::string>*,
                                std::vector<int64_t>*, std::vector<std::string>*, Choice>;

  std::string name;  // "--lr". A name without dashes is positional.
  Variable variable;
  std::string help;
  std::string section;  // The heading in --help.
  std::optional<std::pair<double, double>> range;
  std::vector<std::string_view> objectives;  // If only some take it.
  bool is_required = false, splits_at_commas = false, is_recorded = false, is_per_rank = false;

  Option& required();
  Option& within(double least, double most = std::numeric_limits<int32_t>::max());
  Option& comma_separated();  // The list may also be given as a,b,c.
  Option& recorded();         // run.json holds its value, under its keyword.
  Option& per_rank();         // Ranks may differ in it. They must agree on all other options.
  Option& only_for(std::vector<std::string_view> names) {
    objectives = std::move(names);
    return *this;
  }

  // Parses `text` and sets the variable, or appends to it if it is a list. Refuses a bad value, and
  // leaves it to the caller to say where that came from.
  void set(std::string_view text) const;
  // Refuses a number outside the range, for a variable that was set directly.
  void check() const;
  Json value() const;        // Null if it has none.
  std::string text() const;  // A single value as it would be typed, or "" if it has none.

  std::string keyword() const;    // "weight_decay" for --weight-decay.
  std::string type_name() const;  // INT, FLOAT, TEXT or {a,b,c}.
  bool is_flag() const { return std::holds_alternative<bool*>(variable); }
  bool is_list() const;
};

// An option's values as a config file or a caller gives them.
struct Setting {
  std::string name;  // "--lr"
  std::vector<std::string> values;
  std::string place;  // For messages: "job.yaml line 3".
};

// "--weight-decay" for that keyword, or for any other spelling of the name.
std::string option_name(std::string keyword);

class Options {
 public:
  // `owner` is how messages name what takes the options, as in "weft train".
  explicit Options(std::string owner = "") : owner_(std::move(owner)) {}

  // Starts a section, to which the rows that follow belong.
  void section(std::string heading) { section_ = std::move(heading); }

  // The row that these return is valid until the next one is added.
  Option& add(std::string name, Option::Variable variable, std::string help);
  template <class T>
  Option& choice(std::string name, T* variable,
                 const std::vector<std::pair<std::string, T>>& choices, std::string help) {
    Choice choice;
    for (const auto& entry : choices) choice.words.push_back(entry.first);
    choice.get = [variable, choices] {
      size_t i = 0;
      while (i < choices.size() && choices[i].second != *variable) ++i;
      return i;
    };
    choice.set = [variable, choices](size_t i) { *variable = choices[i].second; };
    return add(std::move(name), std::move(choice), std::move(help));
  }

  // Copies rows from another table. Each of `wanted` is a whole section, which keeps its heading,
  // or the name of one option, which joins the current section.
  void take(const Options& from, std::initializer_list<std::string_view> wanted);

  const std::vector<Option>& rows() const { return rows_; }
  Option& operator[](std::string_view name);

  // The row that `setting` is for. Refuses an unknown name, and the wrong number of values.
  const Option& row_for(const Setting& setting) const;
  void set(const Setting& setting) const;

 private:
  std::string owner_, section_ = "Options";
  std::vector<Option> rows_;
};

}  // namespace weft
