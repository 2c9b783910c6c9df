#include "grammar/schema_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "grammar/regex.h"
#include "text/literal_reader.h"

namespace weft::grammar {
namespace {

constexpr NodeId kEmpty = GrammarBuilder::kEmpty, kNever = GrammarBuilder::kNever;
constexpr int32_t kMaxIndent = 40;

// Every run of digits has a limit, so that a model can't go on with one for ever.
constexpr std::string_view kIntegerPattern = R"(^(0|-?[1-9]\d{0,18})$)";
constexpr std::string_view kNumberPattern =
    R"(^-?(0|[1-9]\d{0,18})(\.\d{1,20})?([eE][+-]?\d\d?)?$)";
// An escape of any character. One beyond U+FFFF takes a pair of surrogates.
constexpr std::string_view kEscapePattern =
    R"(^\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}|)"
    R"([dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))$)";

const CharSet kMustBeEscaped = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};

int32_t fewer(int32_t most, size_t by) {
  return most == kMany ? kMany : most - static_cast<int32_t>(by);
}

}  // namespace

SchemaGrammar::SchemaGrammar(GrammarBuilder& builder)
    : builder_(builder),
      budget_(builder.budget()),
      any_escaped_(builder.choice({builder.character(complement(kMustBeEscaped)),
                                   builder.text(regex_automaton(kEscapePattern, budget_))})),
      any_number_(builder.text(regex_automaton(kNumberPattern, budget_))),
      integers_(regex_automaton(kIntegerPattern, budget_)),
      identifiers_(regex_automaton(R"(^[a-zA-Z_]\w*$)", budget_)) {
  GrammarBuilder& b = builder_;
  // Whitespace is a space or an indented line, so that a model can't go on with it for ever.
  const NodeId indent = b.repeat(b.one_of(" \t"), 0, kMaxIndent);
  const NodeId gap = b.choice({kEmpty, b.literal(" "), b.one_of("\n", indent)});
  json_ = {.open = b.literal("{"),
           .close = b.literal("}"),
           .gap = gap,
           .separator = b.one_of(",", gap),
           .key_close = b.one_of(":", b.optional(b.literal(" "))),
           .quote = b.literal("\"")};
}

NodeId SchemaGrammar::compile(const Schemas& schemas, const Notation& notation) {
  const NodeId root = value(schemas, notation);
  while (!pending_.empty()) {
    const Job job = std::move(pending_.back());
    pending_.pop_back();
    std::vector<NodeId> options;
    for (const Shape& shape : Shape::of(job.first, budget_))
      options.push_back(value(shape, *job.second));
    builder_.define(values_.at(job), std::move(options));
  }
  return root;
}

NodeId SchemaGrammar::value(const Schemas& schemas, const Notation& notation) {
  Job job({}, &notation);
  for (const Schema* schema : schemas) {
    for (; schema->is_alias; schema = schema->all_of[0]) budget_.spend(1);
    budget_.spend(8 + job.first.size() / 8);
    if (std::ranges::count(job.first, schema) == 0) job.first.push_back(schema);
  }
  const auto [entry, is_new] = values_.try_emplace(job);
  if (is_new) {
    entry->second = builder_.declare();
    pending_.push_back(std::move(job));
  }
  return entry->second;
}

NodeId SchemaGrammar::value(const Shape& shape, const Notation& notation) {
  std::vector<NodeId> options;
  if (shape.values) {
    for (const Json* allowed : *shape.values) {
      if (shape.admits(*allowed, budget_)) options.push_back(constant(*allowed, notation));
    }
    return builder_.choice(std::move(options));
  }
  const auto may_be = [&](Types types) { return (shape.types & types) != 0; };
  if (may_be(kNull)) options.push_back(constant(nullptr, notation));
  if (may_be(kBoolean))
    options.insert(options.end(), {constant(true, notation), constant(false, notation)});
  if (may_be(kInteger)) options.push_back(number(shape));
  if (may_be(kString)) {
    Automata automata = shape.patterns();
    if (notation.raw_text != nullptr) automata.push_back(notation.raw_text);
    const NodeId inside =
        text(automata, shape.counts(&Schema::length), notation.raw_text == nullptr);
    options.push_back(builder_.sequence({notation.quote, inside, notation.quote}));
  }
  if (may_be(kArray)) options.push_back(array(shape, notation));
  if (may_be(kObject)) options.push_back(object(shape, notation));
  return builder_.choice(std::move(options));
}

