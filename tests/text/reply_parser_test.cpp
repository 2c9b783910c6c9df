#include "text/reply_parser.h"

#include "support/chat_model.h"
#include "text/utf8.h"

namespace weft {

void PrintTo(const ReplyParts& parts, std::ostream* out) {
  *out << "reasoning " << Json(parts.reasoning) << ", content " << Json(parts.content);
  for (const ToolCall& call : parts.tool_calls) *out << ", " << call.name << call.arguments;
}

namespace {

const Json kTools = Json::parse(R"([
  {"type": "function", "function": {"name": "find", "description": "Finds", "parameters": {
    "type": "object", "properties": {}}}},
  {"type": "function", "function": {"name": "find_loom", "description": "Finds", "parameters": {
    "type": "object", "$defs": {"Code": {"enum": ["12", "13"]}}, "properties": {
      "code": {"type": "string", "description": "Looks like a number"},
      "days": {"type": "integer", "description": "How long"},
      "extra": {"type": "object", "description": "More"},
      "kind": {"$ref": "#/$defs/Code", "type": "string", "description": "Which"},
      "list": {"type": "array", "description": "Some"},
      "open": {"type": "boolean", "description": "Whether"},
      "town": {"type": "string", "description": "Where"}}}}}])");

const Json kArguments = Json::parse(R"({"code": "42", "days": -3, "extra": {"k": "v", "n": 1.5},
    "kind": "12", "list": [1, "x", null, []], "open": true, "town": " Å \"b\" it's {\n  z"})");

// The parts are the same whether the text comes whole, byte by byte, or in any two pieces.
ReplyParts parse_reply(const ReplyFormat& format, std::string_view text) {
  const auto in_pieces = [&](size_t first, size_t others) {
    ReplyParser parser(format);
    ReplyParts all;
    for (size_t at = 0, size = first; at < text.size(); at += size, size = others) {
      const ReplyParts parts = parser.push(text.substr(at, size));
      EXPECT_EQ(utf8::unfinished_size(parts.content) + utf8::unfinished_size(parts.reasoning), 0);
      all += parts;
    }
    return all += parser.finish();
  };
  const ReplyParts whole = in_pieces(1, 1);
  for (size_t cut = 1; cut <= text.size() && !testing::Test::HasFailure(); ++cut)
    EXPECT_EQ(in_pieces(cut, text.size()), whole) << "cut at " << cut << " of " << text;
  return whole;
}

ReplyFormat format_of(std::string_view source) {
  return {.reasoning = &ReasoningTags::of(source),
          .calls = CallFormat::of(source, source),
          .tools = std::make_shared<const Json>(kTools)};
}

struct RealTemplate {
  std::string name;
  bool takes_two_calls = true, takes_text_with_calls = true;
  Json arguments;
};

void PrintTo(const RealTemplate& given, std::ostream* out) { *out << given.name; }

class RoundTrip : public testing::TestWithParam<RealTemplate> {};

TEST_P(RoundTrip, WhatATemplateWritesParsesBackToTheTurn) {
  const RealTemplate& given = GetParam();
  const std::string source = test::published_template(given.name);
  if (source.empty() && given.name != "default") GTEST_SKIP() << "TRL isn't installed";
  const test::ChatModel model(source);
  const auto check = [&](const std::string& reasoning, const std::string& content, int calls) {
    Json turn = {{"role", "assistant"}, {"content", content}};
    if (!reasoning.empty()) turn["reasoning_content"] = reasoning;
    ReplyParts expected{reasoning, content};
    for (int i = 0; i < calls; ++i) {
      const Json function = {{"name", i == 0 ? "find_loom" : "find"},
                             {"arguments", i == 0 ? kArguments : Json::object()}};
      turn["tool_calls"].push_back(
          {{"id", "call00001"}, {"type", "function"}, {"function", function}});
      expected.tool_calls.push_back({function["name"], function["arguments"].dump()});
    }
    const std::string text = model.tokenizer.decode(model.reply(turn, kTools, given.arguments));
    ReplyParts parts = parse_reply(model.format(kTools, given.arguments), text);
    for (ToolCall& call : parts.tool_calls) call.arguments = Json::parse(call.arguments).dump();
    parts.content = stripped(parts.content);  // Some templates end a turn with a new line.
    EXPECT_EQ(parts, expected) << text;
  };
  check("", "It is <b>here</b>:\n\n{\"name\": \"Åsa\"}", 0);
  check("Let me see.\n\nSo <it> is.", "Yes.", 0);
  check("", "", 1);
  check("I should look.", "", given.takes_two_calls ? 2 : 1);
  if (given.takes_text_with_calls) check("", "I will look.", 1);
}

