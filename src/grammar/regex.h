#pragma once

#include <span>
#include <string>

#include "grammar/automaton.h"

namespace weft::grammar {

// The texts in which a regular expression in JavaScript's syntax finds a match. Refuses what an
// automaton can't check, such as a backreference. A lookahead may come only after a leading ^.
Automaton regex_automaton(std::string_view pattern, Budget& budget);

// Any text but these words, and any text that holds none of them.
Automaton text_other_than(std::span<const std::string> words, Budget& budget);
Automaton text_without(std::span<const std::string> words, Budget& budget);

}  // namespace weft::grammar
