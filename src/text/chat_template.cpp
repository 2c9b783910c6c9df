#include "text/chat_template.h"

#include <algorithm>
#include <ctime>

#include "core/error.h"
#include "core/log.h"
#include "text/adapted_template.h"
#include "text/call_format.h"
#include "text/replies.h"
#include "text/reply_format.h"
#include "text/tokenizer_files.h"
#include "text/turn_sequences.h"

namespace weft {
namespace {

using jinja::Text;
using Ids = std::vector<int32_t>;

// Models have learned that these delimit a text or a turn, even if their template never writes
// them, and servers stop at several by name.
constexpr std::string_view kBoundaryTokens[] = {
    "<s>",          "</s>",       "<|endoftext|>", "<|begin_of_text|>",   "<|end_of_text|>",
    "<|im_start|>", "<|im_end|>", "<|eot_id|>",    "<|start_header_id|>", "<|end_header_id|>",
    "<|eom_id|>",   "<|end|>",    "<end_of_turn>"};

// In these formats a tool call has an end of its own, at which a server stops to run the tool:
// gpt-oss's, GLM's and Gemma 4's.
constexpr std::string_view kCallEnds[] = {"<|call|>", "<|observation|>", "<|tool_response>"};

std::optional<int32_t> find_call_end(const std::string& source, const Tokenizer& tokenizer) {
  for (const std::string_view token : kCallEnds) {
    if (source.find(token) != std::string::npos) return tokenizer.id_of(token);
  }
  return {};
}

std::tm local_time(const std::string& clock) {
  std::tm time{};
  if (clock.empty()) {
    const std::time_t now = std::time(nullptr);
    localtime_r(&now, &time);
    return time;
  }
  const char* end = strptime(clock.c_str(), "%Y-%m-%d %H:%M:%S", &time);
  if (end == nullptr || *end != '\0')
    refuse("the templates' clock is \"{}\", and should be like 2026-01-31 14:00:00.", clock);
  return time;
}

// A model's template for conversations with tools, or its template for the rest.
struct TemplateVariant {
  TemplateVariant(const TemplateSource& given, const SortedJson& config, const std::tm& now,
                  const Tokenizer& tokenizer)
      : source(given.text),
        adapted(given, config, now),
        frame(find_frame(adapted.original(), tokenizer)),
        call_formats(CallFormat::of(source, adapted.source())) {}

  std::string source;
  AdaptedTemplate adapted;
  ReplyFrame frame;
  std::vector<const CallFormat*> call_formats;
};

// The tokens that would forge a turn if a message could hold them, in ascending order. Any other
// special token, such as one that was added to the model, is a token wherever it is typed.
Ids find_guarded_tokens(const std::vector<TemplateVariant>& variants, const SortedJson& config,
                        const Tokenizer& tokenizer, Ids guarded) {
  std::string used;
  for (const auto& [name, text] : named_tokens(config)) used += text + " ";
  for (const std::string_view token : kBoundaryTokens) used.append(token).append(" ");
  for (const TemplateVariant& variant : variants) {
    used += variant.source + " " + variant.adapted.sample() + " ";
    std::ranges::copy(variant.frame.markers, std::back_inserter(guarded));
  }
  std::ranges::copy_if(tokenizer.encode(used), std::back_inserter(guarded),
                       [&](int32_t id) { return tokenizer.is_special(id); });
  if (tokenizer.bos()) guarded.push_back(*tokenizer.bos());
  std::erase_if(guarded, [&](int32_t id) {
    return tokenizer.token(id) == kThink || tokenizer.token(id) == kEndThink;
  });
  std::ranges::sort(guarded);
  return guarded;
}

}  // namespace

struct ChatTemplate::State {
  Tokenizer tokenizer;
  bool is_default;
  Json arguments;
  std::vector<TemplateVariant> variants;  // The second, if there is one, is for tools.
  Ids stop_ids;                           // The first is the template's usual end of a turn.
  std::optional<int32_t> call_end;
  Ids guarded;

  const TemplateVariant& variant_for(const Conversation& conversation) const {
    return conversation.tools.empty() ? variants.front() : variants.back();
  }

  // A record's own arguments override the command line's, as in TRL.
  Json arguments_for(const Conversation& conversation) const {
    Json all = arguments;
    for (const auto& [name, value] : conversation.arguments.items()) {
      check_template_argument(name);
      all[name] = value;
    }
    return all;
  }