const Json kThinking = {{"enable_thinking", true}, {"thinking", true}};

INSTANTIATE_TEST_SUITE_P(, RoundTrip,
                         testing::ValuesIn(std::vector<RealTemplate>{
                             {"default"},
                             {"smollm2"},
                             {"gemma3"},
                             {"phi4_mini"},
                             {"mistral_v3"},
                             {"qwen2_5"},
                             {"qwen3"},
                             {"qwen3_thinking_2507"},
                             {"qwen3_5_think"},
                             {"qwen3_8"},
                             {"qwen3_coder"},
                             {"qwen3_coder_v2"},
                             {"nemotron_3_nano"},
                             {"llama3_1", false},
                             {"llama3_2", false},
                             {"mistral_medium_3_5"},
                             {"gptoss", false, false},
                             {"gemma4"},
                             {"gemma4_v10", true, true, kThinking},
                             {"glm4moe"},
                             {"glm4_7"},
                             {"deepseekv3"},
                             {"deepseekv3_v4"},
                             {"deepseekv3_v5", true, true, kThinking},
                             {"lfm2"},
                             {"lfm2_2_5"},
                             {"lfm2_2_5_v3"},
                             {"olmo3_instruct"},
                             {"olmo3_think"}}),
                         testing::PrintToStringParamName());

TEST(ReplyParser, ReadsTheFormsThatModelsWriteAndTheirTemplatesDoNot) {
  const std::pair<std::string_view, std::string> cases[] = {
      {"<tool_call>", R"(<tool_call>{"arguments":{"days":2},"name":"find"}</tool_call>)"},
      {"<tool_call>", R"(<tool_call> {"name": "find", "arguments": "{\"days\": 2}"} </tool_call>)"},
      {"<|start_header_id|>ipython",
       R"(<|python_tag|>{"type": "function", "name": "find", "parameters": {"days": 2}})"},
      {"[TOOL_CALLS]", R"([TOOL_CALLS] [{"name": "find", "arguments": {"days": 2}, "id": "a"}])"},
      {"[TOOL_CALLS] [ARGS]", R"([TOOL_CALLS]find[CALL_ID]abcdefghi[ARGS]{"days": 2})"},
      {"<|channel|>analysis<|message|> to=functions.",
       R"(<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"days":2})"},
      {"<|/tool|>", R"(<|tool_call|>[{"name": "find", "arguments": {"days": 2}}]<|/tool_call|>)"},
      {"<|/tool|>", R"(functools[{"name": "find", "arguments": {"days": 2}}])"},
      {"<|tool_call|>", R"(<|tool_call|>[{"name": "find", "arguments": {"days": 2}}])"},
      {"<TOOLCALL>", R"(<TOOLCALL>[{"name": "find", "arguments": {"days": 2}}]</TOOLCALL>)"},
      {"<|tool_list_start|>", "<|tool_call_start|>[find(days = 2)]<|tool_call_end|>"},
      {"<|observation|> metadata", "find\n{\"days\": 2}"}};
  for (const auto& [source, text] : cases) {
    const ReplyParts expected{.tool_calls = {{"find", R"({"days": 2})"}}};
    EXPECT_EQ(parse_reply(format_of(source), text), expected) << text;
  }
}

