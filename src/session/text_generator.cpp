#include "session/text_generator.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "pretrained/adapter_stack.h"
#include "text/conversation.h"

namespace weft {

TextGenerator::TextGenerator(JobConfig config, LogSink sink,
                             const std::vector<std::string>& adapters)
    : log_{std::move(sink)},
      log_scope_(std::in_place, log_),
      config_(std::move(config)),
      files_(open_model(config_.model)),
      adapters_(open_adapters(adapters, files_)),
      prompters_{Prompter(config_, files_)},
      worker_(config_, nullptr) {
  for (int32_t i = 0; i < std::ssize(adapters_); ++i) {
    if (adapters_[i].quantize != Quantize::kNone && !config_.model.quantize) {
      refuse(
          "{0} was trained on its base in {1}, and all adapters share one base. Add --quantize {1} "
          "to round it so, or --quantize none to leave it unrounded.",
          adapters[i], name_of(adapters_[i].quantize));
    }
    prompters_.emplace_back(config_, adapters_[i], i);
  }
  log_scope_.reset();
}

TextGenerator::~TextGenerator() { log_scope_.emplace(log_); }

Engine& TextGenerator::load(int64_t context, int64_t sequences, int64_t least_context) {
  return load({{context, sequences}, least_context}, /*touches_memory=*/false);
}

// Kept prefixes fill any cache in the end. So on the host, which has other programs to run, a
// server takes a modest one, and touches all of it now: its memory then doesn't grow.
Engine& TextGenerator::load_to_serve(std::optional<int64_t> context) {
  constexpr int64_t kLeastContext = 1024;
  const bool on_host = worker_.device().uses_host_memory;
  EngineWish wish{{context.value_or(INT32_MAX), on_host ? 64 : 256}};
  if (!context)
    wish.least_context = std::min(kLeastContext, config_.engine.cache_tokens.value_or(INT32_MAX));
  if (on_host) wish.most_spare_bytes = kGiB;
  return load(wish, on_host);
}

Engine& TextGenerator::load_for_calls(std::optional<int64_t> context) {
  constexpr int64_t kUsualContext = 8192, kLeastContext = 1024;
  return load(
      {.settings = {context.value_or(kUsualContext), 64},
       .least_context =
           context ? 0 : std::min(kLeastContext, config_.engine.cache_tokens.value_or(INT32_MAX)),
       .most_spare_bytes = 2 * kGiB},
      /*touches_memory=*/false);
}

Engine& TextGenerator::load(EngineWish wish, bool touches_memory) {
  const LogScope log_scope(log_);
  engine_.reset();
  model_.reset();
  const Lora lora = adapters_.empty() ? files_.lora : stacked_lora(adapters_);
  EngineSettings& settings = wish.settings;
  settings.context = std::min(settings.context, files_.config.positions());
  settings.sequences = config_.engine.sequences.value_or(settings.sequences);
  settings.cache_tokens = config_.engine.cache_tokens.value_or(0);
  const EnginePlan plan =
      plan_engine(worker_.device(), files_.config, lora, worker_.precision(), wish);
  model_ = std::make_unique<Model>(worker_.backend(), Groups::alone(), files_.config, lora,
                                   Model::Options{worker_.precision(), false, plan.arena_bytes});
  if (touches_memory) {
    const int64_t values = plan.arena_bytes / size_of(DType::kF32);
    worker_.backend().run(ops::Fill{
        .out = Tensor::over(model_->arena.take(plan.arena_bytes), DType::kF32, 1, values)});
  }
  RegionSource weights = stored_weights(config_.model, files_);
  if (!adapters_.empty()) weights.add_all(stacked_weights(adapters_, lora));
  load_weights(*model_, weights, config_.model);
  return engine_.emplace(*model_, plan.settings);
}

// Encodes a prompt, and loads an engine that has room for it.
Prompt TextGenerator::prepare(const std::string& prompt, int64_t sequences) {
  const DataOptions& form = config_.data;
  const bool is_turn = form.chat || !form.system.empty();
  if (!is_turn && (form.chat_template || !form.template_arguments.empty()))
    refuse("without --chat, the prompt goes through no chat template. Add --chat.");
  Json messages = Json::array();
  if (!form.system.empty()) messages.push_back({{"role", "system"}, {"content", form.system}});
  messages.push_back({{"role", "user"}, {"content", prompt}});
  Prompt tokens = is_turn ? prompter().turn({.messages = messages}) : prompter().plain(prompt);
  require_positions_for(tokens);
  const int64_t context =
      std::min(std::ssize(tokens.ids) + config_.generation.max_tokens, files_.config.positions());
  if (!engine_ || engine_->settings().context < context) load(context, sequences);
  return tokens;
}

Reply TextGenerator::complete(const std::string& prompt, const Prompter::OnText& on_text) {
  const LogScope log_scope(log_);
  return generate(prepare(prompt, 1), on_text);
}

std::vector<Reply> TextGenerator::complete_each(const std::string& prompt) {
  constexpr int64_t kMostAtOnce = 64;
  const LogScope log_scope(log_);
  std::vector<Reply> replies(config_.generation.samples.value_or(1));
  const Prompt tokens = prepare(prompt, std::min(std::ssize(replies), kMostAtOnce));
  if (!engine_) fail("the model is not loaded.");
  Engine& engine = *engine_;
  for (size_t i = 0; i < replies.size(); ++i)
    engine.submit(prompter().request(tokens, i, keep_in(replies[i])));
  while (!engine.is_idle()) engine.step();
  return replies;
}

void TextGenerator::begin_chat(int64_t context) {
  const LogScope log_scope(log_);
  prompter().chat_template();
  load(context, 1);
}

Reply TextGenerator::reply_to(Json messages, const Prompter::OnText& on_text,
                              const std::function<bool()>& should_stop) {
  const LogScope log_scope(log_);
  if (!engine_) fail("begin_chat() must come before reply_to().");
  const int64_t context = engine_->settings().context;
  const int64_t room = context - std::min(config_.generation.max_tokens, context / 2);
  const int64_t first = messages.at(0).at("role") == "system" ? 1 : 0;
  Prompt prompt = prompter().turn({.messages = messages});
  while (std::ssize(prompt.ids) > room && std::ssize(messages) > first + 2) {
    note_once("the conversation has outgrown --seq, so its oldest turns are left out");
    messages.erase(messages.begin() + first, messages.begin() + first + 2);
    prompt = prompter().turn({.messages = messages});
  }
  require_positions_for(prompt);
  if (std::ssize(prompt.ids) > context) {
    refuse("the prompt has {} tokens, and there are positions for {}. Shorten it, or raise --seq.",
           prompt.ids.size(), context);
  }
  return generate(prompt, on_text, should_stop);
}

std::optional<uint64_t> TextGenerator::seed() const {
  return prompter().samples() ? std::optional(prompter().seed()) : std::nullopt;
}

void TextGenerator::require_positions_for(const Prompt& prompt) const {
  if (std::ssize(prompt.ids) <= files_.config.positions()) return;
  refuse("the prompt has {} tokens, and the model has positions for {}. Shorten it.",
         prompt.ids.size(), files_.config.positions());
}

std::function<void(Reply)> TextGenerator::keep_in(Reply& place) const {
  return [this, &place](Reply reply) {
    if (reply.finish == Finish::kFailed) fail("{}", prompter().failure());
    place = std::move(reply);
  };
}

Reply TextGenerator::generate(const Prompt& prompt, const Prompter::OnText& on_text,
                              const std::function<bool()>& should_stop) {
  if (!engine_) fail("the model is not loaded.");
  Engine& engine = *engine_;
  Reply reply;
  const Engine::Id id = engine.submit(prompter().request(prompt, 0, keep_in(reply), on_text));
  while (!engine.is_idle()) {
    engine.step();
    if (should_stop && should_stop()) engine.cancel(id);
  }
  if (reply.finish == Finish::kLength && std::ssize(reply.ids) < config_.generation.max_tokens) {
    // Streamed text leaves the terminal in the middle of a line.
    note("{}stopped: all {} positions are used", on_text ? "\n" : "", engine.settings().context);
  }
  return reply;
}

}  // namespace weft