  Text render_prompt(const Conversation& conversation, bool add_generation_prompt) const {
    const AdaptedTemplate& chat = variant_for(conversation).adapted;
    Json messages = Json::array();
    for (const Json& message : conversation.messages) messages.push_back(chat.fitted(message));
    return chat.renderer_for(conversation)
        .render(messages, conversation.tools, arguments_for(conversation), add_generation_prompt);
  }
};

ChatTemplate ChatTemplate::load(const Path& model_folder, const Tokenizer& tokenizer,
                                const TemplateOptions& options) {
  const SortedJson config = read_tokenizer_config(model_folder);
  const std::tm now = local_time(options.clock);
  const std::optional<TemplateSource> own =
      options.file ? read_template(*options.file) : find_template(model_folder, config, "default");
  State state{tokenizer, !own, parse_template_arguments(options.arguments)};
  state.variants.emplace_back(own ? *own : default_template(model_folder, tokenizer), config, now,
                              tokenizer);
  if (const auto other =
          options.file ? std::nullopt : find_template(model_folder, config, "tool_use")) {
    state.variants.emplace_back(*other, config, now, tokenizer);
  }
  for (const auto& item : state.arguments.items()) {
    const auto reads_it = [&](const TemplateVariant& variant) {
      return variant.source.find(item.key()) != std::string::npos;
    };
    if (std::ranges::none_of(state.variants, reads_it))
      note_once(fmt::format("warning: the chat template doesn't read {}.", item.key()));
  }

  ReplyFrame stops = state.variants.front().frame;
  // gpt-oss's earlier turns end with the token that also ends its reasoning.
  const std::string_view after_reasoning = state.variants.front().adapted.reasoning_tags().close;
  std::erase_if(stops.end_ids, [&](int32_t id) {
    return tokenizer.is_special(id) && after_reasoning.starts_with(tokenizer.token(id));
  });
  state.call_end = find_call_end(state.variants.back().source, tokenizer);
  if (state.call_end) stops.add_end(*state.call_end);
  if (const Path file = model_folder / "generation_config.json"; std::filesystem::exists(file)) {
    for (const Json& id : read_json_object(file).value("eos_token_id", Json())) {
      if (id.is_number_unsigned() && id < tokenizer.size()) stops.add_end(id);
    }
  }
  state.stop_ids = std::move(stops.end_ids);
  state.guarded = find_guarded_tokens(state.variants, config, tokenizer, state.stop_ids);
  return ChatTemplate(std::make_shared<State>(std::move(state)));
}

bool ChatTemplate::is_default() const { return state_->is_default; }
Ids ChatTemplate::end_of_turn_ids() const { return state_->stop_ids; }

const ReasoningTags& ChatTemplate::reasoning_tags() const {
  return state_->variants.front().adapted.reasoning_tags();
}

std::string ChatTemplate::source(bool adapted) const {
  std::vector<std::string> texts;
  texts.reserve(state_->variants.size());
  for (const TemplateVariant& variant : state_->variants)
    texts.push_back(adapted ? variant.adapted.source() : variant.source);
  return defaults_preamble(state_->arguments) +
         (texts.size() == 1 ? texts[0] : join_templates(texts[0], texts[1]));
}

Ids ChatTemplate::prompt(const Conversation& conversation, bool parse_special_in_content) const {
  const Text text = state_->render_prompt(conversation, true);
  const auto ranges = parse_special_in_content ? std::vector<ByteRange>() : message_ranges(text);
  return state_->tokenizer.encode_located(text.bytes(), {ranges, state_->guarded}).ids;
}

Ids ChatTemplate::after_reply(const Conversation& exchange) const {
  const State& state = *state_;
  const Text text = state.render_prompt(exchange, true);
  const auto [ids, places] =
      state.tokenizer.encode_located(text.bytes(), {message_ranges(text), state.guarded});
  const std::vector<ByteRange> said = runs_with(kFromReply, text);
  if (said.empty()) refuse("the chat template leaves out the assistant's turn.");
  const auto first_from = [&, &all = places](size_t byte) {
    return std::ranges::upper_bound(all, byte, {}, &ByteRange::end) - all.begin();
  };
  // A token that closes a tool call doesn't end the turn, and the result's header may repeat the
  // call's name.
  const bool has_calls = exchange.messages[1].contains("tool_calls");
  const auto end = std::find_if(
      ids.begin() + first_from((has_calls ? said.front() : said.back()).end), ids.end(),
      [&](int32_t id) {
        return std::ranges::count(state.stop_ids, id) > 0 || (!has_calls && is_marker(id));
      });
  return {end != ids.end() ? end : ids.begin() + first_from(said.back().end), ids.end()};
}

ChatTemplate::Lessons ChatTemplate::lessons(const Conversation& conversation,
                                            bool parse_special_in_content) const {
  const State& state = *state_;
  const AdaptedTemplate& chat = state.variant_for(conversation).adapted;
  const ChatRenderer& renderer = chat.renderer_for(conversation);
  const Json arguments = state.arguments_for(conversation);
  TurnSequences sequences(state.tokenizer, state.stop_ids, state.call_end,
                          parse_special_in_content ? std::span<const int32_t>() : state.guarded);
  Lessons lessons{.adapted = chat.rewrites(conversation)};
  jinja::Items before;
  for (size_t i = 0; i < conversation.messages.size(); ++i) {
    const Json message = chat.fitted(conversation.messages[i]);
    if (conversation.learned[i]) {
      const TurnText turn = write_turn(renderer, chat.reasoning_key(), chat.reasoning_tags(),
                                       before, message, conversation.tools, arguments);
      if (const std::optional<int32_t> end = sequences.add(turn)) lessons.ends.push_back(*end);
      lessons.skips_reasoning |= turn.skips_reasoning;
    }
    before.push_back(message_value(message));
  }
  sequences.complete(
      renderer.render_values(std::move(before), conversation.tools, arguments, false));
  lessons.sequences = std::move(sequences).take();
  return lessons;
}

ChatTemplate::Encoded ChatTemplate::encode(const Conversation& conversation,
                                           ChatOptions options) const {
  const Json &messages = conversation.messages, &tools = conversation.tools;
  if (!messages.is_array() || messages.empty())
    refuse("\"messages\" should be a list of messages.");
  if (!tools.is_null() && !tools.is_array()) refuse("\"tools\" should be a list.");
  const TemplateVariant& variant = state_->variant_for(conversation);
  const Text text = variant.adapted.original().render(
      messages, tools, state_->arguments_for(conversation), options.add_generation_prompt);
  const auto ranges =
      options.parse_special_in_content ? std::vector<ByteRange>() : message_ranges(text);
  const Tokenizer::Located tokens =
      state_->tokenizer.encode_located(text.bytes(), {ranges, state_->guarded});
  return {{tokens.ids, assistant_mask(text, tokens, variant.frame, options.last_turn_only)},
          text.bytes()};
}

bool ChatTemplate::renders_alike(const Conversation& a, const Conversation& b) const {
  try {
    return state_->render_prompt(a, false).bytes() == state_->render_prompt(b, false).bytes();
  } catch (const InputError&) {
    return false;
  }
}

ReplyFormat ReplyFormat::of(const ChatTemplate& chat_template, const Conversation& conversation,
                            std::span<const int32_t> prompt) {
  constexpr size_t kTailTokens = 48;  // Enough for any tag, even if each byte is a token.
  const ChatTemplate::State& state = *chat_template.state_;
  const TemplateVariant& variant = state.variant_for(conversation);
  const ReasoningTags& tags = variant.adapted.reasoning_tags();
  const std::string tail =
      state.tokenizer.decode(prompt.last(std::min(prompt.size(), kTailTokens)));
  // In gpt-oss's format, the text that closes the reasoning is also the header of a reply.
  const bool is_closed = tags.answer.empty() && stripped(tail).ends_with(tags.close);
  ReplyFormat format{
      .reasoning = &tags,
      .starts_in_reasoning = stripped(tail).ends_with(tags.open),
      .may_reason = !is_closed && variant.source.find(tags.open) != std::string::npos};
  if (!conversation.tools.empty()) {
    format.calls = variant.call_formats;
    format.tools = std::make_shared<const Json>(conversation.tools);
  }
  return format;
}

bool ChatTemplate::is_marker(int32_t id) const {
  return std::ranges::binary_search(state_->guarded, id);
}

}  // namespace weft
