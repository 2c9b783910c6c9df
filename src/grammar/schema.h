#pragma once

// A JSON schema, read and checked: only its keywords that restrict a value.

#include <deque>
#include <set>

#include "grammar/number_range.h"

namespace weft::grammar {

// A set of JSON's types. A number is an integer or a fraction.
using Types = uint8_t;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16,
                       kArray = 32, kObject = 64, kAnyType = 127;
Types type_of(const Json& value);

struct Counts {
  int32_t least = 0, most = kMany;

  void narrow(Counts other) { *this = {std::max(least, other.least), std::min(most, other.most)}; }
  auto operator<=>(const Counts&) const = default;
};

struct Schema;
// A value must fit all of them. So none allow any value.
using Schemas = std::vector<const Schema*>;
using Values = std::vector<const Json*>;

struct Schema {
  struct Choice {
    Schemas options;
    bool is_exclusive = false;  // oneOf, and not anyOf.
  };

  std::string place;  // For messages, as in "#/properties/town".
  Types types = kAnyType;
  std::vector<Values> enums;  // enum and const.
  Schemas all_of;             // allOf and $ref.
  std::vector<Choice> choices;
  bool is_alias = false;  // It says nothing but the one schema in `all_of`.

  Counts length;
  std::vector<const Automaton*> patterns;  // pattern and format.
  const Automaton* numbers = nullptr;

  Counts item_count;
  Schemas prefix_items;
  const Schema* items = nullptr;

  Counts property_count;
  bool lists_properties = false;
  std::vector<std::string_view> property_order;
  std::map<std::string_view, const Schema*> properties;
  std::vector<std::string_view> required;
  const Schema* additional_properties = nullptr;
  const Schema* property_names = nullptr;
};

// Reads schemas and owns them. They point into the JSON that they were read from.
class SchemaReader {
 public:
  explicit SchemaReader(Budget& budget) : budget_(budget) {}

  // Refuses, with its place, a keyword that is malformed or can't be enforced.
  const Schema& read(const Json& root);

 private:
  const Schema* find(const Json& json, std::string place);
  void read_keywords(const Json& json, Schema& schema);
  bool read_keyword(const std::string& keyword, const Json& value, const Json& json,
                    Schema& schema);
  bool read_object_keyword(const std::string& keyword, const Json& value, Schema& schema);
  void read_format(const Json& json, Schema& schema);
  void read_bounds(const Json& json, Schema& schema);
  const Schema* resolve(const std::string& reference);
  const Automaton* pattern(std::string_view source);
  void check_for_cycles(size_t first) const;

  Budget& budget_;
  const Json* root_ = nullptr;
  std::deque<Schema> schemas_;
  std::vector<const Json*> sources_;  // [schemas]
  std::map<const Json*, const Schema*> by_source_;
  std::map<std::string, const Schema*> references_;  // Within `root_`.
  std::map<std::string, Automaton, std::less<>> patterns_;
  std::map<NumberRange, Automaton> ranges_;
};

}  // namespace weft::grammar
