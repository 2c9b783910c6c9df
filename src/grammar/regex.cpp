#include "grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <optional>
#include <utility>

#include "text/utf8.h"

namespace weft::grammar {
namespace {

constexpr int kMaxGroupDepth = 64;

struct Regex {
  enum Kind : uint8_t { kSequence, kChoice, kChars, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind = kSequence;
  std::vector<Regex> parts;
  CharSet chars;
  int32_t least = 0, most = 0;
};

Regex of_chars(CharSet chars) { return {.kind = Regex::kChars, .chars = std::move(chars)}; }

Regex around(Regex::Kind kind, Regex part) {
  Regex whole{kind};
  whole.parts.push_back(std::move(part));
  return whole;
}

class RegexParser {
 public:
  RegexParser(std::string_view pattern, Budget& budget) : rest_(pattern), budget_(budget) {}

  Regex whole() {
    Regex regex = choice(0);
    if (!rest_.empty()) refuse("a ) has no (.");
    return regex;
  }

 private:
  bool take(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take_char() {
    if (rest_.empty()) refuse("it ends too early.");
    budget_.spend(32);
    const char32_t letter = utf8::char_at(rest_, 0);
    rest_.remove_prefix(utf8::next(rest_, 0));
    return letter;
  }

  std::optional<int32_t> take_number(int base, size_t most_digits) {
    const std::string_view digits = rest_.substr(0, most_digits);
    int32_t number = 0;
    const auto [end, error] =
        std::from_chars(digits.data(), digits.data() + digits.size(), number, base);
    if (error != std::errc() || digits.starts_with('-')) return {};
    rest_.remove_prefix(end - digits.data());
    return number;
  }

  Regex choice(int depth) {
    if (depth > kMaxGroupDepth) refuse("its groups nest deeper than {} levels.", kMaxGroupDepth);
    Regex regex{Regex::kChoice};
    do {
      budget_.spend(32);
      Regex& sequence = regex.parts.emplace_back();
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
        sequence.parts.push_back(repeated(atom(depth)));
    } while (take("|"));
    return regex.parts.size() == 1 ? std::move(regex.parts[0]) : std::move(regex);
  }

  std::optional<std::pair<int32_t, int32_t>> take_counts() {
    if (take("*")) return {{0, kMany}};
    if (take("+")) return {{1, kMany}};
    if (take("?")) return {{0, 1}};
    if (rest_.size() < 2 || rest_[0] != '{' || rest_[1] < '0' || rest_[1] > '9') return {};
    take("{");
    const int32_t least = *take_number(10, 9);
    const int32_t most = take(",") ? take_number(10, 9).value_or(kMany) : least;
    if (!take("}") || least > most) refuse("a count should be like {{2}}, {{2,}} or {{2,5}}.");
    return {{least, most}};
  }

  Regex repeated(Regex regex) {
    const auto counts = take_counts();
    if (!counts) return regex;
    take("?");  // A lazy repeat matches the same texts.
    Regex repeat = around(Regex::kRepeat, std::move(regex));
    std::tie(repeat.least, repeat.most) = *counts;
    return repeat;
  }

  Regex atom(int depth) {
    if (take_counts()) refuse("a repeat has nothing before it.");
    switch (const char32_t letter = take_char()) {
      case '^':
        return {Regex::kStart};
      case '$':
        return {Regex::kEnd};
      case '.':
        return of_chars(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
      case '[':
        return of_chars(bracket());
      case '(':
        return group(depth);
      case '\\':
        return of_chars(normalized(escape()));
      default:
        return of_chars({{letter, letter}});
    }
  }

  Regex group(int depth) {
    const Regex::Kind kind = take("?=")   ? Regex::kAhead
                             : take("?!") ? Regex::kNotAhead
                                          : Regex::kSequence;
    if (kind == Regex::kSequence && !take("?:")) {
      if (take("?<=") || take("?<!")) refuse("a lookbehind can't be enforced.");
      if (take("?<") || take("?P<")) {
        while (!take(">")) take_char();
      } else if (take("?")) {
        refuse("flags such as (?i) can't be enforced.");
      }
    }
    Regex inside = choice(depth + 1);
    if (!take(")")) refuse("a ( has no ).");
    return around(kind, std::move(inside));
  }

  CharSet bracket() {
    const auto member = [&] {
      const char32_t letter = take_char();
      return letter == '\\' ? escape() : CharSet{{letter, letter}};
    };
    const auto is_one = [](const CharSet& set) {
      return set.size() == 1 && set[0].first == set[0].last;
    };
    const bool is_negated = take("^");
    CharSet chars;
    while (!take("]")) {
      CharSet next = member();
      if (is_one(next) && !rest_.starts_with("-]") && take("-")) {
        const CharSet last = member();
        if (!is_one(last) || last[0].last < next[0].first)
          refuse("a range in [ ] is not in order.");
        next[0].last = last[0].last;
      }
      chars.insert(chars.end(), next.begin(), next.end());
    }
    return is_negated ? complement(std::move(chars)) : normalized(std::move(chars));
  }

  CharSet escape() {
    static const std::map<char32_t, CharSet> kClasses = {
        {'d', {{'0', '9'}}},
        {'w', {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}},
        {'s',
         {{'\t', '\r'},
          {' ', ' '},
          {0xA0, 0xA0},
          {0x1680, 0x1680},
          {0x2000, 0x200A},
          {0x2028, 0x2029},
          {0x202F, 0x202F},
          {0x205F, 0x205F},
          {0x3000, 0x3000},
          {0xFEFF, 0xFEFF}}}};
    static const std::map<char32_t, char32_t> kControls = {{'0', 0},    {'f', '\f'}, {'n', '\n'},
                                                           {'r', '\r'}, {'t', '\t'}, {'v', '\v'}};
    char32_t letter = take_char();
    if (kClasses.contains(letter)) return kClasses.at(letter);
    if (letter == 'D' || letter == 'W' || letter == 'S')
      return complement(kClasses.at(letter - 'A' + 'a'));
    if (kControls.contains(letter)) {
      letter = kControls.at(letter);
    } else if (letter == 'x' || letter == 'u') {
      letter = code_point(letter == 'x' ? 2 : 4);
    } else if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      refuse("\\{} can't be enforced.", static_cast<char>(letter));
    }
    return {{letter, letter}};
  }

  char32_t code_point(size_t digits) {
    const bool has_braces = digits == 4 && take("{");
    const size_t before = rest_.size();
    const auto code = static_cast<char32_t>(take_number(16, has_braces ? 6 : digits).value_or(-1));
    if (code > kLastChar || (has_braces ? !take("}") : before - rest_.size() != digits))
      refuse(R"(a character's code should be like \x41, \u0041 or \u{{1F600}}.)");
    return code;
  }

  std::string_view rest_;
  Budget& budget_;
};

// Thompson's nondeterministic automaton, from which the subset construction makes an Automaton.
class Nfa {
 public:
  // For the texts in which `regex` matches, anywhere or at their start.
  static Automaton search(const Regex& regex, bool only_at_start, Budget& budget) {
    Nfa nfa(budget);
    nfa.add({Regex::kChars, {kFound}, &nfa.any_});
    const int32_t start = nfa.add({Regex::kChoice, {nfa.add(regex, kFound)}});
    if (!only_at_start) {
      const int32_t skip = nfa.add({Regex::kChars, {start}, &nfa.any_});
      nfa.states_[start].next.push_back(skip);
    }
    return nfa.determinize(start);
  }

