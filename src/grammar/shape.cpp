#include "grammar/shape.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/utf8.h"

namespace weft::grammar {
namespace {

constexpr size_t kMaxChoices = 64;

// As JSON Schema compares values: the order of an object's keys doesn't matter.
bool same_value(const Json& a, const Json& b, Budget& budget) {
  budget.spend(a.is_string() ? 1 + a.get_ref<const std::string&>().size() / 64 : 1);
  if (!a.is_structured() || a.type() != b.type()) return a == b;
  if (a.size() != b.size()) return false;
  size_t index = 0;
  for (auto item = a.begin(); item != a.end(); ++item, ++index) {
    budget.spend(a.is_object() ? a.size() : 0);
    if (a.is_object() && !b.contains(item.key())) return false;
    if (!same_value(*item, a.is_object() ? b[item.key()] : b[index], budget)) return false;
  }
  return true;
}

bool has_value(const Values& values, const Json& value, Budget& budget) {
  return std::ranges::any_of(values, [&](const Json* v) { return same_value(*v, value, budget); });
}

void add_part(Shape& shape, const Schema& part, Budget& budget) {
  budget.spend(8 + 16 * part.required.size());
  shape.parts.push_back(&part);
  shape.types &= part.types;
  shape.required.insert(part.required.begin(), part.required.end());
  for (const Values& values : part.enums) {
    budget.spend(values.size());
    if (shape.values) {
      std::erase_if(*shape.values, [&](const Json* v) { return !has_value(values, *v, budget); });
    } else {
      shape.values = values;
    }
    Types present = 0;
    for (const Json* value : *shape.values) present |= type_of(*value);
    shape.types &= present;
  }
}

// Adds `schemas` to `shape`, and then each option of the first choice that is still open.
void add_shapes(Shape shape, Schemas schemas, std::vector<Shape>& out, Budget& budget) {
  budget.spend(64 + 16 * (shape.required.size() + shape.taken.size()) + shape.parts.size() +
               (shape.values ? shape.values->size() : 0));
  for (size_t i = 0; i < schemas.size(); ++i) {
    const Schema& schema = *schemas[i];
    budget.spend(1 + shape.parts.size() / 8 + schema.all_of.size());
    if (std::ranges::count(shape.parts, &schema) > 0) continue;
    add_part(shape, schema, budget);
    schemas.insert(schemas.end(), schema.all_of.begin(), schema.all_of.end());
  }
  if (shape.types == 0) return;
  for (const Schema* part : shape.parts) {
    for (const Schema::Choice& choice : part->choices) {
      if (shape.taken.contains(&choice)) continue;
      if (shape.taken.size() == kMaxChoices)
        refuse("{}: more than {} of anyOf and oneOf apply to one value.", part->place, kMaxChoices);
      for (size_t i = 0; i < choice.options.size(); ++i) {
        shape.taken[&choice] = i;
        add_shapes(shape, {choice.options[i]}, out, budget);
      }
      return;
    }
  }
  out.push_back(std::move(shape));
}

// Makes sure that no value which is written for one shape fits another.
class ShapeSeparator {
 public:
  explicit ShapeSeparator(Budget& budget) : budget_(budget) {}

  // Returns false if it can't. It may add to the properties that they require.
  bool separate(Shape& a, Shape& b) {
    const Types common = a.types & b.types;
    if (common == 0) return true;
    if (a.values || b.values) {
      return std::ranges::none_of(a.values ? *a.values : *b.values, [&](const Json* value) {
        return a.admits(*value, budget_) && b.admits(*value, budget_);
      });
    }
    if (common != kObject) return false;
    if (differs_in_keys(a, b) && differs_in_keys(b, a)) return true;
    // Pydantic doesn't require a discriminator that has a default, so it is made to be written.
    for (const bool must_be_required : {true, false}) {
      for (const auto& [name, ours] : tags(a)) {
        budget_.spend(8);
        if (must_be_required && !a.required.contains(name)) continue;
        const auto theirs = tags(b).find(name);
        const auto is_shared = [&](const Json* v) {
          return has_value(theirs->second, *v, budget_);
        };
        if (theirs == tags(b).end() || std::ranges::any_of(ours, is_shared)) continue;
        a.required.insert(name);
        b.required.insert(name);
        return true;
      }
    }
    return false;
  }

 private:
  using Tags = std::map<std::string_view, Values>;

  // Whether what is written for `ours` lacks a key that `theirs` needs, or has one that it forbids.
  bool differs_in_keys(const Shape& ours, const Shape& theirs) {
    budget_.spend(8 * (ours.required.size() + theirs.required.size()) *
                  (ours.parts.size() + theirs.parts.size()));
    const auto is_never_written = [&](std::string_view name) {
      const auto lists_it = [&](const Schema* part) { return part->properties.contains(name); };
      return !ours.is_open() && !ours.required.contains(name) &&
             std::ranges::none_of(ours.parts, lists_it);
    };
    const auto is_forbidden = [&](std::string_view name) {
      return std::ranges::any_of(theirs.property(name), [](auto* s) { return s->types == 0; });
    };
    return std::ranges::any_of(theirs.required, is_never_written) ||
           std::ranges::any_of(ours.required, is_forbidden);
  }

