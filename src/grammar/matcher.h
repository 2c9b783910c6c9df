#pragma once

#include <array>

#include "grammar/grammar.h"
#include "grammar/vocabulary.h"

namespace weft::grammar {

// Follows a grammar byte by byte, as a deterministic automaton whose states, transitions and masks
// are made when they are first needed. One thread may use it at a time.
//
// A state is the set of stacks that a parser might have after some text. A frame of a stack is a
// node that is still to be matched. Stacks with the same top frame share it, and equal sets are
// stored once, so alternatives that begin alike don't multiply as they nest.
//
// A call that would take more than about a tenth of a second is refused.
class Matcher {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;

  // Both must outlive it.
  Matcher(const Grammar& grammar, const Vocabulary& vocabulary);

  State start() const { return start_; }
  State after(State state, std::string_view bytes);
  bool is_complete(State state);
  // Sets the bit of each token after which the text can still be completed.
  void allow(State state, std::span<uint32_t> mask);

  // The same state as one of another matcher for this grammar.
  State adopt(const Matcher& other, State state);
  int64_t bytes() const { return bytes_; }  // It only grows.

 private:
  struct Frame {
    NodeId node = 0;
    int32_t count = 0;
    State below = kDead;  // The rest of each stack that has this on top.

    auto operator<=>(const Frame&) const = default;
  };
  using Frames = std::vector<Frame>;
  struct Hash {
    size_t operator()(const Frame& frame) const;
    size_t operator()(const Frames& frames) const;
  };
  struct Mask {
    int plain_chars = 0;  // It has Vocabulary::plain_mask() of this, and `words`.
    std::vector<std::pair<uint32_t, uint32_t>> words;  // The index and the bits of each.
  };
  static constexpr NodeId kBottom = -1;  // The last frame of every stack.
  static constexpr State kUnknown = -1;

  State next(State state, uint8_t byte) {
    const State known = transitions_[rows_[state] + classes_[byte]];
    return known != kUnknown ? known : add_transition(state, byte);
  }
  State add_transition(State state, uint8_t byte);
  State intern(Frames frames, int depth = 0);
  State unite(const std::vector<State>& states, int depth);
  State expanded(State state);
  std::optional<int> plain_room(State state);
  void walk(const TokenTrie& trie, State state, std::span<uint32_t> mask);
  Mask make_mask(State state);

  const Grammar& grammar_;
  const Vocabulary& vocabulary_;
  // Bytes that the grammar never tells apart are of one class.
  std::array<uint8_t, 256> classes_{};
  size_t class_count_ = 1;
  // The UTF-8 of the plain characters: [alternatives, bytes, one byte of each class].
  std::vector<std::vector<std::string>> plain_chars_;

  std::unordered_map<Frames, State, Hash> ids_;
  std::vector<const Frames*> frames_;  // [states]
  std::vector<State> expansions_;      // [states]
  // [states]: where the transitions of each begin. Those that have none yet share the first row.
  std::vector<size_t> rows_;
  std::vector<State> transitions_;  // [rows, classes]
  std::map<std::vector<State>, State> unions_;
  std::unordered_map<State, Mask> masks_;

  Budget budget_;
  int64_t bytes_ = 0;
  State start_;
};

}  // namespace weft::grammar
