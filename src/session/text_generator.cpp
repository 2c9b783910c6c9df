#include "session/text_generator.h"

#include <nlohmann/json.hpp>
#include <random>

#include "cli/data_options.h"
#include "core/error.h"
#include "core/log.h"

namespace weft::cli {
namespace {

ops::Sampling sampling_of(const SpeakerOptions& o, const ModelFiles& files) {
  const double temperature = o.temperature.value_or(o.top_k > 0 || o.top_p < 1 ? 1 : 0);
  // Lower temperatures would overflow fp32, and choose as greedy does.
  ops::Sampling sampling{.temperature = temperature < 1e-6 ? 0 : static_cast<float>(temperature),
                         .top_k = o.top_k,
                         .top_p = static_cast<float>(o.top_p)};
  sampling.key = {o.model.seed ? static_cast<uint64_t>(*o.model.seed) : std::random_device()()};
  double penalty = o.repetition_penalty.value_or(1);
  if (!o.repetition_penalty && !files.generation_file.empty())
    penalty = Settings(files.generation_file).positive("repetition_penalty", 1);
  sampling.repetition_penalty = static_cast<float>(penalty);
  return sampling;
}

}  // namespace

void SpeakerOptions::declare(Options& options) {
  model.declare(options);
  device.declare(options);
  options.add("--max-tokens", max_tokens, "The most new tokens").within(0, 1 << 24);
  options.add("--temperature", temperature, "0 is greedy (the default; 1 with --top-k or --top-p)")
      .within(0, 1e6);
  options.add("--top-k", top_k, "Sample among this many likeliest tokens; 0 is all").within(0);
  options.add("--top-p", top_p, "Sample among the likeliest tokens that reach this probability")
      .within(0, 1);
  options
      .add("--repetition-penalty", repetition_penalty,
           "Above 1, tokens that the text already has become less likely (default: the model's)")
      .within(1e-3, 1e3);
  declare_template_options(options, chat.file, chat.arguments);
}

Speaker::Speaker(const SpeakerOptions& options)
    : options_(options),
      files_(options.model.open()),
      tokenizer_(Tokenizer::load(files_.tokenizer_folder)),
      ends_(files_.config.end_tokens),
      sampling_(sampling_of(options, files_)),
      backend_(options.device.open()) {
  if (tokenizer_.eos()) ends_.push_back(*tokenizer_.eos());
}

Json Speaker::with_seed(Json result) const {
  if (sampling_.temperature > 0) result["seed"] = sampling_.key.state;
  return result;
}

ChatTemplate Speaker::reply_in_turns() {
  auto chat = ChatTemplate::load(files_.tokenizer_folder, tokenizer_, options_.chat);
  for (const int32_t id : chat.end_of_turn_ids()) ends_.push_back(id);
  in_turns_ = true;
  return chat;
}

void Speaker::require_room_for(const Tokens& prompt) const {
  const int64_t positions = files_.config.positions();
  if (std::ssize(prompt) > positions) {
    refuse("the prompt has {} tokens, and the model has positions for {}. Shorten it.",
           prompt.size(), positions);
  }
  if (generator_ && std::ssize(prompt) > capacity()) {
    refuse("the prompt has {} tokens, and there are positions for {}. Shorten it, or raise --seq.",
           prompt.size(), capacity());
  }
}

void Speaker::load(int64_t tokens) {
  const ModelConfig& config = files_.config;
  const int64_t room = std::min(tokens, config.positions());
  generator_.emplace(*backend_, config, files_.lora,
                     GeneratorSettings{options_.device.dtype(*backend_), 1, room});
  options_.model.load_weights(files_, generator_->model().store());
}

Speaker::Reply Speaker::continue_from(const Tokens& prompt, bool stream) {
  require_room_for(prompt);
  const SpeakerOptions& o = options_;
  Reply reply{.stop = "length"};
  if (o.max_tokens == 0) return reply;
  StreamDecoder decoder(tokenizer_, prompt);
  const auto say = [&](std::string text) {
    if (in_turns_ && reply.text.empty()) text.erase(0, text.find_first_not_of(' '));
    reply.text += text;
    if (stream) write_output(text);
  };
  generator_->generate({prompt}, sampling_, [&](int64_t, int32_t id) {
    reply.ids.push_back(id);
    if (std::ranges::count(ends_, id) > 0) {
      reply.stop = "end";
      return false;
    }
    say(decoder.push(id));
    return std::ssize(reply.ids) < o.max_tokens;
  });
  say(decoder.finish());
  if (reply.stop == "length" && std::ssize(reply.ids) < o.max_tokens) {
    note("{}stopped: all {} positions are used", stream ? "\n" : "", capacity());
  }
  return reply;
}

}  // namespace weft::cli
