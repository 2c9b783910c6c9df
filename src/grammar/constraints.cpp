#include "grammar/constraints.h"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "grammar/matcher.h"
#include "grammar/reply_grammar.h"

namespace weft {
namespace {

using grammar::Matcher;
using grammar::Vocabulary;

constexpr int64_t kMaxSchemaBytes = 2 * kMiB;

// The memory of one model's grammars and matchers, whether the cache or a request holds them.
struct MemoryUse {
  explicit MemoryUse(int64_t most) : limit(most) {}

  const int64_t limit;
  std::atomic<int64_t> bytes = 0;
};

// Counts some bytes in a MemoryUse while it lives.
class MemoryCharge {
 public:
  explicit MemoryCharge(std::shared_ptr<MemoryUse> use) : use_(std::move(use)) {}
  MemoryCharge(const MemoryCharge&) = delete;
  MemoryCharge& operator=(const MemoryCharge&) = delete;
  ~MemoryCharge() { set(0); }

  void set(int64_t bytes) { use_->bytes += bytes - std::exchange(bytes_, bytes); }

 private:
  std::shared_ptr<MemoryUse> use_;
  int64_t bytes_ = 0;
};

struct ChargedMatcher : Matcher {
  ChargedMatcher(const grammar::Grammar& grammar, const Vocabulary& vocabulary,
                 std::shared_ptr<MemoryUse> use)
      : Matcher(grammar, vocabulary), charge(std::move(use)) {}

  MemoryCharge charge;
};

// A grammar, and the matcher that its requests share.
struct SharedGrammar {
  SharedGrammar(std::string its_key, grammar::Grammar its_grammar,
                std::shared_ptr<const Vocabulary> its_vocabulary, std::shared_ptr<MemoryUse> use)
      : key(std::move(its_key)),
        grammar(std::move(its_grammar)),
        vocabulary(std::move(its_vocabulary)),
        memory(std::move(use)),
        charge(memory),
        matcher(std::make_shared<ChargedMatcher>(grammar, *vocabulary, memory)) {
    charge.set(grammar.bytes() + std::ssize(key));
  }

  // A matcher can't forget a part of what it holds, so a new one takes over from one that is large.
  void renew_if_large() {
    const int64_t share = memory->limit / (memory->bytes > memory->limit ? 128 : 4);
    if (matcher->bytes() > share)
      matcher = std::make_shared<ChargedMatcher>(grammar, *vocabulary, memory);
  }

  const std::string key;
  const grammar::Grammar grammar;
  const std::shared_ptr<const Vocabulary> vocabulary;
  const std::shared_ptr<MemoryUse> memory;
  MemoryCharge charge;
  std::mutex mutex;  // For every matcher of this grammar.
  std::shared_ptr<ChargedMatcher> matcher;
};

class GrammarConstraint final : public Constraint {
 public:
  GrammarConstraint(std::shared_ptr<SharedGrammar> shared, Tokens end_tokens)
      : shared_(std::move(shared)), end_tokens_(std::move(end_tokens)) {}

  bool allow(std::span<uint32_t> mask) override {
    with_matcher([&] {
      const bool is_complete = matcher_->is_complete(state_);
      matcher_->allow(state_, mask);
      for (const int32_t id : end_tokens_) {
        if (id < 0 || id / 32 >= std::ssize(mask)) continue;
        const uint32_t bit = 1U << (id % 32);
        mask[id / 32] = is_complete ? mask[id / 32] | bit : mask[id / 32] & ~bit;
      }
    });
    return true;
  }

  void accept(int32_t token) override {
    if (std::ranges::count(end_tokens_, token) > 0) return;
    with_matcher([&] { state_ = matcher_->after(state_, shared_->vocabulary->bytes(token)); });
  }

