#include "serve/responder.h"

#include <ctime>

#include "serve/logprobs.h"

namespace weft::serve {
namespace {

std::string random_id(RandomKey key, int length) {
  constexpr std::string_view kLetters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  std::string id;
  for (int i = 0; i < length; ++i) id += kLetters[key.bits(i) % kLetters.size()];
  return id;
}

// Mistral's templates take no call whose id isn't nine letters and digits.
constexpr int kCallIdLength = 9;

}  // namespace

Responder::Responder(Query query, ReplyContext context, std::string model, RandomKey key)
    : query_(std::move(query)), context_(std::move(context)), key_(key) {
  const char* chat_object = query_.stream ? "chat.completion.chunk" : "chat.completion";
  head_ = to_json_line({{"id", (query_.is_chat() ? "chatcmpl-" : "cmpl-") + random_id(key, 24)},
                        {"object", query_.is_chat() ? chat_object : "text_completion"},
                        {"created", std::time(nullptr)},
                        {"model", std::move(model)}});
  head_.pop_back();
  choices_.reserve(context_.prompts.size() * query_.samples);
  for (size_t prompt = 0; prompt < context_.prompts.size(); ++prompt) {
    prompt_tokens_ += std::ssize(context_.prompts[prompt]);
    for (int64_t sample = 0; sample < query_.samples; ++sample)
      choices_.push_back({ChoiceReader(query_, context_, prompt)});
  }
}

std::string Responder::chunks_for(ChoiceEvent event) {
  const int32_t index = event.choice;
  const auto chunk = [&](const ChoiceDelta& delta) {
    const Json choices = Json::array({choice_json(index, delta)});
    return sse_event(envelope(choices, query_.usage_in_every_chunk));
  };
  const ChoiceDelta delta = read(std::move(event));
  // A chat's first chunk has only the role.
  std::string text = query_.is_chat() && !choices_[index].has_begun ? chunk({}) : "";
  if (!delta.is_empty()) text += chunk(delta);
  return text;
}

std::string Responder::last_chunks() const {
  const std::string usage = query_.usage_at_end ? sse_event(envelope(Json::array(), true)) : "";
  return usage + sse_event("[DONE]");
}

void Responder::add(ChoiceEvent event) {
  ChoiceDelta& whole = choices_[event.choice].whole;
  whole += read(std::move(event));
}

std::string Responder::whole() {
  Json choices = Json::array();
  for (int32_t index = 0; index < std::ssize(choices_); ++index)
    choices.push_back(choice_json(index, choices_[index].whole));
  return envelope(choices, true);
}

ChoiceDelta Responder::read(ChoiceEvent event) {
  ChoiceReader& reader = choices_[event.choice].reader;
  if (event.finish) {
    // A prompt counts once, however many samples it has.
    if (event.choice % query_.samples == 0) cached_tokens_ += event.reused;
    return reader.finish(*event.finish);
  }
  if (!event.token.is_prompt) ++completion_tokens_;
  return reader.push(std::move(event.token));
}

Json Responder::message_json(int32_t index, const ReplyParts& parts) {
  Progress& choice = choices_[index];
  Json message = Json::object();
  if (!choice.has_begun) {
    message["role"] = "assistant";
    message["content"] = parts.tool_calls.empty() ? Json("") : Json();
  }
  if (!parts.content.empty()) message["content"] = parts.content;
  if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
  for (const ToolCall& call : parts.tool_calls) {
    Json entry = {{"id", random_id(key_.with(index).with(choice.calls), kCallIdLength)},
                  {"type", "function"},
                  {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
    if (query_.stream) entry["index"] = choice.calls;
    message["tool_calls"].push_back(std::move(entry));
    ++choice.calls;
  }
  return message;
}

Json Responder::choice_json(int32_t index, const ChoiceDelta& delta) {
  Json choice = {{"index", index}};
  if (query_.is_chat()) {
    choice[query_.stream ? "delta" : "message"] = message_json(index, delta.parts);
  } else {
    choice["text"] = delta.parts.content;
  }
  choice["finish_reason"] = delta.finish_reason.empty() ? Json() : Json(delta.finish_reason);
  const bool is_first = !std::exchange(choices_[index].has_begun, true);
  if (query_.return_token_ids) {
    if (is_first) choice["prompt_token_ids"] = context_.prompts[index / query_.samples];
    Json& ids = choice["token_ids"] = Json::array();
    for (const PlacedToken& token : delta.tokens) {
      if (!token.is_prompt) ids.push_back(token.id);
    }
  }
  const bool has_scores = query_.alternatives && !(query_.stream && delta.tokens.empty());
  const auto logprobs_of = query_.is_chat() ? chat_logprobs : completion_logprobs;
  choice["logprobs"] = has_scores ? logprobs_of(context_.tokenizer, delta.tokens) : Json();
  return choice;
}

Json Responder::usage_json() const {
  return {{"prompt_tokens", prompt_tokens_},
          {"completion_tokens", completion_tokens_},
          {"total_tokens", prompt_tokens_ + completion_tokens_},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens_}}}};
}

std::string Responder::envelope(const Json& choices, bool has_usage) const {
  std::string text = head_ + R"(,"choices":)" + to_json_line(choices);
  if (has_usage || query_.usage_at_end)
    text += R"(,"usage":)" + (has_usage ? to_json_line(usage_json()) : "null");
  return text + "}";
}

std::string sse_event(std::string_view data) { return fmt::format("data: {}\n\n", data); }

}  // namespace weft::serve
