#include "grammar/grammar.h"

#include <algorithm>

namespace weft::grammar {

int64_t Grammar::bytes() const {
  size_t total = nodes.capacity() * sizeof(Node) + byte_sets.capacity() * sizeof(ByteSet);
  for (const Node& node : nodes) total += node.options.capacity() * sizeof(NodeId);
  return static_cast<int64_t>(total);
}

GrammarBuilder::GrammarBuilder(Budget& budget) : budget_(budget) {
  grammar_.nodes = {{Node::kEmpty}, {Node::kChoice}};
}

NodeId GrammarBuilder::add(Node node) {
  budget_.spend(24 + node.options.size());
  grammar_.nodes.push_back(std::move(node));
  return static_cast<NodeId>(grammar_.nodes.size() - 1);
}

NodeId GrammarBuilder::byte(const ByteSet& bytes, NodeId next) {
  const auto [entry, is_new] = byte_set_ids_.try_emplace(bytes, grammar_.byte_sets.size());
  if (is_new) {
    budget_.spend(bytes.size());
    grammar_.byte_sets.push_back(bytes);
  }
  return add({Node::kByte, entry->second, next});
}

NodeId GrammarBuilder::one_of(std::string_view bytes, NodeId next) {
  ByteSet set;
  for (const char letter : bytes) set.set(static_cast<uint8_t>(letter));
  return byte(set, next);
}

NodeId GrammarBuilder::literal(std::string_view bytes) {
  NodeId node = kEmpty;
  for (size_t i = bytes.size(); i-- > 0;) node = one_of(bytes.substr(i, 1), node);
  return node;
}

NodeId GrammarBuilder::character(const CharSet& chars) {
  if (const auto known = characters_.find(chars); known != characters_.end()) return known->second;
  const auto set_of = [](CharRange range) {
    return ~ByteSet() >> (255 - (range.last - range.first)) << range.first;
  };
  ByteSet ascii;
  std::vector<NodeId> options;
  for (const std::vector<CharRange>& ranges : utf8_ranges(chars)) {
    budget_.spend(16);
    if (ranges.size() == 1) {
      ascii |= set_of(ranges[0]);
      continue;
    }
    NodeId node = kEmpty;
    for (size_t i = ranges.size(); i-- > 0;) node = byte(set_of(ranges[i]), node);
    options.push_back(node);
  }
  if (ascii.any()) options.push_back(byte(ascii, kEmpty));
  return characters_[chars] = choice(std::move(options));
}

NodeId GrammarBuilder::sequence(std::initializer_list<NodeId> parts) {
  NodeId node = kEmpty;
  for (auto part = std::rbegin(parts); part != std::rend(parts); ++part) {
    if (*part == kEmpty) continue;
    node = node == kEmpty ? *part : add({Node::kSequence, *part, node, kMany});
  }
  return node;
}

NodeId GrammarBuilder::choice(std::vector<NodeId> options) {
  if (options.size() == 1) return options[0];
  return add({.kind = Node::kChoice, .options = std::move(options)});
}

void GrammarBuilder::define(NodeId declared, std::vector<NodeId> options) {
  grammar_.nodes[declared].options = std::move(options);
}

NodeId GrammarBuilder::repeat(NodeId node, int32_t least, int32_t most) {
  if (least > most) return kNever;
  if (most == 0) return kEmpty;
  // One that must come stands outside the loop, so that the whole is productive only if it is.
  const int32_t outside = least > 0 ? 1 : 0;
  const int32_t least_inside = least - outside, most_inside = most - outside;
  const NodeId loop = declare();
  const NodeId again = most == kMany
                           ? add({Node::kSequence, node, loop, kMany, least_inside})
                           : add({Node::kSequence, node, loop, most_inside - 1, most_inside});
  define(loop, {again, add({.kind = Node::kEmpty, .limit = least_inside})});
  return sequence({least > 0 ? node : kEmpty, loop});
}

NodeId GrammarBuilder::text(const Automaton& automaton, int32_t most,
                            const std::function<NodeId(const CharSet&)>& spell) {
  const std::vector<int32_t> distance = automaton.distances();
  const auto start = static_cast<NodeId>(grammar_.nodes.size());
  for (size_t i = 0; i < automaton.states.size(); ++i) declare();
  for (NodeId id = 0; id < std::ssize(automaton.states); ++id) {
    const Automaton::State& state = automaton.states[id];
    budget_.spend(8 * state.edges.size());
    std::map<int32_t, CharSet> by_target;
    for (const Automaton::Edge& edge : state.edges) by_target[edge.to].push_back(edge.chars);
    std::vector<NodeId> options;
    if (state.accepts) options.push_back(kEmpty);
    for (const auto& [to, chars] : by_target) {
      // An edge is taken only while there is room to finish the text after it.
      const NodeId first = spell ? spell(chars) : character(chars);
      options.push_back(
          most == kMany ? add({Node::kSequence, first, start + to, kMany})
                        : add({Node::kSequence, first, start + to, most - 1 - distance[to], most}));
    }
    define(start + id, std::move(options));
  }
  return distance[0] <= most ? start : kNever;
}

std::vector<bool> GrammarBuilder::find_productive() const {
  const std::vector<Node>& nodes = grammar_.nodes;
  std::vector<std::pair<NodeId, NodeId>> uses;  // A part, and the node that has it.
  std::vector<int32_t> missing(nodes.size());   // How many more parts must be productive.
  std::vector<NodeId> queue;
  for (NodeId id = 0; id < std::ssize(nodes); ++id) {
    const Node& node = nodes[id];
    for (const NodeId option : node.options) uses.emplace_back(option, id);
    if (node.kind == Node::kSequence) uses.emplace_back(node.first, id);
    if (node.kind == Node::kSequence || node.kind == Node::kByte) uses.emplace_back(node.next, id);
    if (node.kind == Node::kEmpty) queue.push_back(id);
    missing[id] = node.kind == Node::kSequence ? 2 : 1;
  }
  std::ranges::sort(uses);
  std::vector<bool> productive(nodes.size());
  while (!queue.empty()) {
    const NodeId id = queue.back();
    queue.pop_back();
    productive[id] = true;
    for (auto use = std::ranges::lower_bound(uses, std::pair(id, 0));
         use != uses.end() && use->first == id; ++use) {
      if (--missing[use->second] == 0) queue.push_back(use->second);
    }
  }
  return productive;
}

Grammar GrammarBuilder::finish(NodeId root) && {
  const std::vector<bool> productive = find_productive();
  for (Node& node : grammar_.nodes)
    std::erase_if(node.options, [&](NodeId option) { return !productive[option]; });
  grammar_.nodes.shrink_to_fit();
  grammar_.root = root;
  return std::move(grammar_);
}

}  // namespace weft::grammar
