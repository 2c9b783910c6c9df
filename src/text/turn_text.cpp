#include "text/turn_text.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/replies.h"
#include "text/utf8.h"

namespace weft {
namespace {

using jinja::Tags;
using jinja::Text;
using jinja::Value;

constexpr size_t kAbsent = std::string::npos;

// Tags that record which part of the current turn each byte came from.
constexpr Tags kPartUnit = kFromPrompt << 1;
constexpr Tags kPartMask = 7 * kPartUnit;
constexpr Tags kAnswerPart = kPartUnit, kReasoningPart = 2 * kPartUnit;
constexpr Tags kCallNamePart = 3 * kPartUnit, kOtherPart = 4 * kPartUnit;

// The number of separate runs of bytes that came from `part`.
size_t count_runs(const Text& text, Tags part) {
  size_t runs = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const auto is_part = [&](size_t i) { return (text.tags_at(i) & kPartMask) == part; };
    runs += is_part(at) && (at == 0 || !is_part(at - 1)) ? 1 : 0;
  }
  return runs;
}

size_t first_own_byte(const Text& text) {
  size_t at = 0;
  while (at < text.size() && (text.tags_at(at) & kPartMask) == 0) ++at;
  return at;
}

// One past the last byte before `end` that has one of `tags`, or 0.
size_t after_last_with(Tags tags, const Text& text, size_t end) {
  while (end > 0 && (text.tags_at(end - 1) & tags) == 0) --end;
  return end;
}

// What the template writes between the last of the messages and the reply.
std::string_view tail_of(const Text& prompt) {
  return std::string_view(prompt.bytes())
      .substr(after_last_with(kFromPrompt | kFromReply, prompt, prompt.size()));
}

bool opens_reasoning(const Text& prompt, const ReasoningTags& tags) {
  return stripped(tail_of(prompt)).ends_with(tags.open);
}

void insert_text(Text& text, size_t at, const Text& inserted) {
  Text result = text.slice(0, at);
  result.append(inserted);
  if (!runs_with(jinja::kGenerated, text).empty())
    result.add_tags(jinja::kGenerated, at, result.size());
  result.append(text, at);
  text = std::move(result);
}

// A turn's reasoning and its answer. The reasoning is in a field, or opens the content.
struct TurnParts : ReasonedText {
  TurnParts(const Json& turn, const std::string& key) {
    answer = turn["content"].get_ref<const std::string&>();
    if (turn.contains(key) && turn[key].is_string()) {
      reasoning = stripped(turn[key].get_ref<const std::string&>());
    } else if (const std::optional<ReasonedText> parts = ReasonedText::of(answer)) {
      ReasonedText::operator=(*parts);
    }
  }
};

Value with_entry(const Value& object, std::string_view key, Value value) {
  jinja::Entries entries = object.entries();
  assign(entries, Text(key, kFromReply | kOtherPart), std::move(value));
  return entries;
}

Value turn_value(const Json& turn, const TurnParts& parts, const std::string& reasoning_key) {
  // A template that drops the reasoning may keep the space around it.
  Text content;
  if (!parts.block.empty()) {
    const size_t begin = parts.reasoning.data() - parts.block.data();
    content.append(parts.block.substr(0, begin), kFromReply | kOtherPart);
    content.append(parts.reasoning, kFromReply | kReasoningPart);
    content.append(parts.block.substr(begin + parts.reasoning.size()), kFromReply | kOtherPart);
  }
  content.append(parts.answer, kFromReply | kAnswerPart);
  Value value = with_entry(to_jinja(turn, kFromReply | kOtherPart), "content", std::move(content));
  value = with_entry(value, "role", Text("assistant"));
  if (turn.contains(reasoning_key)) {
    value = with_entry(value, reasoning_key,
                       to_jinja(turn[reasoning_key], kFromReply | kReasoningPart));
  }
  if (!turn.contains("tool_calls")) return value;
  jinja::Items calls;
  for (const Json& call : turn["tool_calls"]) {
    const Json& function = call["function"];
    const Value named = with_entry(to_jinja(function, kFromReply | kOtherPart), "name",
                                   to_jinja(function["name"], kFromReply | kCallNamePart));
    calls.push_back(with_entry(to_jinja(call, kFromReply | kOtherPart), "function", named));
  }
  return with_entry(value, "tool_calls", std::move(calls));
}

// The part of a rendered conversation that follows the prompt of its last turn.
struct Continuation {
  Text text;
  bool has_whole_prompt = true;  // Otherwise the prompt ends with something that the turn lacks.
};

Continuation continuation_of(const Text& prompt, const Text& whole) {
  if (whole.bytes().starts_with(prompt.bytes())) return {whole.slice(prompt.size(), whole.size())};

  // The two write the earlier messages differently, so they are lined up after the last of those.
  const size_t own = first_own_byte(whole);
  const size_t begin = after_last_with(kFromPrompt | kFromReply, whole, own);
  const std::string_view tail = tail_of(prompt);
  const std::string_view rest = std::string_view(whole.bytes()).substr(begin);
  size_t same = std::ranges::mismatch(tail, rest).in1 - tail.begin();
  if (same < tail.size()) {
    same = std::min(same, own - begin);
    // Two different markers, such as <think> and </think>, may start alike.
    const size_t bracket = tail.substr(0, same).find_last_of("<[>]\n");
    if (bracket != kAbsent && (tail[bracket] == '<' || tail[bracket] == '[')) same = bracket;
    while (same > 0 && utf8::is_continuation(tail[same])) --same;
  }
  // The turn may have the rest of the prompt a little later.
  const std::string_view missing = tail.substr(same);
  const bool is_blank = stripped(missing).empty();
  const size_t later = is_blank ? kAbsent : rest.substr(0, own - begin).find(missing, same);
  if (later != kAbsent) return {whole.slice(begin + later + missing.size(), whole.size())};
  return {whole.slice(begin + same, whole.size()), is_blank};
}

// Puts the reasoning before an answer that the template wrote without it.
void insert_reasoning(Text& reply, const TurnParts& parts, const ReasoningTags& tags,
                      bool prompt_opens_it) {
  const Text reasoning(parts.reasoning, kFromReply | kReasoningPart);
  const size_t empty_block_end = reply.bytes().find(tags.close);
  if (empty_block_end < first_own_byte(reply))
    return insert_text(reply, empty_block_end, reasoning);

  Text block(prompt_opens_it || stripped(parts.block).starts_with(kThink) ? "" : tags.opening());
  if (parts.block.empty()) {
    block.append(reasoning);
    block.append(tags.closing());
  } else {
    block.append(parts.block, kFromReply | kReasoningPart);
  }
  insert_text(reply, std::min(reply.bytes().find_first_not_of(' '), first_own_byte(reply)), block);
}

// After a prompt that ends with <think>, a reply doesn't open its reasoning again, and it has to
// close it even if it has none.
void continue_reasoning(const Text& prompt, const ReasoningTags& tags, Text& reply) {
  const std::string_view bytes = reply.bytes();
  const bool ends_line = prompt.bytes().ends_with('\n');
  const size_t start = jinja::skip_python_spaces(bytes, 0);
  if (bytes.substr(start).starts_with(tags.open)) {
    const size_t after = start + tags.open.size();
    reply = reply.slice(after + (ends_line && bytes.substr(after).starts_with('\n') ? 1 : 0),
                        reply.size());
  } else if (bytes.find(tags.close) == kAbsent) {
    insert_text(reply, 0, Text(ends_line ? tags.empty_closing : tags.close));
  }
}

}  // namespace

