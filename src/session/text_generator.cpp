#include "session/text_generator.h"

#include <nlohmann/json.hpp>
#include <random>

#include "core/error.h"
#include "text/conversation.h"

namespace weft {
namespace {

ops::Sampling sampling_of(const JobConfig& config, const ModelFiles& files) {
  const GenerationOptions& o = config.generation;
  const double temperature = o.temperature.value_or(o.top_k > 0 || o.top_p < 1 ? 1 : 0);
  // A lower temperature would overflow fp32, and picks the same tokens as greedy decoding.
  ops::Sampling sampling{.temperature = temperature < 1e-6 ? 0 : static_cast<float>(temperature),
                         .top_k = o.top_k,
                         .top_p = static_cast<float>(o.top_p)};
  const std::optional<int64_t>& seed = config.model.seed;
  sampling.key = {seed ? static_cast<uint64_t>(*seed) : std::random_device()()};
  double penalty = o.repetition_penalty.value_or(1);
  if (!o.repetition_penalty && !files.generation_file.empty())
    penalty = Settings(files.generation_file).positive("repetition_penalty", 1);
  sampling.repetition_penalty = static_cast<float>(penalty);
  return sampling;
}

}  // namespace

TextGenerator::TextGenerator(JobConfig config, LogSink sink)
    : log_{std::move(sink)},
      log_scope_(std::in_place, log_),
      config_(std::move(config)),
      files_(open_model(config_.model)),
      tokenizer_(Tokenizer::load(files_.tokenizer_folder)),
      sampling_(sampling_of(config_, files_)),
      worker_(config_, nullptr) {
  log_scope_.reset();
}

TextGenerator::~TextGenerator() { log_scope_.emplace(log_); }

TextGenerator::Reply TextGenerator::complete(const std::string& prompt, const OnText& on_text) {
  const LogScope log_scope(log_);
  const DataOptions& form = config_.data;
  if (!form.chat && (form.chat_template || !form.template_arguments.empty()))
    refuse("without --chat, the prompt goes through no chat template. Add --chat.");
  const Json message = {{"role", "user"}, {"content", prompt}};
  const Tokens ids = form.chat ? chat_template().prompt({.messages = Json::array({message})})
                               : encode_text(prompt);
  require_positions_for(ids);
  reserve(std::ssize(ids) + config_.generation.max_tokens);
  return generate(ids, form.chat, on_text);
}

void TextGenerator::begin_chat(int64_t context) {
  const LogScope log_scope(log_);
  chat_template();
  reserve(context);
}

TextGenerator::Reply TextGenerator::reply_to(Json messages, const OnText& on_text) {
  const LogScope log_scope(log_);
  if (!generator_) fail("begin_chat() must come before reply_to().");
  const int64_t capacity = generator_->capacity();
  const int64_t room = capacity - std::min(config_.generation.max_tokens, capacity / 2);
  const int64_t first = messages.at(0).at("role") == "system" ? 1 : 0;
  Tokens prompt = chat_template().prompt({.messages = messages});
  while (std::ssize(prompt) > room && std::ssize(messages) > first + 2) {
    note_once("the conversation has outgrown --seq, so its oldest turns are left out");
    messages.erase(messages.begin() + first, messages.begin() + first + 2);
    prompt = chat_template().prompt({.messages = messages});
  }
  require_positions_for(prompt);
  if (std::ssize(prompt) > capacity) {
    refuse("the prompt has {} tokens, and there are positions for {}. Shorten it, or raise --seq.",
           prompt.size(), capacity);
  }
  return generate(prompt, true, on_text);
}

std::optional<uint64_t> TextGenerator::seed() const {
  return sampling_.temperature > 0 ? std::optional(sampling_.key.state) : std::nullopt;
}

const ChatTemplate& TextGenerator::chat_template() {
  if (!chat_template_) {
    const TemplateOptions options{config_.data.chat_template, config_.data.template_arguments};
    chat_template_.emplace(ChatTemplate::load(files_.tokenizer_folder, tokenizer_, options));
  }
  return *chat_template_;
}

Tokens TextGenerator::encode_text(const std::string& text) const {
  if (!text.empty()) return tokenizer_.encode(text, {.add_special = true});
  const std::optional<int32_t> start = tokenizer_.bos() ? tokenizer_.bos() : tokenizer_.eos();
  if (!start) refuse("this tokenizer has no token to start from. Give a --prompt.");
  return {*start};
}

void TextGenerator::require_positions_for(const Tokens& prompt) const {
  if (std::ssize(prompt) <= files_.config.positions()) return;
  refuse("the prompt has {} tokens, and the model has positions for {}. Shorten it.", prompt.size(),
         files_.config.positions());
}

// Loads the model with a KV cache of `tokens`, or of all its positions if those are fewer, unless
// the one that is loaded has that much room.
void TextGenerator::reserve(int64_t tokens) {
  const int64_t capacity = std::min(tokens, files_.config.positions());
  if (generator_ && generator_->capacity() >= capacity) return;
  generator_.reset();
  model_.reset();
  const GeneratorSettings settings{1, capacity};
  model_ = make_model(worker_.backend(), files_.config, files_.lora, worker_.precision(), settings);
  load_weights(*model_, stored_weights(config_.model, files_), config_.model);
  generator_.emplace(*model_, settings);
}

// A turn of a chat also stops where the template ends turns. It loses the space that follows its
// header, because the template writes that again, and has its reasoning in <think> tags.
TextGenerator::Reply TextGenerator::generate(const Tokens& prompt, bool is_turn,
                                             const OnText& on_text) {
  const int64_t max_tokens = config_.generation.max_tokens;
  Reply reply{.stop = "length"};
  if (max_tokens == 0) return reply;
  Tokens ends = files_.config.end_tokens;
  if (tokenizer_.eos()) ends.push_back(*tokenizer_.eos());
  if (is_turn) std::ranges::copy(chat_template().end_of_turn_ids(), std::back_inserter(ends));

  StreamDecoder decoder(tokenizer_, prompt);
  ThinkTagWriter writer(is_turn ? chat_template().reasoning_tags() : kThinkTags);
  const auto emit = [&](std::string text) {
    if (is_turn && reply.text.empty()) text.erase(0, text.find_first_not_of(' '));
    reply.text += text;
    if (on_text) on_text(text);
  };
  generator_->generate({prompt}, sampling_, [&](int64_t, int32_t id) {
    reply.ids.push_back(id);
    if (std::ranges::count(ends, id) > 0) {
      reply.stop = "end";
      return false;
    }
    emit(writer.push(decoder.push(id)));
    return std::ssize(reply.ids) < max_tokens;
  });
  emit(writer.push(decoder.finish(), true));
  if (reply.stop == "length" && std::ssize(reply.ids) < max_tokens) {
    // Streamed text leaves the terminal in the middle of a line.
    note("{}stopped: all {} positions are used", on_text ? "\n" : "", generator_->capacity());
  }
  return reply;
}

}  // namespace weft
