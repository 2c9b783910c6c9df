#include "grammar/matcher.h"

#include <algorithm>
#include <unordered_set>

#include "core/random.h"

namespace weft::grammar {
namespace {

constexpr int64_t kStepsPerCall = 10'000'000;
constexpr int kMaxUnionDepth = 512;
constexpr int64_t kEntryBytes = 96;  // What a map and the allocator add to an entry.

template <class Item>
void sort_unique(std::vector<Item>& items) {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
}

}  // namespace

size_t Matcher::Hash::operator()(const Frame& frame) const {
  const auto low = static_cast<uint64_t>(static_cast<uint32_t>(frame.node));
  return RandomKey::mix((low | static_cast<uint64_t>(frame.below) << 32) +
                        0x9e3779b97f4a7c15ULL * frame.count);
}

size_t Matcher::Hash::operator()(const Frames& frames) const {
  size_t hash = 0;
  for (const Frame& frame : frames) hash += (*this)(frame);
  return hash;
}

Matcher::Matcher(const Grammar& grammar, const Vocabulary& vocabulary)
    : grammar_(grammar), vocabulary_(vocabulary), budget_(kStepsPerCall) {
  for (const ByteSet& set : grammar.byte_sets) {
    std::array<int, 512> renamed{};  // [classes, outside or inside the set]: one more than its id.
    class_count_ = 0;
    for (size_t byte = 0; byte < classes_.size(); ++byte) {
      int& id = renamed[2 * classes_[byte] + (set[byte] ? 1 : 0)];
      if (id == 0) id = static_cast<int>(++class_count_);
      classes_[byte] = id - 1;
    }
  }
  for (const std::vector<CharRange>& ranges : utf8_ranges(Vocabulary::plain_chars())) {
    std::vector<std::string>& alternative = plain_chars_.emplace_back();
    for (const CharRange& range : ranges) {
      std::string& bytes = alternative.emplace_back();
      ByteSet seen;
      for (char32_t byte = range.first; byte <= range.last; ++byte) {
        if (!seen[classes_[byte]]) bytes += static_cast<char>(byte);
        seen.set(classes_[byte]);
      }
    }
  }
  transitions_.assign(class_count_, kUnknown);
  intern({});  // kDead
  start_ = intern({{grammar.root, 0, intern({{kBottom}})}});
}

// The state that has the stacks of all `frames`.
Matcher::State Matcher::intern(Frames frames, int depth) {
  budget_.spend(8 + 4 * frames.size());
  sort_unique(frames);
  size_t kept = 0;
  for (size_t i = 0, end = 0; i < frames.size(); i = end) {
    Frame frame = frames[i];
    while (end < frames.size() && frames[end].node == frame.node &&
           frames[end].count == frame.count)
      ++end;
    if (end - i > 1) {
      std::vector<State> belows;
      for (size_t j = i; j < end; ++j) belows.push_back(frames[j].below);
      frame.below = unite(belows, depth + 1);
    }
    frames[kept++] = frame;
  }
  frames.resize(kept);

  const auto [entry, is_new] = ids_.try_emplace(std::move(frames), frames_.size());
  if (is_new) {
    frames_.push_back(&entry->first);
    expansions_.push_back(kUnknown);
    rows_.push_back(0);
    bytes_ += kEntryBytes + static_cast<int64_t>(entry->first.capacity() * sizeof(Frame));
  }
  return entry->second;
}

Matcher::State Matcher::unite(const std::vector<State>& states, int depth) {
  if (const auto known = unions_.find(states); known != unions_.end()) return known->second;
  budget_.spend(depth > kMaxUnionDepth ? kStepsPerCall : 32);
  Frames all;
  for (const State state : states) {
    budget_.spend(frames_[state]->size());
    all.insert(all.end(), frames_[state]->begin(), frames_[state]->end());
  }
  const State united = intern(std::move(all), depth);
  bytes_ += kEntryBytes + static_cast<int64_t>(states.size() * sizeof(State));
  return unions_[states] = united;
}

// The same stacks, with each top frame replaced by its parts until it is a byte or the bottom.
Matcher::State Matcher::expanded(State state) {
  if (expansions_[state] != kUnknown) return expansions_[state];
  Frames pending = *frames_[state], ready;
  std::unordered_set<Frame, Hash> seen;
  while (!pending.empty()) {
    budget_.spend(6);
    const Frame frame = pending.back();
    pending.pop_back();
    if (frame.node == kBottom || grammar_.nodes[frame.node].kind == Node::kByte) {
      ready.push_back(frame);
      continue;
    }
    if (!seen.insert(frame).second) continue;
    const Node& node = grammar_.nodes[frame.node];
    if (node.kind == Node::kChoice) {
      for (const NodeId option : node.options)
        pending.push_back({option, frame.count, frame.below});
    } else if (node.kind == Node::kSequence && frame.count <= node.limit) {
      const int32_t count = frame.count < node.cap ? frame.count + 1 : node.cap;
      pending.push_back({node.first, 0, intern({{node.next, count, frame.below}})});
    } else if (node.kind == Node::kEmpty && frame.count >= node.limit) {
      pending.insert(pending.end(), frames_[frame.below]->begin(), frames_[frame.below]->end());
    }
  }
  const State result = intern(std::move(ready));
  return expansions_[state] = result;
}

Matcher::State Matcher::add_transition(State state, uint8_t byte) {
  const Frames& tops = *frames_[expanded(state)];
  budget_.spend(1 + tops.size() / 4);
  Frames moved;
  for (const Frame& top : tops) {
    if (top.node == kBottom) continue;
    const Node& node = grammar_.nodes[top.node];
    if (!grammar_.byte_sets[node.first][byte]) continue;
    if (node.next != GrammarBuilder::kEmpty) {
      moved.push_back({node.next, 0, top.below});
    } else {
      budget_.spend(frames_[top.below]->size());
      moved.insert(moved.end(), frames_[top.below]->begin(), frames_[top.below]->end());
    }
  }
  const State result = moved.empty() ? kDead : intern(std::move(moved));
  if (rows_[state] == 0) {
    budget_.spend(class_count_);
    rows_[state] = transitions_.size();
    transitions_.resize(transitions_.size() + class_count_, kUnknown);
    bytes_ += static_cast<int64_t>(class_count_ * sizeof(State));
  }
  return transitions_[rows_[state] + classes_[byte]] = result;
}

Matcher::State Matcher::after(State state, std::string_view bytes) {
  budget_ = Budget(kStepsPerCall);
  for (const char byte : bytes) state = next(state, byte);
  return state;
}

bool Matcher::is_complete(State state) {
  budget_ = Budget(kStepsPerCall);
  const Frames& tops = *frames_[expanded(state)];
  return !tops.empty() && tops[0].node == kBottom;
}

// The n for which any n plain characters may follow, and no more than n, if there is one. It is
// kMaxPlainChars if that many may.
std::optional<int> Matcher::plain_room(State state) {
  constexpr size_t kMaxStates = 64;  // Past this many, a walk of the trie costs no more.
  std::vector<State> layer = {state}, reached, from, to;
  for (int chars = 0; chars < Vocabulary::kMaxPlainChars; ++chars) {
    bool has_dead = false;
    reached.clear();
    for (const std::vector<std::string>& alternative : plain_chars_) {
      from = layer;
      for (const std::string& bytes : alternative) {
        to.clear();
        for (const State source : from) {
          for (const char byte : bytes) {
            const State target = next(source, byte);
            has_dead |= target == kDead;
            if (target != kDead && (to.empty() || to.back() != target)) to.push_back(target);
          }
        }
        if (has_dead && !to.empty()) return {};
        sort_unique(to);
        from.swap(to);
      }
      reached.insert(reached.end(), from.begin(), from.end());
    }
    if (has_dead) return reached.empty() ? std::optional(chars) : std::nullopt;
    sort_unique(reached);
    if (reached.size() > kMaxStates) return {};
    if (reached == layer) break;
    layer.swap(reached);
  }
  return Vocabulary::kMaxPlainChars;
}

void Matcher::walk(const TokenTrie& trie, State state, std::span<uint32_t> mask) {
  std::array<State, Vocabulary::kMaxTokenBytes + 1> path;  // [depths]
  path[0] = state;
  for (size_t i = 0; i < trie.entries.size();) {
    const TokenTrie::Entry& entry = trie.entries[i];
    const State reached = next(path[entry.depth], entry.byte);
    if (reached == kDead) {
      i = entry.end;
      continue;
    }
    path[entry.depth + 1] = reached;
    if (entry.token >= 0) mask[entry.token / 32] |= 1U << (entry.token % 32);
    ++i;
  }
}

Matcher::Mask Matcher::make_mask(State state) {
  budget_ = Budget(kStepsPerCall);
  const std::optional<int> room = plain_room(state);
  std::vector<uint32_t> bits(vocabulary_.mask_words());
  if (!room) walk(vocabulary_.plain_tokens(), state, bits);
  walk(vocabulary_.other_tokens(), state, bits);
  Mask mask{room.value_or(0)};
  for (uint32_t i = 0; i < bits.size(); ++i) {
    if (bits[i] != 0) mask.words.emplace_back(i, bits[i]);
  }
  bytes_ += kEntryBytes + static_cast<int64_t>(mask.words.capacity() * sizeof(mask.words[0]));
  return mask;
}

void Matcher::allow(State state, std::span<uint32_t> mask) {
  auto known = masks_.find(state);
  if (known == masks_.end()) known = masks_.emplace(state, make_mask(state)).first;
  const Mask& own = known->second;
  // A model may have more rows than its tokenizer has tokens, or fewer.
  const size_t words = std::min(mask.size(), vocabulary_.mask_words());
  if (own.plain_chars > 0)
    std::copy_n(vocabulary_.plain_mask(own.plain_chars).begin(), words, mask.begin());
  for (const auto& [index, bits] : own.words) {
    if (index < words) mask[index] |= bits;
  }
}

Matcher::State Matcher::adopt(const Matcher& other, State state) {
  budget_ = Budget(kStepsPerCall);
  // A state is made after all those below it, so they are copied in the order of their ids.
  std::map<State, State> copies = {{state, kDead}};
  for (auto entry = copies.end(); entry != copies.begin();) {
    for (const Frame& frame : *other.frames_[(--entry)->first]) copies.try_emplace(frame.below);
  }
  for (auto& [original, copy] : copies) {
    Frames frames = *other.frames_[original];
    for (Frame& frame : frames) frame.below = copies.at(frame.below);
    copy = intern(std::move(frames));
  }
  return copies.at(state);
}

}  // namespace weft::grammar