 private:
  using Ids = std::vector<int32_t>;
  static constexpr int32_t kFound = 0;  // After a match, any text may follow.

  struct State {
    Regex::Kind kind;  // kChars, kChoice, kStart or kEnd.
    Ids next;
    const CharSet* chars = nullptr;
  };

  explicit Nfa(Budget& budget) : budget_(budget) {}

  int32_t add(State state) {
    budget_.spend(24);
    states_.push_back(std::move(state));
    return static_cast<int32_t>(states_.size() - 1);
  }

  // Returns the state from which a match of `regex` leads to `next`.
  int32_t add(const Regex& regex, int32_t next) {
    budget_.spend(2);
    switch (regex.kind) {
      case Regex::kSequence:
        for (size_t i = regex.parts.size(); i-- > 0;) next = add(regex.parts[i], next);
        return next;
      case Regex::kChoice: {
        State state{Regex::kChoice};
        for (const Regex& part : regex.parts) state.next.push_back(add(part, next));
        return add(std::move(state));
      }
      case Regex::kRepeat:
        return add_repeat(regex, next);
      case Regex::kAhead:
      case Regex::kNotAhead:
        refuse("a lookahead can be enforced only right after a ^ that begins the whole pattern.");
      default:
        return add({regex.kind, {next}, &regex.chars});
    }
  }

