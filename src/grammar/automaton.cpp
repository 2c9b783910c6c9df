#include "grammar/automaton.h"

#include <algorithm>

#include "text/utf8.h"

namespace weft::grammar {
namespace {

constexpr CharRange kSurrogates{0xD800, 0xDFFF};

// Splits a range until each of its bytes can vary whatever the others are.
void add_utf8_ranges(CharRange range, std::vector<std::vector<CharRange>>& out) {
  const auto split_after = [&](char32_t letter) {
    add_utf8_ranges({range.first, letter}, out);
    add_utf8_ranges({letter + 1, range.last}, out);
  };
  for (const char32_t longest : {0x7FU, 0x7FFU, 0xFFFFU}) {
    if (range.first <= longest && longest < range.last) return split_after(longest);
  }
  for (const char32_t low : {0x3FU, 0xFFFU, 0x3FFFFU}) {
    if (range.last <= 0x7F || (range.first & ~low) == (range.last & ~low)) break;
    if ((range.first & low) != 0) return split_after(range.first | low);
    if ((range.last & low) != low) return split_after((range.last & ~low) - 1);
  }
  const std::string first = utf8::encode(range.first), last = utf8::encode(range.last);
  std::vector<CharRange>& bytes = out.emplace_back();
  for (size_t i = 0; i < first.size(); ++i)
    bytes.push_back({static_cast<uint8_t>(first[i]), static_cast<uint8_t>(last[i])});
}

}  // namespace

CharSet complement(CharSet chars) {
  chars.push_back(kSurrogates);
  std::ranges::sort(chars);
  CharSet rest;
  char32_t next = 0;
  for (const CharRange& range : chars) {
    if (range.first > next) rest.push_back({next, range.first - 1});
    next = std::max<char32_t>(next, range.last + 1);
  }
  if (next <= kLastChar) rest.push_back({next, kLastChar});
  return rest;
}

CharSet normalized(CharSet chars) { return complement(complement(std::move(chars))); }

bool contains(const CharSet& chars, char32_t letter) {
  const auto range = std::ranges::lower_bound(chars, letter, {}, &CharRange::last);
  return range != chars.end() && range->first <= letter;
}

std::vector<std::vector<CharRange>> utf8_ranges(const CharSet& chars) {
  std::vector<std::vector<CharRange>> ranges;
  for (const CharRange& range : chars) add_utf8_ranges(range, ranges);
  return ranges;
}

Automaton Automaton::at_least(int32_t length, Budget& budget) {
  const CharSet any = complement({});
  return explore(0, budget, [&](int32_t count, const auto& add) {
    for (const CharRange& range : any) add(range, count == length ? count : count + 1);
    return count == length;
  });
}

Automaton Automaton::intersection(const Automaton& other, Budget& budget) const {
  return product(other, false, budget);
}

Automaton Automaton::difference(const Automaton& other, Budget& budget) const {
  return product(other, true, budget);
}

Automaton Automaton::product(const Automaton& other, bool is_difference, Budget& budget) const {
  using Pair = std::pair<int32_t, int32_t>;
  constexpr int32_t kRejected = -1;  // By `other`.
  const State rejected;
  return explore(Pair(0, 0), budget, [&](const Pair& pair, const auto& add) {
    const State& ours = states[pair.first];
    const State& theirs = pair.second == kRejected ? rejected : other.states[pair.second];
    budget.spend(ours.edges.size() + theirs.edges.size());
    auto their = theirs.edges.begin();
    for (const Edge& edge : ours.edges) {
      for (char32_t first = edge.chars.first; first <= edge.chars.last;) {
        while (their != theirs.edges.end() && their->chars.last < first) ++their;
        const bool is_shared = their != theirs.edges.end() && their->chars.first <= first;
        char32_t last = edge.chars.last;
        if (their != theirs.edges.end())
          last = std::min<char32_t>(last, is_shared ? their->chars.last : their->chars.first - 1);
        if (is_shared || is_difference)
          add({first, last}, Pair(edge.to, is_shared ? their->to : kRejected));
        first = last + 1;
      }
    }
    return ours.accepts && theirs.accepts != is_difference;
  });
}

bool Automaton::matches(std::string_view text) const {
  const State* state = states.data();
  for (size_t at = 0; at < text.size(); at = utf8::next(text, at)) {
    const char32_t letter = utf8::char_at(text, at);
    const auto edge = std::ranges::lower_bound(state->edges, letter, {},
                                               [](const Edge& e) { return e.chars.last; });
    if (edge == state->edges.end() || edge->chars.first > letter) return false;
    state = &states[edge->to];
  }
  return state->accepts;
}

std::vector<int32_t> Automaton::distances() const {
  std::vector<std::vector<int32_t>> sources(states.size());
  std::vector<int32_t> distance(states.size(), kMany), queue;
  for (int32_t id = 0; id < std::ssize(states); ++id) {
    for (const Edge& edge : states[id].edges) sources[edge.to].push_back(id);
    if (!states[id].accepts) continue;
    distance[id] = 0;
    queue.push_back(id);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int32_t source : sources[queue[i]]) {
      if (distance[source] != kMany) continue;
      distance[source] = distance[queue[i]] + 1;
      queue.push_back(source);
    }
  }
  return distance;
}

void Automaton::remove_dead_ends() {
  const std::vector<int32_t> distance = distances();
  for (State& state : states)
    std::erase_if(state.edges, [&](const Edge& edge) { return distance[edge.to] == kMany; });
}

}  // namespace weft::grammar
