#pragma once

#include <bitset>
#include <functional>
#include <unordered_map>

#include "grammar/automaton.h"

namespace weft::grammar {

using NodeId = int32_t;
using ByteSet = std::bitset<256>;

// A node stands for a set of byte strings. It is entered with a count, which is zero except in a
// repeat, so that a long repeat takes no more nodes than a short one.
struct Node {
  enum Kind : uint8_t {
    kEmpty,     // No bytes, if the count is at least `limit`.
    kByte,      // A byte of byte_sets[first], and then `next`.
    kSequence,  // If the count is at most `limit`: `first`, and then `next` with one more.
    kChoice,    // One of `options`, with the same count.
  };

  Kind kind = kEmpty;
  int32_t first = 0;
  NodeId next = 0;
  int32_t limit = 0;
  int32_t cap = 0;  // A sequence raises the count no higher than this.
  std::vector<NodeId> options;
};

// A context-free grammar over bytes. Whatever begins one of its strings can be finished.
struct Grammar {
  int64_t bytes() const;

  std::vector<Node> nodes;
  std::vector<ByteSet> byte_sets;
  NodeId root = 0;
};

// A node may not lead back to itself without a byte between.
class GrammarBuilder {
 public:
  static constexpr NodeId kEmpty = 0, kNever = 1;

  explicit GrammarBuilder(Budget& budget);

  Budget& budget() { return budget_; }

  NodeId literal(std::string_view bytes);
  NodeId one_of(std::string_view bytes, NodeId next = kEmpty);
  NodeId character(const CharSet& chars);  // In UTF-8.
  NodeId sequence(std::initializer_list<NodeId> parts);
  NodeId choice(std::vector<NodeId> options);
  NodeId optional(NodeId node) { return choice({node, kEmpty}); }
  NodeId repeat(NodeId node, int32_t least, int32_t most);
  // The texts of up to `most` characters that an automaton accepts. `spell` gives the node for one
  // character of a set, which by default is its UTF-8.
  NodeId text(const Automaton& automaton, int32_t most = kMany,
              const std::function<NodeId(const CharSet&)>& spell = {});

  // For recursion: a choice that is given its options later.
  NodeId declare() { return add({Node::kChoice}); }
  void define(NodeId declared, std::vector<NodeId> options);

  // [nodes]: whether each stands for any string at all.
  std::vector<bool> find_productive() const;
  // `root` must be productive.
  Grammar finish(NodeId root) &&;

 private:
  NodeId add(Node node);
  NodeId byte(const ByteSet& bytes, NodeId next);

  Budget& budget_;
  Grammar grammar_;
  std::unordered_map<ByteSet, int32_t> byte_set_ids_;
  std::map<CharSet, NodeId> characters_;
};

}  // namespace weft::grammar
