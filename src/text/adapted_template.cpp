#include "text/adapted_template.h"

#include <fmt/format.h>

#include <algorithm>

namespace weft {
namespace {

// The steps of a preamble. They use only Jinja that llama.cpp supports too.

constexpr std::string_view kListTools = R"({#- Lists the tools in the system message. #}
{%- if tools %}
  {%- set weft = namespace(text='', rest=messages) %}
  {%- if messages[0].role == 'system' %}
    {%- set weft.text = messages[0].content + '\n' if messages[0].content else '' %}
    {%- set weft.rest = messages[1:] %}
  {%- endif %}
  {%- set weft.text = weft.text + '<tools>\n' %}
  {%- for tool in tools %}
    {%- set weft.text = weft.text + (tool | tojson) + '\n' %}
  {%- endfor %}
  {%- set messages = [{'role': 'system', 'content': weft.text + '</tools>'}] + weft.rest %}
  {%- set tools = none %}
{%- endif %}
)";

constexpr std::string_view kSpellCalls = R"({#- Writes tool calls into the assistant's text. #}
{%- set weft = namespace(messages=[], text='') %}
{%- for message in messages %}
  {%- if message.tool_calls %}
    {%- set weft.text = message.content or '' %}
    {%- for item in message.tool_calls %}
      {%- set given = item.function or item %}
      {%- set json = given.arguments if given.arguments is string else (given.arguments | tojson) %}
      {%- set weft.text = weft.text + ('\n' if weft.text else '') + '<tool_call>\n{"name": '
          + (given.name | tojson) + ', "arguments": ' + json + '}\n</tool_call>' %}
    {%- endfor %}
    {%- set weft.messages = weft.messages + [{'role': message.role, 'content': weft.text}] %}
  {%- else %}
    {%- set weft.messages = weft.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = weft.messages %}
)";

// The two placeholders are a call's arguments and its message's content.
constexpr std::string_view kReshapeCalls = R"({{#- Gives tool calls the form that is read below. #}}
{{%- set weft = namespace(messages=[], calls=[]) %}}
{{%- for message in messages %}}
  {{%- if message.tool_calls %}}
    {{%- set weft.calls = [] %}}
    {{%- for item in message.tool_calls %}}
      {{%- set given = item.function or item %}}
      {{%- set function = {{'name': given.name, 'arguments': {}}} %}}
      {{%- set weft.calls = weft.calls + [{{'id': item.id or '', 'type': 'function', 'function': function}}] %}}
    {{%- endfor %}}
    {{%- set weft.messages = weft.messages + [{{'role': message.role, 'content': {}, 'tool_calls': weft.calls}}] %}}
  {{%- else %}}
    {{%- set weft.messages = weft.messages + [message] %}}
  {{%- endif %}}
{{%- endfor %}}
{{%- set messages = weft.messages %}}
)";

constexpr std::string_view kSpellResults = R"({#- Makes the results of tools a user's message. #}
{%- set weft = namespace(messages=[], text='') %}
{%- for message in messages %}
  {%- if message.role == 'tool' %}
    {%- set weft.text = weft.text + ('\n' if weft.text else '') + '<tool_response>\n'
        + message.content + '\n</tool_response>' %}
    {%- if loop.last or messages[loop.index].role != 'tool' %}
      {%- set weft.messages = weft.messages + [{'role': 'user', 'content': weft.text}] %}
      {%- set weft.text = '' %}
    {%- endif %}
  {%- else %}
    {%- set weft.messages = weft.messages + [message] %}
  {%- endif %}
{%- endfor %}
{%- set messages = weft.messages %}
)";

constexpr std::string_view kFoldSystem =
    R"({#- Puts the system prompt in the user's first message. #}
{%- if messages[0].role == 'system' %}
  {%- if messages | length > 1 and messages[1].role == 'user' %}
    {%- set weft_text = messages[0].content + '\n\n' + messages[1].content %}
    {%- set messages = [{'role': 'user', 'content': weft_text}] + messages[2:] %}
  {%- else %}
    {%- set messages = [{'role': 'user', 'content': messages[0].content}] + messages[1:] %}
  {%- endif %}
{%- endif %}
)";

// Each part of the trial conversations has a word of its own, to be looked for in the rendering.
struct Trials {
  Json system = {{"role", "system"}, {"content", "TrialRules"}};
  Json user = {{"role", "user"}, {"content", "TrialQuestion"}};
  Json reply = {{"role", "assistant"}, {"content", "TrialAnswer"}};
  Json call = Json::parse(R"({"role": "assistant", "content": "", "tool_calls": [
      {"id": "trial0001", "type": "function",
       "function": {"name": "trial_tool", "arguments": {"city": "TrialArgument"}}}]})");
  Json result = Json::parse(R"({"role": "tool", "name": "trial_tool", "tool_call_id": "trial0001",
      "content": "TrialResult"})");
  Json tools = Json::parse(R"([{"type": "function", "function": {
      "name": "trial_tool", "description": "A tool", "parameters": {"type": "object",
      "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}}}])");
};

