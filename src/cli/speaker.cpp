#include "cli/speaker.h"

#include "core/error.h"
#include "core/log.h"

namespace weft::cli {

void SpeakerOptions::declare(Options& options) {
  model.declare(options);
  device.declare(options);
  options.add("--max-tokens", max_tokens, "The most new tokens").within(0, 1 << 24);
  options.add("--temperature", temperature, "0 is greedy (the default; 1 with --top-k or --top-p)")
      .within(0, 1e6);
  options.add("--top-k", top_k, "Sample among this many likeliest tokens; 0 is all").within(0);
  options.add("--top-p", top_p, "Sample among the likeliest tokens that reach this probability")
      .within(0, 1);
}

Speaker::Speaker(const SpeakerOptions& options)
    : options_(options),
      files_(options.model.open()),
      tokenizer_(Tokenizer::load(files_.tokenizer_folder)),
      ends_(files_.config.end_tokens),
      backend_(options.device.open()) {
  if (tokenizer_.eos()) ends_.push_back(*tokenizer_.eos());
}

void Speaker::reply_in_turns(const Tokens& ends) {
  ends_.insert(ends_.end(), ends.begin(), ends.end());
  in_turns_ = true;
}

void Speaker::load(int64_t tokens) {
  const ModelConfig& config = files_.config;
  const int64_t room = config.learned_positions() ? std::min(tokens, config.max_positions) : tokens;
  generator_.emplace(*backend_, config, files_.lora,
                     GeneratorSettings{options_.device.dtype(*backend_), 1, room});
  options_.model.load_weights(files_, generator_->model().store());
}

Speaker::Reply Speaker::continue_from(const Tokens& prompt, bool stream) {
  if (std::ssize(prompt) > capacity()) {
    refuse("the prompt has {} tokens, and there are positions for {}. Shorten it.", prompt.size(),
           capacity());
  }
  const SpeakerOptions& o = options_;
  const double temperature = o.temperature.value_or(o.top_k > 0 || o.top_p < 1 ? 1 : 0);
  // Lower temperatures would overflow fp32, and choose as greedy does.
  const ops::Sampling sampling{temperature < 1e-6 ? 0 : static_cast<float>(temperature),
                               o.top_k,
                               static_cast<float>(o.top_p),
                               {static_cast<uint64_t>(o.model.seed)}};
  Reply reply{.stop = "length"};
  if (o.max_tokens == 0) return reply;
  StreamDecoder decoder(tokenizer_, prompt);
  const auto say = [&](std::string text) {
    if (in_turns_ && reply.text.empty()) text.erase(0, text.find_first_not_of(' '));
    reply.text += text;
    if (stream) write_output(text);
  };
  generator_->generate({prompt}, sampling, [&](int64_t, int32_t id) {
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
