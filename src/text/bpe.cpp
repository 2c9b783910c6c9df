#include "text/bpe.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/random.h"
#include "text/utf8.h"

namespace weft {
namespace {

constexpr size_t kMaxWordBytes = size_t{256} << 20;

uint64_t pair_of(int32_t left, int32_t right) {
  return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
}

size_t junction_of(char left, char right) {
  return static_cast<uint8_t>(left) << 8 | static_cast<uint8_t>(right);
}

// One cache line that remembers a short word. Most words of a text have been seen before.
struct alignas(64) CachedWord {
  using Key = std::array<uint64_t, 3>;  // The word, zeros, and its size in the last byte.
  static constexpr size_t kMaxBytes = sizeof(Key) - 1;

  Key key{};
  uint32_t serial = 0;
  uint32_t count = 0;
  std::array<Bpe::Token, 4> tokens{};

  static Key key_of(std::string_view word) {
    Key result{};
    std::memcpy(result.data(), word.data(), word.size());
    reinterpret_cast<char*>(result.data())[kMaxBytes] = static_cast<char>(word.size());
    return result;
  }
  // A thread's cache grows with use, since a server has hundreds of threads that encode little.
  static CachedWord& slot_for(const Key& wanted) {
    constexpr size_t kMostWords = 1 << 15;
    thread_local std::vector<CachedWord> cache(1 << 8);
    thread_local size_t uses = 0;
    if (cache.size() < kMostWords && ++uses > 16 * cache.size()) cache.resize(2 * cache.size());
    return cache[RandomKey::mix(wanted[0] + 31 * wanted[1] + 961 * wanted[2]) & (cache.size() - 1)];
  }
};

}  // namespace

Bpe::Bpe(TokenTable vocabulary, std::span<const Pair> merges, BpeOptions options)
    : vocabulary_(std::move(vocabulary)),
      options_(options),
      merges_(std::bit_ceil(2 * merges.size() + 1)) {
  static std::atomic<uint32_t> instances;
  serial_ = ++instances;
  for (int byte = 0; byte < 256; ++byte) {
    const std::string unit(1, static_cast<char>(byte));
    single_byte_ids_[byte] = vocabulary_.id_of(options_.byte_level ? spell_bytes(unit) : unit);
    if (options_.byte_fallback) fallback_ids_[byte] = vocabulary_.id_of(fallback_token(unit[0]));
  }
  uint32_t rank = 0;
  for (const auto& [left, right] : merges) {
    const auto id = [&, pair = Pair(left, right)](std::string_view token) {
      if (const auto found = vocabulary_.id_of(token); found && !token.empty()) return *found;
      refuse(R"(merge {} ("{}" and "{}") needs "{}", which is not in the vocabulary)", rank + 1,
             pair.first, pair.second, token);
    };
    const uint64_t pair = pair_of(id(left), id(right));
    merges_[slot_of(pair)] = {pair, rank, id(std::string(left).append(right))};
    junctions_.set(junction_of(left.back(), right.front()));
    ++rank;
  }
}

std::vector<Bpe::Pair> Bpe::merges() const {
  std::vector<Merge> used = merges_;
  std::erase_if(used, [](const Merge& slot) { return slot.pair == Merge().pair; });
  std::ranges::sort(used, {}, &Merge::rank);
  std::vector<Pair> pairs;
  pairs.reserve(used.size());
  for (const Merge& merge : used) {
    pairs.emplace_back(vocabulary_.token(static_cast<int32_t>(merge.pair >> 32)),
                       vocabulary_.token(static_cast<int32_t>(merge.pair)));
  }
  return pairs;
}

size_t Bpe::slot_of(uint64_t pair) const {
  const size_t mask = merges_.size() - 1;
  size_t slot = RandomKey::mix(pair) & mask;
  while (merges_[slot].pair != pair && merges_[slot].pair != Merge().pair) slot = (slot + 1) & mask;
  return slot;
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const Merge& found = merges_[slot_of(pair_of(left, right))];
  return found.pair == Merge().pair ? nullptr : &found;
}

std::optional<int32_t> Bpe::id_of_unit(std::string_view unit) const {
  return unit.size() == 1 ? single_byte_ids_[static_cast<uint8_t>(unit[0])]
                          : vocabulary_.id_of(unit);
}

// One token for each byte or character.
void Bpe::start(std::string_view word, std::vector<Token>& tokens) const {
  const auto fallback_id = [&](char byte) { return fallback_ids_[static_cast<uint8_t>(byte)]; };
  tokens.clear();
  bool after_unknown = false;
  for (uint32_t at = 0, end = 0; at < word.size(); at = end) {
    end = options_.byte_level ? at + 1 : utf8::next(word, at);
    if (const auto id = id_of_unit(word.substr(at, end - at))) {
      tokens.push_back({*id, end});
    } else if (std::all_of(&word[at], word.data() + end, fallback_id)) {
      for (uint32_t i = at; i < end; ++i) tokens.push_back({*fallback_id(word[i]), i + 1});
    } else if (options_.unknown) {
      if (after_unknown && options_.fuse_unknown) tokens.pop_back();
      tokens.push_back({*options_.unknown, end});
      after_unknown = true;
      continue;
    }
    after_unknown = false;
  }
}

// Applies the merge of least rank, leftmost first, until none is left. The tokens form a linked
// list, and a heap holds the candidates; one that has gone stale is dropped when it comes up.
void Bpe::merge(std::vector<Token>& tokens) const {
  struct Links {
    int32_t previous;
    int32_t next;
  };
  struct Candidate {
    uint32_t rank;
    int32_t left;
    int32_t id;
    bool operator<(const Candidate& other) const {
      return rank != other.rank ? rank > other.rank : left > other.left;
    }
  };
  constexpr int32_t kGone = -1;
  thread_local std::vector<Links> links;
  thread_local std::vector<Candidate> heap;
  const auto count = static_cast<int32_t>(tokens.size());
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || tokens[left].id == kGone || links[left].next == count) return nullptr;
    return find_merge(tokens[left].id, tokens[links[left].next].id);
  };
  const auto propose = [&](int32_t left) {
    if (const Merge* found = merge_at(left)) {
      heap.push_back({found->rank, left, found->id});
      std::push_heap(heap.begin(), heap.end());
    }
  };

  links.resize(count);
  heap.clear();
  for (int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};
  for (int32_t i = 0; i < count; ++i) propose(i);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end());
    const auto [rank, left, id] = heap.back();
    heap.pop_back();
    const Merge* current = merge_at(left);
    if (current == nullptr || current->id != id) continue;
    const int32_t right = links[left].next;
    tokens[left] = {id, tokens[right].end};
    tokens[right].id = kGone;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }
  std::erase_if(tokens, [](Token token) { return token.id == kGone; });
}