bool has_word(const jinja::Text& text, std::string_view word) {
  return text.bytes().find(word) != std::string::npos;
}

}  // namespace

AdaptedTemplate::AdaptedTemplate(const TemplateSource& source, const SortedJson& config,
                                 const std::tm& now)
    : source_(source),
      original_(source, config, now),
      renderer_(original_),
      tags_(ReasoningTags::of(source.text)),
      separates_reasoning_(tags_ != kThinkTags) {
  const Trials trial;
  const auto shows = [&](const Json::array_t& messages, const Json& tools, std::string_view word) {
    return has_word(renderer_.attempt(messages, tools, messages.back()["role"] != "assistant"),
                    word);
  };
  // A template that rejects the simplest trial may still accept the user's data, so leave it
  // unchanged.
  if (!shows({trial.user}, {}, "TrialQuestion")) return;

  for (const char* key : {"thinking", "reasoning", "reasoning_content"}) {
    Json thoughtful = trial.reply;
    thoughtful[key] = "TrialReasoning";
    if (shows({trial.user, thoughtful}, {}, "TrialReasoning")) reasoning_key_ = key;
  }
  // Some templates write tags of their own around no reasoning, and then the content with its tags.
  Json tagged = trial.reply;
  tagged["content"] = "<think>TrialReasoning</think>TrialAnswer";
  const std::string written =
      renderer_.attempt(Json::array({trial.user, tagged}), {}, false).bytes();
  const std::string_view reply =
      std::string_view(written).substr(written.rfind("TrialQuestion") + 1);
  separates_reasoning_ |= reply.find(kEndThink) != reply.rfind(kEndThink);

  // Each step is tried with those that run after it already in place.
  const auto add_step = [&](std::string_view step) {
    source_ = source_.with_preamble(std::string(step));
    renderer_ = ChatRenderer(source_, config, now);
  };
  rewrites_system_ = !shows({trial.system, trial.user}, {}, "TrialRules");
  if (rewrites_system_) add_step(kFoldSystem);
  rewrites_tools_ = !shows({trial.user}, trial.tools, "trial_tool");
  if (rewrites_tools_) add_step(kListTools);

  const auto shows_call = [&](const ChatRenderer& renderer) {
    const auto text = renderer.attempt(Json::array({trial.user, trial.call}), trial.tools, false);
    // Arguments that are printed as Python's dict, or quoted twice, aren't valid JSON.
    return has_word(text, "TrialArgument") && !has_word(text, "{'city'") &&
           !has_word(text, R"({\"city)");
  };
  rewrites_calls_ = !shows_call(renderer_);
  if (rewrites_calls_) {
    std::string step(kSpellCalls);
    for (const bool as_text : {true, false}) {
      for (const char* content : {"none", "message.content or ''"}) {
        const std::string reshape = fmt::format(
            kReshapeCalls,
            as_text ? "given.arguments if given.arguments is string else (given.arguments | tojson)"
                    : "given.arguments",
            content);
        if (!shows_call(ChatRenderer(source_.with_preamble(reshape), config, now))) continue;
        step = reshape;
        takes_arguments_as_text_ = as_text;
      }
    }
    add_step(step);
  }
  rewrites_results_ = !shows({trial.user, trial.call, trial.result}, trial.tools, "TrialResult");
  if (rewrites_results_) add_step(kSpellResults);
}

bool AdaptedTemplate::rewrites(const Conversation& conversation) const {
  return (rewrites_tools_ && !conversation.tools.empty()) ||
         std::ranges::any_of(conversation.messages, [&](const Json& message) {
           return (rewrites_calls_ && message.contains("tool_calls")) ||
                  (rewrites_results_ && message["role"] == "tool") ||
                  (rewrites_system_ && message["role"] == "system");
         });
}

Json AdaptedTemplate::fitted(Json message) const {
  if (separates_reasoning_ && message["role"] == "assistant" &&
      !message.contains("reasoning_content")) {
    const auto& content = message["content"].get_ref<const std::string&>();
    const std::string text = ThinkTagWriter(tags_).push(content, true);
    if (const std::optional<ReasonedText> parts = ReasonedText::of(text)) {
      message["content"] = parts->answer;
      if (!parts->reasoning.empty()) message["reasoning_content"] = parts->reasoning;
    }
  }
  if (reasoning_key_ != "reasoning_content" && message.contains("reasoning_content")) {
    message[reasoning_key_] = Json(message["reasoning_content"]);
    message.erase("reasoning_content");
  }
  if (takes_arguments_as_text_ || !message.contains("tool_calls")) return message;
  for (Json& call : message["tool_calls"]) {
    Json& arguments = call["function"]["arguments"];
    if (arguments.is_string()) arguments = parse_json(arguments.get<std::string>(), "a tool call");
  }
  return message;
}

std::string AdaptedTemplate::sample() const {
  const Trials t;
  const Json all = Json::array({t.system, t.user, t.call, t.result, t.reply, t.user});
  return renderer_.attempt(all, t.tools, true).bytes();
}

}  // namespace weft