 private:
  template <class Work>
  void with_matcher(const Work& work) {
    const std::scoped_lock lock(shared_->mutex);
    shared_->renew_if_large();
    const std::shared_ptr<ChargedMatcher> last = std::exchange(matcher_, shared_->matcher);
    try {
      if (last != matcher_) state_ = last ? matcher_->adopt(*last, state_) : matcher_->start();
      work();
    } catch (const InputError&) {
      // One token has taken too long. No token is allowed now, which fails this request alone.
      state_ = Matcher::kDead;
    }
    matcher_->charge.set(matcher_->bytes());
  }

  std::shared_ptr<SharedGrammar> shared_;
  Tokens end_tokens_;
  std::shared_ptr<ChargedMatcher> matcher_;  // The one that `state_` belongs to.
  Matcher::State state_ = Matcher::kDead;
};

// All that a reply's grammar depends on.
std::string grammar_key(const ReplyRules& rules, const ReplyFormat& format) {
  const auto text_of = [](const std::shared_ptr<const Json>& json, std::string_view name) {
    std::string text = json ? to_json_line(*json) : "";
    if (std::ssize(text) > kMaxSchemaBytes) {
      refuse("{}: {} bytes of JSON are too many to enforce. The limit is {}.", name, text.size(),
             kMaxSchemaBytes);
    }
    return text;
  };
  std::string key = fmt::format(
      "{}\n{}\n{} {} {} {} {} {}", text_of(rules.schema, rules.schema_name),
      text_of(format.tools, "the tools"), to_json_line(rules.tool), static_cast<int>(rules.calls),
      rules.parallel_calls, static_cast<const void*>(format.reasoning), format.starts_in_reasoning,
      format.may_reason);
  for (const void* calls : format.calls) key += fmt::format(" {}", calls);
  return key;
}

}  // namespace

struct Constraints::State {
  State(Tokenizer its_tokenizer, int64_t memory_limit)
      : tokenizer(std::move(its_tokenizer)), memory(std::make_shared<MemoryUse>(memory_limit)) {}

  // Returns the grammar with this key. If there is none, it keeps and returns `made`.
  std::shared_ptr<SharedGrammar> find(const std::string& key,
                                      const std::shared_ptr<SharedGrammar>& made) {
    constexpr size_t kMaxGrammars = 256;
    const std::scoped_lock lock(mutex);
    const auto found = std::ranges::find(recent, key, &SharedGrammar::key);
    if (found != recent.end()) {
      recent.splice(recent.begin(), recent, found);
    } else if (made) {
      recent.push_front(made);
    } else {
      return nullptr;
    }
    // The other half of the memory is left for matchers to grow in.
    while (recent.size() > kMaxGrammars || (recent.size() > 1 && memory->bytes > memory->limit / 2))
      recent.pop_back();
    return recent.front();
  }

  const Tokenizer tokenizer;
  const std::shared_ptr<MemoryUse> memory;
  std::once_flag has_vocabulary;
  std::shared_ptr<const Vocabulary> vocabulary;
  std::mutex mutex;
  std::list<std::shared_ptr<SharedGrammar>> recent;  // The last used is first.
};

Constraints::Constraints(const Tokenizer& tokenizer, int64_t memory_limit)
    : state_(std::make_unique<State>(tokenizer, memory_limit)) {}

Constraints::~Constraints() = default;

Constraints::Maker Constraints::maker(const ReplyRules& rules, const ReplyFormat& format,
                                      const Tokens& end_tokens) const {
  if (!grammar::restricts(rules, format)) return [] { return nullptr; };
  State& state = *state_;
  const std::string key = grammar_key(rules, format);
  std::shared_ptr<SharedGrammar> shared = state.find(key, nullptr);
  if (!shared) {
    std::call_once(state.has_vocabulary,
                   [&] { state.vocabulary = std::make_shared<Vocabulary>(state.tokenizer); });
    shared = state.find(key, std::make_shared<SharedGrammar>(
                                 key, grammar::reply_grammar(rules, format, *state.vocabulary),
                                 state.vocabulary, state.memory));
  }
  return [shared, end_tokens] { return std::make_shared<GrammarConstraint>(shared, end_tokens); };
}

}  // namespace weft