NodeId SchemaGrammar::constant(const Json& value, const Notation& notation) {
  GrammarBuilder& b = builder_;
  if (value.is_structured()) {
    NodeId inside = kEmpty;
    for (auto item = value.end(); item != value.begin();) {
      NodeId node = constant(*--item, notation.inside());
      if (value.is_object()) node = member(key(item.key(), notation), node, notation);
      inside = inside == kEmpty ? node : b.sequence({node, notation.separator, inside});
    }
    return enclosed(value.is_object() ? notation.open : b.literal("["),
                    value.empty() ? kNever : inside,
                    value.is_object() ? notation.close : b.literal("]"), value.empty(), notation);
  }
  if (value.is_string() && notation.raw_text != nullptr) {
    const auto& raw = value.get_ref<const std::string&>();
    if (!notation.raw_text->matches(raw)) return kNever;
    return b.sequence({notation.quote, b.literal(raw), notation.quote});
  }
  const NodeId json = b.literal(to_json_line(value));
  if (!notation.has_python_words || !(value.is_null() || value.is_boolean())) return json;
  return b.choice({json, b.literal(value.is_null() ? "None" : value == true ? "True" : "False")});
}

NodeId SchemaGrammar::number(const Shape& shape) {
  Automata automata;
  for (const Schema* part : shape.parts) {
    if (part->numbers != nullptr) automata.push_back(part->numbers);
  }
  if ((shape.types & kFraction) == 0) automata.push_back(&integers_);
  return automata.empty() ? any_number_ : text(automata, {}, false);
}

NodeId SchemaGrammar::array(const Shape& shape, const Notation& notation) {
  GrammarBuilder& b = builder_;
  const Counts count = shape.counts(&Schema::item_count);
  if (count.least > count.most) return kNever;
  const auto item = [&](int32_t index) {
    budget_.spend(shape.parts.size());
    return value(shape.item(index), notation.inside());
  };
  // The first item and those with schemas of their own come one by one, and the rest in a repeat.
  size_t listed = 1;
  for (const Schema* part : shape.parts) listed = std::max(listed, part->prefix_items.size());
  const int32_t single = std::min(static_cast<int32_t>(listed), count.most);
  NodeId rest = b.repeat(b.sequence({notation.separator, item(single)}),
                         std::max(count.least - single, 0), fewer(count.most, single));
  for (int32_t index = single - 1; index > 0; --index) {
    rest = b.sequence({notation.separator, item(index), rest});
    if (index >= count.least) rest = b.optional(rest);
  }
  const NodeId items = count.most == 0 ? kNever : b.sequence({item(0), rest});
  return enclosed(b.literal("["), items, b.literal("]"), count.least == 0, notation);
}

// The listed properties come in their order, and any others after them.
NodeId SchemaGrammar::object(const Shape& shape, const Notation& notation) {
  GrammarBuilder& b = builder_;
  const Notation& inner = notation.inside();
  for (const Schema* part : shape.parts) budget_.spend(16 * part->properties.size());
  const std::vector<std::string_view> names = shape.property_names();
  const Counts count = shape.counts(&Schema::property_count);
  for (const Schema* part : shape.parts) {
    // Other keys can't be counted, since a model might write one of them twice.
    const bool lacks =
        part->property_count.least > std::max<int64_t>(1, std::ssize(shape.required));
    if (!lacks && part->property_count.most >= std::ssize(names)) continue;
    refuse("{}/{}: this count can't be enforced. Remove it, and use \"required\".", part->place,
           lacks ? "minProperties" : "maxProperties");
  }
  const std::vector<Shape> keys = Shape::of(shape.subschemas(&Schema::property_names), budget_);

  // What is left to write when no member has come yet, and when one has.
  NodeId first = kNever, rest = kEmpty;
  if (const int32_t most = fewer(count.most, names.size()); shape.is_open() && most > 0) {
    const NodeId other =
        member(other_key(keys, names, notation),
               value(shape.subschemas(&Schema::additional_properties), inner), notation);
    const NodeId another = b.sequence({notation.separator, other});
    first = b.sequence({other, b.repeat(another, 0, fewer(most, 1))});
    rest = b.repeat(another, 0, most);
  }
  for (size_t i = names.size(); i-- > 0;) {
    const std::string_view name = names[i];
    budget_.spend(8 * shape.parts.size());
    const bool is_allowed =
        std::ranges::any_of(keys, [&](const Shape& k) { return k.admits_string(name, budget_); });
    const NodeId own = member(key(name, notation), value(shape.property(name), inner), notation);
    const NodeId from_here = is_allowed ? b.sequence({own, rest}) : kNever;
    const NodeId after_another = b.sequence({notation.separator, from_here});
    const bool is_required = shape.required.contains(name);
    first = is_required ? from_here : b.choice({from_here, first});
    rest = is_required ? after_another : b.choice({after_another, rest});
  }
  const bool may_be_empty = shape.required.empty() && count.least == 0;
  return enclosed(notation.open, first, notation.close, may_be_empty, notation);
}

