#include "serve/served_model.h"

#include "infer/reply_text.h"
#include "serve/api_error.h"
#include "serve/limits.h"

namespace weft::serve {
namespace {

constexpr int64_t kUsualCompletionTokens = 16;  // OpenAI's default.

// The engine's thread finds stop strings itself, so that it computes nothing past one.
std::function<bool(const Token&)> until_a_stop(ReplyText text) {
  return [text = std::move(text)](const Token& token) mutable {
    if (!token.is_prompt && !token.is_end) text.push(token.id);
    return !text.has_stopped();
  };
}

int64_t most_logprobs_of(const Request& request) {
  if (!request.scoring) return 0;
  const int64_t scored = request.scoring->of_prompt ? std::ssize(request.prompt) : 0;
  return (scored + request.max_tokens) * (1 + request.scoring->alternatives);
}

}  // namespace

ServedModel::ServedModel(std::string name, const Prompter& prompter,
                         const GenerationOptions& options, int64_t context)
    : name_(std::move(name)),
      prompter_(prompter),
      stops_(options.stop),
      context_(context),
      takes_reasoning_effort_(prompter.chat_template().source().find("reasoning_effort") !=
                              std::string::npos) {}

ServedModel::Prepared ServedModel::prepare(const Query& query, uint64_t seed) const {
  Prepared result{{prompter_.tokenizer(), {}, query.stops.value_or(stops_)}};
  ReplyContext& context = result.context;
  if (query.is_chat()) {
    Prompt turn = prompter_.turn(conversation_of(query));
    context.prompts.push_back(std::move(turn.ids));
    context.format = std::move(turn.format);
  }
  for (const auto& prompt : query.prompts) context.prompts.push_back(ids_of(prompt));

  ReplyRules rules = query.rules;
  if (!query.has_response_format) rules.schema = prompter_.rules().schema;
  int64_t logprobs = 0, tokens = 0;
  Constraints::Maker make_constraint;
  for (const Tokens& prompt : context.prompts) {
    Request request = request_for(query, prompt);
    logprobs += query.samples * most_logprobs_of(request);
    if (logprobs > kMostLogprobs) {
      refuse("the response could have more than {} log-probabilities. Lower max_tokens or n.",
             kMostLogprobs);
    }
    tokens += query.samples * std::ssize(prompt);
    if (tokens > kMostPromptTokens + context_) {
      refuse("the choices' prompts have more than {} tokens together. Send fewer, or lower n.",
             kMostPromptTokens + context_);
    }
    if (!make_constraint)
      make_constraint = prompter_.constraints().maker(rules, context.format, request.end_tokens);
    if (!context.stops.empty())
      request.on_token = until_a_stop({context.tokenizer, prompt, context.stops});
    for (int64_t sample = 0; sample < query.samples; ++sample) {
      request.sampling.key = Sampling::key_of(query.seed.value_or(seed), sample);
      request.constraint = make_constraint();
      if (request.constraint && query.ignore_eos)
        throw ApiError(400, "ignore_eos can't go with a schema or a forced tool.", "ignore_eos");
      result.choices.push_back(request);
    }
    ++seed;  // Equal prompts in one list get different samples, unless the client gave a seed.
  }
  if (rules.calls == ReplyRules::Calls::kNone) context.format.calls.clear();
  return result;
}

Conversation ServedModel::conversation_of(const Query& query) const {
  Conversation conversation = query.conversation;
  if (!query.reasoning_effort) return conversation;
  if (!takes_reasoning_effort_) {
    throw ApiError(400,
                   "this model's chat template has no reasoning_effort. Its own settings, such as "
                   "enable_thinking, go in chat_template_kwargs.",
                   "reasoning_effort", "unsupported_parameter");
  }
  conversation.arguments["reasoning_effort"] = *query.reasoning_effort;
  return conversation;
}

Tokens ServedModel::ids_of(const std::variant<std::string, Tokens>& prompt) const {
  if (const auto* text = std::get_if<std::string>(&prompt)) return prompter_.plain(*text).ids;
  return std::get<Tokens>(prompt);
}

Request ServedModel::request_for(const Query& query, const Tokens& prompt) const {
  if (std::ssize(prompt) > context_) {
    throw ApiError(400,
                   fmt::format("the prompt has {} tokens, and the model's maximum context length "
                               "is {}. Shorten it.",
                               prompt.size(), context_),
                   query.is_chat() ? "messages" : "prompt", "context_length_exceeded");
  }
  Request request = prompter_.request({prompt, query.is_chat()});
  const int64_t wanted =
      query.max_tokens.value_or(query.is_chat() ? context_ : kUsualCompletionTokens);
  request.max_tokens = std::min({wanted, request.max_tokens, context_});
  request.sampling = query.sampling;
  if (query.ignore_eos) request.end_tokens.clear();
  std::ranges::copy(query.stop_tokens, std::back_inserter(request.end_tokens));
  if (query.alternatives)
    request.scoring = {.alternatives = *query.alternatives, .of_prompt = query.echo};
  return request;
}

Sampling default_sampling(const GenerationOptions& options, const ModelFiles& files,
                          const Prompter& prompter) {
  Sampling sampling = prompter.request({}).sampling;
  if (options.temperature) return sampling;
  sampling.temperature = 1;
  if (options.top_k || options.top_p || options.min_p || files.generation_file.empty())
    return sampling;
  const Settings own(files.generation_file);
  sampling.temperature = own.number("temperature", 1);
  sampling.top_k = std::max<int64_t>(own.integer("top_k", 0, -1, INT32_MAX), 0);
  sampling.top_p = std::min(own.number("top_p", 1), 1.0);
  sampling.min_p = std::min(own.number("min_p", 0), 1.0);
  return sampling;
}

}  // namespace weft::serve
