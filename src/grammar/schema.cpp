#include "grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "grammar/regex.h"
#include "grammar/string_formats.h"
#include "text/call_format.h"
#include "text/utf8.h"

namespace weft::grammar {
namespace {

// These restrict a value in ways that a grammar can't follow. Any keyword that JSON Schema doesn't
// define is an annotation.
constexpr std::string_view kUnenforced[] = {"not",
                                            "if",
                                            "contains",
                                            "uniqueItems",
                                            "dependencies",
                                            "dependentRequired",
                                            "dependentSchemas",
                                            "patternProperties",
                                            "$dynamicRef",
                                            "$recursiveRef",
                                            "unevaluatedItems",
                                            "unevaluatedProperties"};

std::string shortened(std::string_view name) {
  constexpr size_t kMaxBytes = 60;
  if (name.size() <= kMaxBytes) return std::string(name);
  return std::string(name.substr(0, utf8::previous(name, kMaxBytes))) + "...";
}

// Runs `work`, and puts the place before the message of a refusal.
template <class Work>
auto at_keyword(const Schema& schema, std::string_view keyword, const Work& work) try {
  return work();
} catch (const InputError& error) {
  refuse("{}/{}: {}", schema.place, shortened(keyword), error.what());
}

const std::string& string_in(const Json& value) {
  if (!value.is_string()) refuse("it should have a string where it has a {}.", value.type_name());
  return value.get_ref<const std::string&>();
}

const Json::array_t& list_in(const Json& value) {
  if (!value.is_array()) refuse("it should be a list.");
  return value.get_ref<const Json::array_t&>();
}

int32_t count_in(const Json& value) {
  if (type_of(value) != kInteger || value.get<double>() < 0)
    refuse("it should be a whole number, and not negative.");
  return static_cast<int32_t>(std::min<double>(value.get<double>(), kMany));
}

Types types_named(const Json& value) {
  static const std::map<std::string_view, Types> kNames = {
      {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger},
      {"string", kString}, {"array", kArray},     {"number", kInteger | kFraction},
      {"object", kObject}};
  if (!value.is_string()) list_in(value);
  Types types = 0;
  for (const Json& name : value) {
    const auto found = kNames.find(string_in(name));
    if (found == kNames.end()) {
      refuse("\"{}\" isn't a type. Use string, number, integer, boolean, null, array or object.",
             shortened(string_in(name)));
    }
    types |= found->second;
  }
  return types;
}

bool allows_anything(const Json& schema) {
  return schema == true || (schema.is_object() && schema.empty());
}

}  // namespace

Types type_of(const Json& value) {
  if (value.is_number())
    return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

const Schema& SchemaReader::read(const Json& root) {
  root_ = &root;
  references_.clear();
  const size_t first = schemas_.size();
  const Schema* schema = find(root, "#");
  for (size_t i = first; i < schemas_.size(); ++i) read_keywords(*sources_[i], schemas_[i]);
  check_for_cycles(first);
  return *schema;
}

// A new schema is read later, so that a long chain of references doesn't deepen the stack.
const Schema* SchemaReader::find(const Json& json, std::string place) {
  const auto [entry, is_new] = by_source_.try_emplace(&json);
  if (is_new) {
    budget_.spend(sizeof(Schema) / 2 + place.size());
    sources_.push_back(&json);
    entry->second = &schemas_.emplace_back(Schema{std::move(place)});
  }
  return entry->second;
}

void SchemaReader::read_keywords(const Json& json, Schema& schema) {
  if (json.is_boolean()) {
    if (json == false) schema.types = 0;
    return;
  }
  if (!json.is_object()) refuse("{} should be a schema: an object, true or false.", schema.place);
  int restrictions = 0;
  for (const auto& item : json.items()) {
    budget_.spend(32 + item.value().size());
    restrictions += at_keyword(schema, item.key(), [&] {
      return read_keyword(item.key(), item.value(), json, schema) ? 1 : 0;
    });
  }
  at_keyword(schema, "format", [&] { read_format(json, schema); });
  read_bounds(json, schema);
  schema.is_alias = restrictions == 1 && schema.all_of.size() == 1 && !json.contains("format") &&
                    schema.numbers == nullptr;
}

// Returns whether the keyword is one that it knows.
bool SchemaReader::read_keyword(const std::string& keyword, const Json& value, const Json& json,
                                Schema& schema) {
  const auto subschema = [&] { return find(value, schema.place + "/" + keyword); };
  const auto subschemas = [&] {
    Schemas list;
    for (const Json& item : list_in(value))
      list.push_back(find(item, fmt::format("{}/{}/{}", schema.place, keyword, list.size())));
    return list;
  };
  if (keyword == "type") {
    schema.types &= types_named(value);
  } else if (keyword == "const") {
    schema.enums.push_back({&value});
  } else if (keyword == "enum") {
    Values& values = schema.enums.emplace_back();
    for (const Json& item : list_in(value)) values.push_back(&item);
  } else if (keyword == "$ref") {
    schema.all_of.push_back(resolve(string_in(value)));
  } else if (keyword == "allOf") {
    std::ranges::copy(subschemas(), std::back_inserter(schema.all_of));
  } else if (keyword == "anyOf" || keyword == "oneOf") {
    schema.choices.push_back({subschemas(), keyword == "oneOf"});
  } else if (keyword == "not" && allows_anything(value)) {  // Zod writes this for `never`.
    schema.types = 0;
  } else if (keyword == "minLength") {
    schema.length.least = count_in(value);
  } else if (keyword == "maxLength") {
    schema.length.most = count_in(value);
  } else if (keyword == "pattern") {
    schema.patterns.push_back(pattern(string_in(value)));
  } else if (keyword == "minItems") {
    schema.item_count.least = count_in(value);
  } else if (keyword == "maxItems") {
    schema.item_count.most = count_in(value);
  } else if (keyword == "prefixItems" || (keyword == "items" && value.is_array())) {
    schema.prefix_items = subschemas();  // Before 2020, a list in "items" meant this.
  } else if (keyword == "items" ||
             (keyword == "additionalItems" && json.contains("items") && json["items"].is_array())) {
    schema.items = subschema();
  } else if (keyword == "additionalProperties") {
    schema.additional_properties = subschema();
  } else if (keyword == "propertyNames") {
    schema.property_names = subschema();
  } else if (keyword == "$id" && &json != root_ &&
             (json.contains("$defs") || json.contains("definitions"))) {
    refuse("a schema within another can't have definitions of its own. Move them to the top.");
  } else if (std::ranges::count(kUnenforced, keyword) > 0) {
    if (keyword == "uniqueItems" && value == false) return false;
    refuse("this keyword can't be enforced. Remove it, and check the reply for it afterwards.");
  } else {
    return read_object_keyword(keyword, value, schema);
  }
  return true;
}

bool SchemaReader::read_object_keyword(const std::string& keyword, const Json& value,
                                       Schema& schema) {
  if (keyword == "properties") {
    if (!value.is_object()) refuse("it should be an object, with a schema for each name.");
    schema.lists_properties = true;
    for (const auto& [name, property] : value.get_ref<const Json::object_t&>()) {
      schema.property_order.emplace_back(name);
      schema.properties[name] = find(property, schema.place + "/properties/" + shortened(name));
    }
  } else if (keyword == "required") {
    for (const Json& name : list_in(value)) schema.required.emplace_back(string_in(name));
  } else if (keyword == "minProperties") {
    schema.property_count.least = count_in(value);
  } else if (keyword == "maxProperties") {
    schema.property_count.most = count_in(value);
  } else {
    return false;
  }
  return true;
}

void SchemaReader::read_format(const Json& json, Schema& schema) {
  if (!json.contains("format") || (schema.types & kString) == 0) return;
  const std::string& name = string_in(json["format"]);
  if (const std::optional<StringFormat> format = StringFormat::named(name)) {
    if (!format->pattern.empty()) schema.patterns.push_back(pattern(format->pattern));
    schema.length.narrow({0, format->max_length});
  } else if (schema.patterns.empty()) {  // Zod gives the pattern for each format of its own.
    refuse("the format \"{}\" can't be enforced. Remove it, or give a pattern for it.",
           shortened(name));
  }
}

void SchemaReader::read_bounds(const Json& json, Schema& schema) {
  const auto number = [&](const char* keyword) {
    if (!json[keyword].is_number()) refuse("{}/{}: it should be a number.", schema.place, keyword);
    return decimal_text(json[keyword]);
  };
  NumberRange range{.is_integer = (schema.types & kFraction) == 0};
  for (const bool is_upper : {false, true}) {
    const char* inclusive = is_upper ? "maximum" : "minimum";
    const char* exclusive = is_upper ? "exclusiveMaximum" : "exclusiveMinimum";
    // In draft 4, the second is a flag for the first.
    const bool is_flag = json.contains(exclusive) && json[exclusive].is_boolean();
    if (json.contains(inclusive))
      range.bounds.push_back({number(inclusive), is_upper, is_flag && json[exclusive] == true});
    if (json.contains(exclusive) && !is_flag)
      range.bounds.push_back({number(exclusive), is_upper, true});
  }
  if (json.contains("multipleOf")) {
    range.multiple_of = number("multipleOf");
    if (json["multipleOf"].get<double>() <= 0)
      refuse("{}/multipleOf: it should be positive.", schema.place);
  }
  if (range.bounds.empty() && !range.multiple_of) return;
  if (!ranges_.contains(range)) {
    ranges_[range] = at_keyword(schema, range.multiple_of ? "multipleOf" : "minimum",
                                [&] { return range.automaton(budget_); });
  }
  schema.numbers = &ranges_.at(range);
}

const Schema* SchemaReader::resolve(const std::string& reference) {
  const Schema*& schema = references_[reference];
  if (schema != nullptr) return schema;
  // An object is searched from its start, so each level costs up to the size of the largest.
  budget_.spend(reference.size() + root_->size());
  const Json* parent = find_reference(*root_, reference.substr(0, reference.rfind('/')));
  budget_.spend(parent != nullptr ? parent->size() / 2 : 0);
  const Json* target = find_reference(*root_, reference);
  if (target == nullptr) {
    refuse(R"("{}" isn't in this schema. A reference should be like "#/$defs/Name".)",
           shortened(reference));
  }
  return schema = find(*target, shortened(reference));
}

const Automaton* SchemaReader::pattern(std::string_view source) {
  auto found = patterns_.find(source);
  if (found == patterns_.end())
    found = patterns_.emplace(source, regex_automaton(source, budget_)).first;
  return &found->second;
}

// A schema may hold itself inside an array or an object, but can't simply be itself. This removes
// the schemas that no other combines, again and again, and any that remain are in or after a cycle.
void SchemaReader::check_for_cycles(size_t first) const {
  const auto combined_by = [](const Schema& schema) {
    Schemas parts = schema.all_of;
    for (const Schema::Choice& choice : schema.choices)
      parts.insert(parts.end(), choice.options.begin(), choice.options.end());
    return parts;
  };
  std::map<const Schema*, int64_t> uses;
  for (size_t i = first; i < schemas_.size(); ++i) {
    for (const Schema* part : combined_by(schemas_[i])) ++uses[part];
  }
  Schemas unused;
  for (size_t i = first; i < schemas_.size(); ++i) {
    if (uses[&schemas_[i]] == 0) unused.push_back(&schemas_[i]);
  }
  for (size_t i = 0; i < unused.size(); ++i) {
    for (const Schema* part : combined_by(*unused[i])) {
      if (--uses[part] == 0) unused.push_back(part);
    }
  }
  for (size_t i = first; i < schemas_.size(); ++i) {
    if (uses[&schemas_[i]] > 0) {
      refuse("{}: a $ref leads back to itself, with no array or object between.",
             schemas_[i].place);
    }
  }
}

}  // namespace weft::grammar
