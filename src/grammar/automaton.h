#pragma once

// Deterministic automata over Unicode's characters. They describe what a string or a number may be,
// and unlike grammars they can be intersected.

#include <limits>
#include <map>
#include <string_view>
#include <vector>

#include "grammar/budget.h"

namespace weft::grammar {

inline constexpr int32_t kMany = std::numeric_limits<int32_t>::max();  // A count with no limit.
inline constexpr char32_t kLastChar = 0x10FFFF;

struct CharRange {
  char32_t first = 0, last = 0;

  auto operator<=>(const CharRange&) const = default;
};

using CharSet = std::vector<CharRange>;

// Both return sorted ranges that don't touch, and that have no surrogates.
CharSet normalized(CharSet chars);
CharSet complement(CharSet chars);
bool contains(const CharSet& chars, char32_t letter);

// The UTF-8 of a normalized set, as alternatives that each have a range for each byte.
std::vector<std::vector<CharRange>> utf8_ranges(const CharSet& chars);

struct Automaton {
  struct Edge {
    CharRange chars;
    int32_t to = 0;
  };
  struct State {
    std::vector<Edge> edges;  // In ascending order.
    bool accepts = false;
  };

  // Makes a state for each key that can be reached from `start`. visit(key, add) calls
  // add(range, key) for the edges in ascending order, and returns whether the state accepts.
  template <class Key, class Visit>
  static Automaton explore(Key start, Budget& budget, const Visit& visit);
  // Any text of `length` characters or more.
  static Automaton at_least(int32_t length, Budget& budget);

  Automaton intersection(const Automaton& other, Budget& budget) const;
  Automaton difference(const Automaton& other, Budget& budget) const;

  bool matches(std::string_view text) const;
  // [states]: the fewest characters that lead to a state that accepts, or kMany if none do.
  std::vector<int32_t> distances() const;

  std::vector<State> states;  // It starts in the first.

 private:
  Automaton product(const Automaton& other, bool is_difference, Budget& budget) const;
  void remove_dead_ends();
};

template <class Key, class Visit>
Automaton Automaton::explore(Key start, Budget& budget, const Visit& visit) {
  Automaton result;
  std::map<Key, int32_t> ids;
  std::vector<const Key*> keys = {&ids.emplace(std::move(start), 0).first->first};
  while (result.states.size() < keys.size()) {
    budget.spend(32);
    State state;
    state.accepts = visit(*keys[result.states.size()], [&](CharRange chars, Key key) {
      budget.spend(16);
      const auto [entry, is_new] = ids.try_emplace(std::move(key), keys.size());
      if (is_new) keys.push_back(&entry->first);
      Edge* last = state.edges.empty() ? nullptr : &state.edges.back();
      if (last != nullptr && last->to == entry->second && last->chars.last + 1 == chars.first) {
        last->chars.last = chars.last;
      } else {
        state.edges.push_back({chars, entry->second});
      }
    });
    result.states.push_back(std::move(state));
  }
  result.remove_dead_ends();
  return result;
}

}  // namespace weft::grammar