// A key that fits one of `keys`, and isn't among `listed`.
NodeId SchemaGrammar::other_key(const std::vector<Shape>& keys,
                                const std::vector<std::string_view>& listed,
                                const Notation& notation) {
  Automata limits;
  if (notation.has_bare_keys) limits.push_back(&identifiers_);
  if (!listed.empty()) {
    const std::vector<std::string> words(listed.begin(), listed.end());
    limits.push_back(&other_keys_.emplace_back(text_other_than(words, budget_)));
  }
  std::vector<NodeId> options;
  for (const Shape& shape : keys) {
    if ((shape.types & kString) == 0) continue;
    if (!shape.values) {
      Automata automata = shape.patterns();
      automata.insert(automata.end(), limits.begin(), limits.end());
      const NodeId quote = notation.has_bare_keys ? kEmpty : json_.quote;
      const NodeId inside = text(automata, shape.counts(&Schema::length), true);
      options.push_back(builder_.sequence({quote, inside, quote}));
      continue;
    }
    for (const Json* allowed : *shape.values) {
      if (!allowed->is_string()) continue;
      const auto& name = allowed->get_ref<const std::string&>();
      const auto fits = [&](const Automaton* limit) { return limit->matches(name); };
      if (shape.admits_string(name, budget_) && std::ranges::all_of(limits, fits))
        options.push_back(key(name, notation));
    }
  }
  return builder_.choice(std::move(options));
}

NodeId SchemaGrammar::key(std::string_view name, const Notation& notation) {
  return builder_.literal(notation.has_bare_keys ? std::string(name) : json_quoted(name));
}

NodeId SchemaGrammar::member(NodeId key, NodeId value, const Notation& notation) {
  return builder_.sequence(
      {notation.key_open, key, notation.key_close, value, notation.value_close});
}

NodeId SchemaGrammar::enclosed(NodeId open, NodeId inside, NodeId close, bool may_be_empty,
                               const Notation& notation) {
  GrammarBuilder& b = builder_;
  const NodeId filled = b.sequence({inside, notation.gap});
  return b.sequence({open, notation.gap, may_be_empty ? b.optional(filled) : filled, close});
}

// The inside of a string that all of `automata` accept.
NodeId SchemaGrammar::text(const Automata& automata, Counts length, bool is_escaped) {
  budget_.spend(16 + automata.size());
  const auto [entry, is_new] = texts_.try_emplace({automata, length, is_escaped});
  if (!is_new) return entry->second;
  if (automata.empty())
    return entry->second = builder_.repeat(any_escaped_, length.least, length.most);
  Automaton all = Automaton::at_least(length.least, budget_);
  for (const Automaton* automaton : automata) all = all.intersection(*automaton, budget_);
  const auto spell = [&](const CharSet& chars) {
    return is_escaped ? escaped(chars) : builder_.character(chars);
  };
  return entry->second = builder_.text(all, length.most, spell);
}

// One of `chars` in a JSON string, with an escape only if it needs one.
NodeId SchemaGrammar::escaped(const CharSet& chars) {
  const auto [entry, is_new] = escaped_.try_emplace(chars);
  if (!is_new) return entry->second;
  CharSet not_plain = complement(chars);
  not_plain.insert(not_plain.end(), kMustBeEscaped.begin(), kMustBeEscaped.end());
  std::vector<NodeId> escapes;
  for (const CharRange& range : kMustBeEscaped) {
    for (char32_t letter = range.first; letter <= range.last; ++letter) {
      if (!contains(chars, letter)) continue;
      const std::string quoted = json_quoted(std::string(1, static_cast<char>(letter)));
      escapes.push_back(builder_.literal(quoted.substr(2, quoted.size() - 3)));
    }
  }
  return entry->second = builder_.choice({builder_.character(complement(std::move(not_plain))),
                                          builder_.one_of("\\", builder_.choice(escapes))});
}

}  // namespace weft::grammar
