#include "infer/engine.h"

#include "core/error.h"
#include "infer/runner.h"
#include "infer/sampler.h"
#include "infer/scheduler.h"

namespace weft {

using namespace infer;

namespace {

// Scoring a prompt samples every position, and would go slowly with fewer rows than this.
constexpr int64_t kLeastSampledRows = 32;

}  // namespace

struct Engine::State {
  State(Model& model, const EngineSettings& chosen)
      : decoder(model.decoder),
        settings(chosen),
        memory(model.weights.token_rows(0, 0)),
        cache(decoder, memory, settings),
        sampler(memory, std::max(settings.sequences, kLeastSampledRows), decoder.config().vocab,
                VocabularyShard(decoder.config().vocab, {}).padded),
        runner(model, cache, settings, sampler.logits()),
        scheduler(cache, settings, sampler.logits().rows) {}

  std::optional<Finish> report(Sequence& sequence, Token token);
  void finish(Id id, Finish why);

  const Decoder& decoder;
  const EngineSettings settings;
  const Rows memory;
  PagedCache cache;
  Sampler sampler;
  Runner runner;
  Scheduler scheduler;
  Id last_id = 0;
  Counts counts;
};

// Returns why the sequence ends with this token, if it does.
std::optional<Finish> Engine::State::report(Sequence& sequence, Token token) {
  if (token.id < 0) return Finish::kFailed;
  const Request& request = sequence.request;
  if (!token.is_prompt) {
    ++counts.sampled_tokens;
    sequence.tokens.push_back(token.id);
    sequence.penalties.add_to_reply(token.id, request.sampling);
    if (request.constraint) request.constraint->accept(token.id);
    token.is_end = std::ranges::count(request.end_tokens, token.id) > 0;
  }
  const bool goes_on = !request.on_token || request.on_token(token);
  if (token.is_end) return Finish::kEnd;
  if (!goes_on) return Finish::kStop;
  if (++sequence.next == sequence.end) return Finish::kLength;

  // Past a certain length, LongRoPE turns every token by other angles.
  const int64_t row = decoder.config().first_angle_row(std::ssize(sequence.tokens));
  if (std::exchange(sequence.first_angle_row, row) != row) scheduler.restart(sequence);
  return std::nullopt;
}

void Engine::State::finish(Id id, Finish why) {
  const std::optional<Sequence> sequence = scheduler.remove(id);
  if (sequence && sequence->request.on_finish)
    sequence->request.on_finish(why, sequence->reused.value_or(0));
}

Engine::Engine(Model& model, const EngineSettings& settings)
    : state_(std::make_unique<State>(model, settings)) {}

Engine::~Engine() = default;

const EngineSettings& Engine::settings() const { return state_->settings; }

void Engine::check(const Request& request) const {
  const int64_t vocab = state_->decoder.config().vocab;
  if (request.prompt.empty()) refuse("the prompt has no tokens.");
  if (std::ssize(request.prompt) > settings().context) {
    refuse("the prompt has {} tokens, and there are positions for {}. Shorten it.",
           request.prompt.size(), settings().context);
  }
  const auto require_known = [&](int32_t id) {
    if (id >= 0 && id < vocab) return;
    refuse(
        "token {} is past the model's vocabulary of {}. Check the id, and that the tokenizer "
        "belongs to this config.json.",
        id, vocab);
  };
  std::ranges::for_each(request.prompt, require_known);
  for (const auto& entry : request.sampling.logit_bias) require_known(entry.first);
  if (request.scoring && request.scoring->alternatives > Scoring::kMostAlternatives)
    refuse("a token can come with at most {} alternatives.", Scoring::kMostAlternatives);
  if (request.adapter >= state_->decoder.lora().stacked)
    fail("the model has no adapter {}", request.adapter);
}

Engine::Id Engine::submit(Request request) {
  check(request);
  const int64_t length = std::ssize(request.prompt);
  Sequence sequence;
  sequence.id = ++state_->last_id;
  sequence.tokens = request.prompt;
  sequence.adapter = request.adapter;
  sequence.first_angle_row = state_->decoder.config().first_angle_row(length);
  sequence.penalties = Penalties(request.sampling, request.prompt);
  sequence.next = request.scoring && request.scoring->of_prompt ? 1 : length;
  // The last token needs no place in the cache.
  sequence.end =
      length + std::clamp<int64_t>(request.max_tokens, 0, settings().context + 1 - length);
  sequence.request = std::move(request);
  const bool wants_nothing = sequence.next == sequence.end;
  state_->scheduler.add(std::move(sequence));
  if (wants_nothing) state_->finish(state_->last_id, Finish::kLength);
  return state_->last_id;
}

void Engine::cancel(Id id) { state_->finish(id, Finish::kCancelled); }

bool Engine::is_idle() const {
  return state_->scheduler.running().empty() && state_->scheduler.waiting().empty();
}

void Engine::step() {
  if (is_idle()) return;
  State& state = *state_;
  const std::vector<Sequence*> batch = state.scheduler.schedule();
  state.runner.run(batch);
  std::vector<Sampler::Row> rows;
  for (Sequence* sequence : batch) {
    state.counts.computed_tokens += sequence->chunk;
    state.scheduler.advance(*sequence);
    for (int64_t position = sequence->next; position <= sequence->computed; ++position)
      rows.push_back({sequence, position});
  }
  ++state.counts.steps;
  if (rows.empty()) return;

  std::vector<Token> tokens = state.sampler.sample(rows);
  std::vector<std::pair<Id, Finish>> ended;
  for (size_t r = 0; r < rows.size(); ++r) {
    Sequence& sequence = *rows[r].sequence;
    if (!ended.empty() && ended.back().first == sequence.id) continue;
    if (const auto why = state.report(sequence, std::move(tokens[r])))
      ended.emplace_back(sequence.id, *why);
  }
  for (const auto& [id, why] : ended) state.finish(id, why);
}

Engine::Counts Engine::counts() const {
  const Scheduler& scheduler = state_->scheduler;
  std::vector<const Context*> running;
  for (const Sequence& sequence : scheduler.running()) running.push_back(&sequence);
  Counts counts = state_->counts;
  counts.running = std::ssize(running);
  counts.waiting = std::ssize(scheduler.waiting());
  counts.cache_use = state_->cache.use_by(running);
  counts.reused_tokens = scheduler.counts().reused_tokens;
  counts.preemptions = scheduler.counts().preemptions;
  return counts;
}

}  // namespace weft