TurnText write_turn(const ChatRenderer& renderer, const std::string& reasoning_key,
                    const ReasoningTags& tags, const jinja::Items& before, const Json& turn,
                    const Json& tools, const Json& arguments) {
  const auto follow = [&](const Text& prompt, const Json& message, const TurnParts& its_parts,
                          const Json& variables) {
    jinja::Items messages = before;
    messages.push_back(turn_value(message, its_parts, reasoning_key));
    return continuation_of(prompt,
                           renderer.render_values(std::move(messages), tools, variables, false));
  };
  // Whether the prompt has already ended the reasoning, as it does with enable_thinking=false.
  const auto closes_reasoning = [&](const Text& prompt, const Continuation& next) {
    if (opens_reasoning(prompt, tags)) return false;
    return count_runs(next.text, kReasoningPart) > 0 ? !next.has_whole_prompt
                                                     : tail_of(prompt).find(tags.close) != kAbsent;
  };

  TurnText result{.prompt = renderer.render_values(before, tools, arguments, true)};
  const TurnParts parts(turn, reasoning_key);
  Continuation next = follow(result.prompt, turn, parts, arguments);
  if (!parts.reasoning.empty() && closes_reasoning(result.prompt, next)) {
    const Text usual = renderer.render_values(before, tools, {}, true);
    if (closes_reasoning(usual, follow(usual, turn, parts, {}))) {
      refuse(
          "a reply has reasoning, and the chat template's prompt allows none. Turn it on with "
          "--template-arg, as in enable_thinking=true.");
    }
    result.skips_reasoning = true;
  }
  const bool lost = count_runs(next.text, kReasoningPart) == 0 || result.skips_reasoning;
  const bool keeps_empty_block =
      parts.reasoning.empty() && next.text.bytes().find(kEndThink) != kAbsent &&
      next.has_whole_prompt && tail_of(result.prompt).find(kEndThink) == kAbsent;
  if (result.skips_reasoning || (lost && !parts.block.empty() && !keeps_empty_block)) {
    Json bare = turn;
    bare.erase(reasoning_key);
    bare["content"] = parts.answer;
    next = follow(result.prompt, bare, TurnParts(bare, reasoning_key), arguments);
  }
  Text& reply = result.reply = std::move(next.text);

  const size_t calls = turn.value("tool_calls", Json()).size();
  if (count_runs(reply, kCallNamePart) < calls) {
    refuse("the chat template leaves out some of a turn's {} tool calls. Give each its own turn.",
           calls);
  }
  if (!stripped(parts.answer).empty() && count_runs(reply, kAnswerPart) == 0) {
    if (calls == 0 || !lost)
      refuse("the chat template leaves out a reply's text. Give a --chat-template that has it.");
    Text said(parts.answer, kFromReply | kAnswerPart);
    said.append("\n");
    insert_text(reply, 0, said);
  }
  const bool is_open = opens_reasoning(result.prompt, tags);
  if (lost && !parts.reasoning.empty() && !result.skips_reasoning)
    insert_reasoning(reply, parts, tags, is_open);
  if (is_open) continue_reasoning(result.prompt, tags, reply);
  result.has_calls = calls > 0;
  result.said = after_last_with(kPartMask, reply, reply.size());
  return result;
}

}  // namespace weft