void Bpe::append_part(std::string_view word, size_t begin, size_t end,
                      std::vector<Token>& out) const {
  const std::string_view part = word.substr(begin, end - begin);
  const auto append = [&](std::span<const Token> tokens) {
    for (const Token token : tokens) out.push_back({token.id, token.end + uint32_t(begin)});
  };
  const bool is_short = part.size() <= CachedWord::kMaxBytes;
  const auto key = CachedWord::key_of(is_short ? part : "");
  CachedWord& cached = CachedWord::slot_for(key);
  if (cached.serial == serial_ && cached.key == key) {
    return append(std::span(cached.tokens).first(cached.count));
  }

  thread_local std::vector<Token> tokens;
  const auto whole = !options_.ignore_merges ? std::nullopt
                     : options_.byte_level   ? vocabulary_.id_of(spell_bytes(part))
                                             : vocabulary_.id_of(part);
  if (whole) {
    tokens.assign(1, {*whole, static_cast<uint32_t>(part.size())});
  } else {
    start(part, tokens);
    merge(tokens);
  }
  append(tokens);
  if (is_short && tokens.size() <= cached.tokens.size()) {
    cached = {.key = key, .serial = serial_, .count = static_cast<uint32_t>(tokens.size())};
    std::ranges::copy(tokens, cached.tokens.begin());
  }
}

bool Bpe::separates(std::string_view word, size_t at) const {
  if (options_.byte_level || options_.ignore_merges || utf8::is_continuation(word[at]) ||
      junctions_[junction_of(word[at - 1], word[at])]) {
    return false;
  }
  const size_t before = utf8::previous(word, at);
  return id_of_unit(word.substr(before, at - before)) &&
         id_of_unit(word.substr(at, utf8::next(word, at) - at));
}

std::span<const Bpe::Token> Bpe::encode(std::string_view word) const {
  if (word.size() > kMaxWordBytes) {
    refuse("the text has {} bytes without a break between words, and the limit is {}.", word.size(),
           kMaxWordBytes);
  }
  thread_local std::vector<Token> tokens;
  tokens.clear();
  // SentencePiece's one word is a whole text, so it is worth cutting into parts that recur.
  size_t begin = 0;
  for (size_t at = 1; !options_.byte_level && at < word.size(); ++at) {
    if (separates(word, at)) append_part(word, std::exchange(begin, at), at, tokens);
  }
  append_part(word, begin, word.size(), tokens);
  return tokens;
}

}  // namespace weft