  // The properties that may have only some values.
  const Tags& tags(const Shape& object) {
    const auto [entry, is_new] = tags_.try_emplace(&object);
    if (!is_new) return entry->second;
    for (const std::string_view name : object.property_names()) {
      budget_.spend(8 * object.parts.size());
      std::vector<Shape> shapes;
      add_shapes({}, object.property(name), shapes, budget_);
      if (!std::ranges::all_of(shapes, [](const Shape& s) { return s.values.has_value(); }))
        continue;
      Values& values = entry->second[name];
      for (const Shape& shape : shapes)
        std::ranges::copy(*shape.values, std::back_inserter(values));
    }
    return entry->second;
  }

  Budget& budget_;
  std::map<const Shape*, Tags> tags_;
};

// The schema with a oneOf in which two shapes have taken different options, or null.
const Schema* exclusive_fork(const Shape& a, const Shape& b) {
  for (const Schema* part : a.parts) {
    for (const Schema::Choice& choice : part->choices) {
      if (choice.is_exclusive && b.taken.contains(&choice) &&
          b.taken.at(&choice) != a.taken.at(&choice))
        return part;
    }
  }
  return nullptr;
}

}  // namespace

std::vector<Shape> Shape::of(const Schemas& schemas, Budget& budget) {
  std::vector<Shape> shapes;
  add_shapes({}, schemas, shapes, budget);
  ShapeSeparator separator(budget);
  for (size_t i = 0; i < shapes.size(); ++i) {
    const auto is_exclusive = [](const auto& taken) { return taken.first->is_exclusive; };
    if (std::ranges::none_of(shapes[i].taken, is_exclusive)) continue;
    for (size_t j = 0; j < i; ++j) {
      budget.spend(2 * shapes[i].parts.size());
      const Schema* fork = exclusive_fork(shapes[i], shapes[j]);
      if (fork == nullptr || separator.separate(shapes[i], shapes[j])) continue;
      refuse(
          "{}/oneOf: a value might fit two of its options. Use anyOf, or give each option a "
          "property with a const of its own.",
          fork->place);
    }
  }
  return shapes;
}

Counts Shape::counts(Counts Schema::* keyword) const {
  Counts all;
  for (const Schema* part : parts) all.narrow(part->*keyword);
  return all;
}

Schemas Shape::subschemas(const Schema* Schema::* keyword) const {
  Schemas found;
  for (const Schema* part : parts) {
    if (part->*keyword != nullptr) found.push_back(part->*keyword);
  }
  return found;
}

std::vector<const Automaton*> Shape::patterns() const {
  std::vector<const Automaton*> found;
  for (const Schema* part : parts) std::ranges::copy(part->patterns, std::back_inserter(found));
  return found;
}

Schemas Shape::item(size_t index) const {
  Schemas found;
  for (const Schema* part : parts) {
    const Schema* own = index < part->prefix_items.size() ? part->prefix_items[index] : part->items;
    if (own != nullptr) found.push_back(own);
  }
  return found;
}

Schemas Shape::property(std::string_view name) const {
  Schemas found;
  for (const Schema* part : parts) {
    const auto listed = part->properties.find(name);
    const Schema* own =
        listed != part->properties.end() ? listed->second : part->additional_properties;
    if (own != nullptr) found.push_back(own);
  }
  return found;
}

std::vector<std::string_view> Shape::property_names() const {
  std::vector<std::string_view> names;
  std::set<std::string_view> seen;
  for (const auto list : {&Schema::property_order, &Schema::required}) {
    for (const Schema* part : parts) {
      std::ranges::copy_if(part->*list, std::back_inserter(names),
                           [&](std::string_view name) { return seen.insert(name).second; });
    }
  }
  return names;
}

bool Shape::is_open() const {
  const Schemas others = subschemas(&Schema::additional_properties);
  if (others.empty()) return std::ranges::none_of(parts, &Schema::lists_properties);
  return std::ranges::none_of(others, [](const Schema* other) { return other->types == 0; });
}

bool Shape::admits(const Json& value, Budget& budget) const {
  budget.spend(parts.size());
  if ((types & type_of(value)) == 0) return false;
  if (value.is_string()) return admits_string(value.get_ref<const std::string&>(), budget);
  if (values && !has_value(*values, value, budget)) return false;
  for (const Schema* part : parts) {
    if (value.is_number() && part->numbers != nullptr) {
      budget.spend(32);
      if (!part->numbers->matches(decimal_text(value))) return false;
    }
    const bool limits_arrays =
        part->items != nullptr || !part->prefix_items.empty() || part->item_count != Counts();
    const bool limits_objects = part->lists_properties || !part->required.empty() ||
                                part->additional_properties != nullptr ||
                                part->property_names != nullptr || part->property_count != Counts();
    if (value.is_array() ? limits_arrays : value.is_object() && limits_objects) {
      refuse(
          "{}: keywords for an {} can't be enforced beside an enum or a const of one. Remove them.",
          part->place, value.type_name());
    }
  }
  return true;
}

bool Shape::admits_string(std::string_view text, Budget& budget) const {
  const std::vector<const Automaton*> automata = patterns();
  budget.spend(parts.size() + text.size() * (1 + automata.size()) +
               (values ? values->size() / 4 * (1 + text.size() / 256) : 0));
  const auto is_it = [&](const Json* value) {
    return value->is_string() && value->get_ref<const std::string&>() == text;
  };
  const Counts length = counts(&Schema::length);
  const auto chars = std::ssize(text) - std::ranges::count_if(text, utf8::is_continuation);
  return (types & kString) != 0 && chars >= length.least && chars <= length.most &&
         (!values || std::ranges::any_of(*values, is_it)) &&
         std::ranges::all_of(automata, [&](const Automaton* a) { return a->matches(text); });
}

}  // namespace weft::grammar
