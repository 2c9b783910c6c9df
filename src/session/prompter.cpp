#include "session/prompter.h"

#include <random>

#include "core/error.h"
#include "core/log.h"
#include "infer/reply_text.h"
#include "text/conversation.h"

namespace weft {
namespace {

Sampling sampling_of(const GenerationOptions& o, const ModelFiles& files) {
  const bool cuts = o.top_k.value_or(0) > 0 || o.top_p.value_or(1) < 1 || o.min_p.value_or(0) > 0;
  const bool samples = cuts || o.samples > 1;
  double penalty = o.repetition_penalty.value_or(1);
  if (!o.repetition_penalty && !files.generation_file.empty())
    penalty = Settings(files.generation_file).positive("repetition_penalty", 1);
  return {.temperature = static_cast<float>(o.temperature.value_or(samples ? 1 : 0)),
          .top_k = static_cast<int32_t>(std::min(o.top_k.value_or(0), files.config.vocab)),
          .top_p = static_cast<float>(o.top_p.value_or(1)),
          .min_p = static_cast<float>(o.min_p.value_or(0)),
          .repetition_penalty = static_cast<float>(penalty),
          .presence_penalty = static_cast<float>(o.presence_penalty),
          .frequency_penalty = static_cast<float>(o.frequency_penalty)};
}

ReplyRules rules_of(const GenerationOptions& options) {
  if (!options.json_schema) return {};
  return {.schema = std::make_shared<const Json>(read_json_object(*options.json_schema)),
          .schema_name = *options.json_schema};
}

// A turn loses the space that follows its header, because the template writes that again.
struct ReplyWriter {
  bool push(const Token& token) {
    if (token.is_prompt) return true;
    reply.ids.push_back(token.id);
    reply.logprobs.push_back(token.logprob);
    if (!token.is_end) emit(tags.push(text.push(token.id)));
    return !text.has_stopped();
  }

  Reply finish(Finish why) {
    if (why == Finish::kLength && has_schema)
      note_once("warning: a reply is cut off before its JSON ends. Raise --max-tokens.");
    emit(tags.push(text.finish(), true));
    reply.finish = why;
    return std::move(reply);
  }

  void emit(std::string piece) {
    if (is_turn && reply.text.empty()) piece.erase(0, piece.find_first_not_of(' '));
    reply.text += piece;
    if (on_text) on_text(piece);
  }

  ReplyText text;
  ThinkTagWriter tags;
  bool is_turn, has_schema;
  Prompter::OnText on_text;
  Reply reply;
};

}  // namespace

std::string_view Reply::stop() const {
  if (finish == Finish::kFailed) return "error";
  return finish == Finish::kEnd ? "end" : finish == Finish::kStop ? "stop" : "length";
}

Prompter::Prompter(const JobConfig& config, const ModelFiles& files, int32_t adapter)
    : folder_(files.tokenizer_folder),
      template_options_{config.data.chat_template, config.data.template_arguments},
      tokenizer_(Tokenizer::load(folder_)),
      end_tokens_(files.config.end_tokens),
      adapter_(adapter),
      constraints_(std::make_shared<Constraints>(tokenizer_)) {
  if (const std::optional<int32_t> end = tokenizer_.eos()) end_tokens_.push_back(*end);
  take_sampling(config, files);
}

void Prompter::take_sampling(const JobConfig& config, const ModelFiles& files) {
  options_ = config.generation;
  seed_ = config.model.seed ? static_cast<uint64_t>(*config.model.seed) : std::random_device()();
  sampling_ = sampling_of(options_, files);
  rules_ = rules_of(options_);
  constraints_->make(rules_, {}, end_tokens_);  // Refuses a bad schema before any weights are read.
}

Prompter Prompter::with_sampling_of(const JobConfig& config, const ModelFiles& files) const {
  Prompter copy = *this;
  copy.take_sampling(config, files);
  return copy;
}

const ChatTemplate& Prompter::chat_template() const {
  if (!chat_template_) {
    chat_template_ = ChatTemplate::load(folder_, tokenizer_, template_options_);
    turn_ends_ = chat_template_->end_of_turn_ids();
  }
  return *chat_template_;
}

std::string_view Prompter::failure() const {
  return rules_.schema
             ? "no token could be drawn. Check the model's weights, or simplify the schema."
             : "the model's logits are not finite. Check its weights.";
}

Prompt Prompter::plain(const std::string& text) const {
  if (!text.empty()) return {tokenizer_.encode(text, {.add_special = true})};
  const std::optional<int32_t> start = tokenizer_.bos() ? tokenizer_.bos() : tokenizer_.eos();
  if (!start) refuse("this tokenizer has no token to start from, so a prompt can't be empty.");
  return {{*start}};
}

Prompt Prompter::turn(const Conversation& conversation) const {
  Prompt prompt{chat_template().prompt(conversation), true};
  prompt.format = ReplyFormat::of(chat_template(), conversation, prompt.ids);
  return prompt;
}

Request Prompter::request(const Prompt& prompt, uint64_t sample) const {
  Request request{prompt.ids, options_.max_tokens, end_tokens_, sampling_};
  request.adapter = adapter_;
  request.sampling.key = Sampling::key_of(seed_, sample);
  if (prompt.is_turn) {
    chat_template();
    request.end_tokens.insert(request.end_tokens.end(), turn_ends_.begin(), turn_ends_.end());
  }
  request.constraint = constraints_->make(rules_, prompt.format, request.end_tokens);
  return request;
}

Request Prompter::request(const Prompt& prompt, uint64_t sample,
                          std::function<void(Reply)> on_reply, OnText on_text) const {
  Request result = request(prompt, sample);
  const auto writer = std::make_shared<ReplyWriter>(
      ReplyWriter{ReplyText(tokenizer_, prompt.ids, options_.stop),
                  ThinkTagWriter(prompt.is_turn ? chat_template().reasoning_tags() : kThinkTags),
                  prompt.is_turn, rules_.schema != nullptr, std::move(on_text)});
  result.on_token = [writer](const Token& token) { return writer->push(token); };
  result.on_finish = [writer, done = std::move(on_reply)](Finish why, int64_t /*reused*/) {
    done(writer->finish(why));
  };
  return result;
}

}  // namespace weft