TEST(ReplyParser, ACallThatIsCutOffOrMalformedIsContent) {
  const std::pair<std::string_view, std::string> calls[] = {
      {"<tool_call>", "<tool_call>\n{\"name\": \"find\", \"arguments\": {\"a\": 1}}\n</tool_call>"},
      {"<function= <parameter=",
       "<tool_call>\n<function=find>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"},
      {"<|tool_call>", R"(<|tool_call>call:find{a:<|"|>x<|"|>}<tool_call|>)"},
      {"<function_calls>", "<function_calls>find(a='x')</function_calls>"}};
  for (const auto& [source, call] : calls) {
    const ReplyFormat format = format_of(source);
    ASSERT_EQ(parse_reply(format, call).tool_calls.size(), 1) << call;
    for (size_t size = 0; size < call.size(); ++size) {
      ReplyParser parser(format);
      const std::string text = "See: " + call.substr(0, size);
      ReplyParts parts = parser.push(text);
      EXPECT_EQ(parts += parser.finish(), ReplyParts{.content = text});
    }
  }
  const std::string deep = std::string(200, '[') + std::string(200, ']');
  for (const std::string& inside : std::vector<std::string>{
           "", "hello", R"({"name": "lose", "arguments": {}})",
           R"({"name": "find", "arguments": 1})", R"({"name": "find", "arguments": {"a": 01}})",
           R"({"arguments": {}})", R"({"name": "find", "arguments": {"a": "\ud800"}})",
           R"({"name": "find", "arguments": {"a": )" + deep + "}}"}) {
    const std::string text = "Use <tool_call>" + inside + "</tool_call> for it. ";
    EXPECT_EQ(parse_reply(format_of("<tool_call>"), text), ReplyParts{.content = text});
  }
}

TEST(ReplyParser, ACallWithoutTagsMustBeginALineAndEndTheReply) {
  const std::string call = R"({"name": "find", "parameters": {}})";
  for (const std::string& text : {"Write " + call, call + " is a call.", "```\n" + call + "\n```"})
    EXPECT_EQ(parse_reply(format_of("<|start_header_id|>ipython"), text),
              ReplyParts{.content = text});
}

TEST(ReplyParser, TextAroundCallsIsKept) {
  const std::string call = "<tool_call>{\"name\": \"find\"}</tool_call>";
  EXPECT_EQ(parse_reply(format_of("<tool_call>"),
                        "<think>" + call + "</think>A\n" + call + "\nB <think>"),
            (ReplyParts{call, "A\nB <think>", {{"find", "{}"}}}));
  EXPECT_EQ(parse_reply(format_of("<|channel|>analysis<|message|>"),
                        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
                        "<|channel|>final<|message|>Done."),
            ReplyParts{.content = "Wait.\n\nDone."});
  EXPECT_EQ(parse_reply({}, " <think>" + call), ReplyParts{.content = " <think>" + call});
}

TEST(ReplyParser, TextIsNotHeldBackOnceItCannotBeACall) {
  ReplyParser parser(format_of("<|start_header_id|>ipython <tool_call>"));
  EXPECT_EQ(parser.push(R"({"town": "Os)").content, R"({"town": "Os)");
  EXPECT_EQ(parser.push("lo <tool").content, "lo");
  EXPECT_EQ(parser.push("box").content, " <toolbox");
}

TEST(ReplyParser, AnArgumentWithoutQuotesIsTypedByItsSchema) {
  ReplyFormat format = format_of("<arg_key>");
  format.tools = std::make_shared<const Json>(Json::parse(R"([{"name": "f", "parameters": {
      "$ref": "#/$defs/F", "$defs": {"F": {"properties": {
        "a": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "b": {"type": "number"}}}}}}])"));
  const auto typed = [&](std::string_view key, std::string_view text) {
    const std::string call = fmt::format(
        "<tool_call>f<arg_key>{}</arg_key><arg_value>{}</arg_value></tool_call>", key, text);
    return parse_reply(format, call).tool_calls.at(0).arguments;
  };
  EXPECT_EQ(typed("a", "null"), R"({"a": null})");
  EXPECT_EQ(typed("a", "12"), R"({"a": "12"})");
  EXPECT_EQ(typed("a", "x</arg_value>y"), R"({"a": "x</arg_value>y"})");
  EXPECT_EQ(typed("b", "123456789012345678901.50"), R"({"b": 123456789012345678901.50})");
  EXPECT_EQ(typed("b", "many"), R"({"b": "many"})");
  EXPECT_EQ(typed("c", "[True]"), R"({"c": [true]})");
}

}  // namespace
}  // namespace weft
