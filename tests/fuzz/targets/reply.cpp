// The input is a reply's text, in any family's format, and it is accepted if it has a call. Its
// parts must not depend on how it is cut, and each call's arguments must be a JSON object.

#include <nlohmann/json.hpp>

#include "fuzz/targets.h"
#include "text/reply_parser.h"
#include "text/utf8.h"

void weft::fuzz::reply(std::string_view bytes) {
  constexpr std::string_view kSigns =
      "<function= <parameter= <arg_key> <tool_call> <|start_header_id|>ipython [TOOL_CALLS] [ARGS] "
      "<|channel|> functions. <|tool_call> <|tool_call_start|> <function_calls> <|/tool|>";
  static const auto kTools = std::make_shared<const Json>(Json::parse(
      R"([{"name": "f", "parameters": {"properties": {"a": {"type": ["string", "null"]}}}}])"));
  static const auto kCalls = CallFormat::of(kSigns, kSigns);
  const std::string text = utf8::repair(bytes);
  const ReplyFormat format{.reasoning = &ReasoningTags::of(text), .calls = kCalls, .tools = kTools};

  ReplyParser at_once(format), bytewise(format);
  ReplyParts whole = at_once.push(text), pieces;
  whole += at_once.finish();
  for (const char byte : text) pieces += bytewise.push({&byte, 1});
  pieces += bytewise.finish();
  if (pieces != whole) fail("the parts depend on the pieces");
  for (const ToolCall& call : whole.tool_calls) {
    if (!call.arguments.starts_with('{') || !Json::accept(call.arguments))
      fail("these aren't arguments: {}", call.arguments);
  }
  if (whole.tool_calls.empty()) refuse("it has no call.");
}