  int32_t add_repeat(const Regex& regex, int32_t next) {
    int32_t start = next;
    if (regex.most == kMany) {
      start = add({Regex::kChoice, {next}});
      const int32_t again = add(regex.parts[0], start);
      states_[start].next.push_back(again);
    } else {
      for (int32_t i = regex.least; i < regex.most; ++i)
        start = add({Regex::kChoice, {add(regex.parts[0], start), next}});
    }
    for (int32_t i = 0; i < regex.least; ++i) start = add(regex.parts[0], start);
    return start;
  }

  // The states that wait for a character or the end, among those that `pending` lead to for free.
  Ids closure(Ids pending, bool at_start, bool at_end) {
    ++visit_;
    Ids waiting;
    while (!pending.empty()) {
      budget_.spend(2);
      const int32_t id = pending.back();
      pending.pop_back();
      if (id == kFound) return {kFound};
      if (std::exchange(visits_[id], visit_) == visit_) continue;
      const State& state = states_[id];
      if (state.kind == Regex::kChars || (state.kind == Regex::kEnd && !at_end)) {
        waiting.push_back(id);
      } else if (state.kind != Regex::kStart || at_start) {
        pending.insert(pending.end(), state.next.begin(), state.next.end());
      }
    }
    std::ranges::sort(waiting);
    return waiting;
  }

  Automaton determinize(int32_t start) {
    using Subset = std::pair<bool, Ids>;  // Whether it is at the start of the text, and its states.
    visits_.resize(states_.size());
    const Subset first(true, closure({start}, true, false));
    return Automaton::explore(first, budget_, [&](const Subset& subset, const auto& add_edge) {
      const auto& [at_start, ids] = subset;
      std::vector<char32_t> cuts;  // Between two of these, all characters lead to the same states.
      for (const int32_t id : ids) {
        budget_.spend(1 + 4 * states_[id].chars->size());
        for (const CharRange& range : *states_[id].chars)
          cuts.insert(cuts.end(), {range.first, range.last + 1});
      }
      std::ranges::sort(cuts);
      cuts.erase(std::ranges::unique(cuts).begin(), cuts.end());
      for (size_t i = 0; i + 1 < cuts.size(); ++i) {
        budget_.spend(ids.size());
        Ids next;
        for (const int32_t id : ids) {
          if (contains(*states_[id].chars, cuts[i])) next.push_back(states_[id].next[0]);
        }
        if (next.empty()) continue;
        add_edge({cuts[i], cuts[i + 1] - 1}, Subset(false, closure(std::move(next), false, false)));
      }
      return closure(ids, at_start, true) == Ids{kFound};
    });
  }

  Budget& budget_;
  const CharSet any_ = complement({});
  std::vector<State> states_;
  std::vector<int64_t> visits_;  // [states]: the last closure that has reached each.
  int64_t visit_ = 0;
};

Regex one_of(std::span<const std::string> words, Budget& budget) {
  Regex regex{Regex::kChoice};
  for (const std::string& word : words) {
    budget.spend(32 * (1 + word.size()));
    Regex& sequence = regex.parts.emplace_back();
    for (size_t at = 0; at < word.size(); at = utf8::next(word, at))
      sequence.parts.push_back(of_chars({{utf8::char_at(word, at), utf8::char_at(word, at)}}));
  }
  return regex;
}

}  // namespace

Automaton regex_automaton(std::string_view pattern, Budget& budget) {
  Regex regex = RegexParser(pattern, budget).whole();
  // A lookahead at the start is a second pattern, which the text must match, or must not.
  std::vector<Regex> lookaheads;
  if (regex.kind == Regex::kSequence && pattern.starts_with('^') &&
      regex.parts[0].kind == Regex::kStart) {
    for (size_t i = 1; i < regex.parts.size() && regex.parts[i].kind >= Regex::kAhead; ++i)
      lookaheads.push_back(std::exchange(regex.parts[i], {}));
  }
  Automaton automaton = Nfa::search(regex, false, budget);
  for (const Regex& lookahead : lookaheads) {
    const Automaton ahead = Nfa::search(lookahead.parts[0], true, budget);
    automaton = lookahead.kind == Regex::kAhead ? automaton.intersection(ahead, budget)
                                                : automaton.difference(ahead, budget);
  }
  return automaton;
}

Automaton text_other_than(std::span<const std::string> words, Budget& budget) {
  Regex whole = around(Regex::kSequence, one_of(words, budget));
  whole.parts.push_back({Regex::kEnd});
  return Automaton::at_least(0, budget).difference(Nfa::search(whole, true, budget), budget);
}

Automaton text_without(std::span<const std::string> words, Budget& budget) {
  const Automaton holding = Nfa::search(one_of(words, budget), false, budget);
  return Automaton::at_least(0, budget).difference(holding, budget);
}

}  // namespace weft::grammar
