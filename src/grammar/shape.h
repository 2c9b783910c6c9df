#pragma once

#include "grammar/schema.h"

namespace weft::grammar {

// One way to fit some schemas: with their references followed, and an option taken in each anyOf
// and oneOf. Its parts' other keywords all hold at once.
struct Shape {
  // The ways to fit all of `schemas`. Refuses a oneOf of which a value might fit two options.
  static std::vector<Shape> of(const Schemas& schemas, Budget& budget);

  Counts counts(Counts Schema::* keyword) const;
  Schemas subschemas(const Schema* Schema::* keyword) const;
  std::vector<const Automaton*> patterns() const;

  Schemas item(size_t index) const;
  Schemas property(std::string_view name) const;
  // Those that the parts list or require, in their order.
  std::vector<std::string_view> property_names() const;
  // Whether other properties are written. Where a schema lists some and says nothing of others, a
  // model is kept to the list, since that is what its author means.
  bool is_open() const;

  bool admits(const Json& value, Budget& budget) const;
  bool admits_string(std::string_view text, Budget& budget) const;

  Schemas parts;
  Types types = kAnyType;
  std::optional<Values> values;  // If it has an enum or a const. Not all need be admitted.
  std::set<std::string_view> required;
  std::map<const Schema::Choice*, size_t> taken;  // The option of each choice.
};

}  // namespace weft::grammar
