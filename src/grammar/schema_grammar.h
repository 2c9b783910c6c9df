#pragma once

#include "grammar/grammar.h"
#include "grammar/shape.h"

namespace weft::grammar {

// How values are written: as JSON, or as the arguments of some family's tool calls.
struct Notation {
  // An object is: open, gap, the members with `separator` between them, gap, close. A member is:
  // key_open, the key, key_close, the value, value_close. An array has the same gaps.
  NodeId open = 0, close = 0, gap = 0, separator = 0;
  NodeId key_open = 0, key_close = 0, value_close = 0;
  bool has_bare_keys = false;

  NodeId quote = 0;  // On both sides of a string.
  // If this is given, a string has no escapes, and is any text that this accepts.
  const Automaton* raw_text = nullptr;
  bool has_python_words = false;    // True, False and None may stand for true, false and null.
  const Notation* inner = nullptr;  // That of members and items, if it is another.

  const Notation& inside() const { return inner != nullptr ? *inner : *this; }
};

// Adds the nodes for the values that fit schemas.
class SchemaGrammar {
 public:
  explicit SchemaGrammar(GrammarBuilder& builder);

  const Notation& json() const { return json_; }
  // The schemas and the notation must outlive this object.
  NodeId compile(const Schemas& schemas, const Notation& notation);

 private:
  using Automata = std::vector<const Automaton*>;

  NodeId value(const Schemas& schemas, const Notation& notation);
  NodeId value(const Shape& shape, const Notation& notation);
  NodeId constant(const Json& value, const Notation& notation);
  NodeId number(const Shape& shape);
  NodeId array(const Shape& shape, const Notation& notation);
  NodeId object(const Shape& shape, const Notation& notation);
  NodeId other_key(const std::vector<Shape>& keys, const std::vector<std::string_view>& listed,
                   const Notation& notation);
  NodeId key(std::string_view name, const Notation& notation);
  NodeId member(NodeId key, NodeId value, const Notation& notation);
  NodeId enclosed(NodeId open, NodeId inside, NodeId close, bool may_be_empty,
                  const Notation& notation);
  NodeId text(const Automata& automata, Counts length, bool is_escaped);
  NodeId escaped(const CharSet& chars);

  GrammarBuilder& builder_;
  Budget& budget_;
  Notation json_;
  NodeId any_escaped_, any_number_;
  const Automaton integers_, identifiers_;
  std::deque<Automaton> other_keys_;

  using Job = std::pair<Schemas, const Notation*>;
  std::map<Job, NodeId> values_;
  std::vector<Job> pending_;  // Declared, and not yet defined.
  std::map<std::tuple<Automata, Counts, bool>, NodeId> texts_;
  std::map<CharSet, NodeId> escaped_;
};

}  // namespace weft::grammar
