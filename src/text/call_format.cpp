#include "text/call_format.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

namespace weft {
namespace {

using CallStyle = CallFormat::Style;

constexpr CallFormat harmony_calls(std::string_view open, std::string_view after_name) {
  return {.signs = {"<|channel|>", "functions."},
          .style = CallStyle::kJson,
          .open = open,
          .before_name = "",
          .after_name = after_name,
          .after_arguments = "",
          .header_end = "<|message|>",
          .is_single = true};
}

constexpr CallFormat listed_calls(std::string_view sign, std::string_view open,
                                  std::string_view close) {
  return {.signs = {sign}, .open = open, .close = close, .separator = ", ", .shares_tags = true};
}

constexpr CallFormat python_calls(std::string_view sign, std::string_view open,
                                  std::string_view close, std::string_view separator) {
  return {.signs = {sign},
          .style = CallStyle::kPython,
          .open = open,
          .close = close,
          .separator = separator,
          .shares_tags = true,
          .before_name = "",
          .after_name = "(",
          .after_arguments = ")"};
}

// A template may have the signs of several, and then the first of them is its own.
constexpr CallFormat kCallFormats[] = {
    // Qwen3.5, Qwen3-Coder and Nemotron 3.
    {.signs = {"<function=", "<parameter="},
     .style = CallStyle::kTagged,
     .open = "<tool_call>\n",
     .close = "\n</tool_call>",
     .separator = "\n",
     .before_name = "<function=",
     .after_name = ">\n",
     .after_arguments = "</function>",
     .key_open = "<parameter=",
     .key_close = ">\n",
     .value_close = "\n</parameter>\n"},
    // GLM-4.7, and then GLM-4.5, which differs in its line ends.
    {.signs = {"</arg_key><arg_value>"},
     .style = CallStyle::kTagged,
     .open = "<tool_call>",
     .before_name = "",
     .after_name = "",
     .after_arguments = "</tool_call>",
     .key_open = "<arg_key>",
     .key_close = "</arg_key><arg_value>",
     .value_close = "</arg_value>"},
    {.signs = {"<arg_key>"},
     .style = CallStyle::kTagged,
     .open = "<tool_call>",
     .separator = "\n",
     .before_name = "",
     .after_name = "\n",
     .after_arguments = "</tool_call>",
     .key_open = "<arg_key>",
     .key_close = "</arg_key>\n<arg_value>",
     .value_close = "</arg_value>\n"},
    // Hermes's, which Qwen2.5 and 3, SmolLM3, Granite 4 and adapted templates have.
    {.signs = {"<tool_call>"},
     .open = "<tool_call>\n",
     .close = "\n</tool_call>",
     .separator = "\n"},
    // Weft's default template.
    {.signs = {R"('\nCall: ')"},
     .open = "\nCall: ",
     .separator = "\nCall: ",
     .shares_tags = true,
     .is_bare = true},
    // Llama 3.
    {.signs = {"<|start_header_id|>ipython"},
     .separator = "; ",
     .shares_tags = true,
     .after_name = R"(", "parameters": )",
     .is_bare = true,
     .is_single = true},
    {.signs = {"<|start_header_id|>ipython"},
     .open = "<|python_tag|>",
     .after_name = R"(", "parameters": )",
     .is_single = true},
    // Mistral's since Small 3.2, which has an id before [ARGS], and then its earlier models'.
    {.signs = {"[TOOL_CALLS]", "[ARGS]"},
     .style = CallStyle::kJson,
     .open = "[TOOL_CALLS]",
     .before_name = "",
     .after_name = "[ARGS]",
     .after_arguments = "",
     .header_end = "[ARGS]"},
    listed_calls("[TOOL_CALLS]", "[TOOL_CALLS][", "]"),
    // gpt-oss names the tool after the channel, and its template names it before.
    harmony_calls("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
    harmony_calls("<|channel|>analysis to=functions.", " <|constrain|>json<|message|>"),
    harmony_calls(" to=functions.", "<|channel|>commentary json<|message|>"),
    // Gemma 4.
    {.signs = {"<|tool_call>"},
     .style = CallStyle::kGemma,
     .open = "<|tool_call>",
     .close = "<tool_call|>",
     .before_name = "call:",
     .after_name = "",
     .after_arguments = ""},
    // DeepSeek-V3 and R1, and then V3.1.
    {.signs = {"<｜tool▁sep｜>", "```json"},
     .style = CallStyle::kJson,
     .open = "<｜tool▁calls▁begin｜>",
     .close = "<｜tool▁calls▁end｜>",
     .separator = "\n",
     .shares_tags = true,
     .before_name = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
     .after_name = "\n```json\n",
     .after_arguments = "\n```<｜tool▁call▁end｜>",
     .may_omit_close = true},
    {.signs = {"<｜tool▁sep｜>"},
     .style = CallStyle::kJson,
     .open = "<｜tool▁calls▁begin｜>",
     .close = "<｜tool▁calls▁end｜>",
     .shares_tags = true,
     .before_name = "<｜tool▁call▁begin｜>",
     .after_name = "<｜tool▁sep｜>",
     .after_arguments = "<｜tool▁call▁end｜>"},
    // LFM2, whose first templates list the tools and write no calls, and then OLMo 3.
    python_calls("<|tool_call_start|>", "<|tool_call_start|>[", "]<|tool_call_end|>", ", "),
    python_calls("<|tool_list_start|>", "<|tool_call_start|>[", "]<|tool_call_end|>", ", "),
    python_calls("<function_calls>", "<function_calls>", "</function_calls>", "\n"),
    // Phi-4-mini has two. Then come Granite 3's and Nemotron Nano 2's.
    listed_calls("<|/tool|>", "<|tool_call|>[", "]<|/tool_call|>"),
    listed_calls("<|/tool|>", "functools[", "]"),
    listed_calls("<|tool_call|>", "<|tool_call|>[", "]"),
    listed_calls("<TOOLCALL>", "<TOOLCALL>[", "]</TOOLCALL>"),
    // GLM-4 has the name in the header of its turn.
    {.signs = {"<|observation|>", "metadata"},
     .style = CallStyle::kJson,
     .separator = "<|assistant|>",
     .shares_tags = true,
     .before_name = "",
     .after_name = "\n",
     .after_arguments = "",
     .is_bare = true},
};

}  // namespace

std::vector<const CallFormat*> CallFormat::of(std::string_view source,
                                              std::string_view adapted_source) {
  std::vector<const CallFormat*> found;
  const auto add_those_in = [&](std::string_view text) {
    const auto has = [&](std::string_view sign) { return text.find(sign) != std::string::npos; };
    for (const CallFormat& format : kCallFormats) {
      if (std::ranges::all_of(format.signs, has) && std::ranges::count(found, &format) == 0)
        found.push_back(&format);
    }
  };
  add_those_in(source);
  add_those_in(adapted_source);
  // A template in a format that isn't known is taken to have Hermes's, which is the commonest.
  if (found.empty()) add_those_in("<tool_call>");
  return found;
}

std::vector<Tool> Tool::list(const Json& tools) {
  std::vector<Tool> found;
  for (const Json& tool : tools) {
    const Json& function = tool.contains("function") ? tool["function"] : tool;
    if (!function.contains("name") || !function["name"].is_string()) continue;
    const auto& name = function["name"].get_ref<const std::string&>();
    const bool has_schema = function.contains("parameters") && !function["parameters"].is_null();
    if (name.empty()) continue;
    found.push_back({name, has_schema ? &function["parameters"] : nullptr,
                     function.contains("strict") && function["strict"] == true});
  }
  return found;
}

const Json* find_reference(const Json& schema, std::string_view reference) try {
  if (!reference.starts_with('#')) return nullptr;
  // It is the fragment of a URI, in which %20 is a space.
  std::string pointer;
  for (size_t i = 1; i < reference.size(); ++i) {
    uint8_t byte = reference[i];
    if (byte == '%' && i + 2 < reference.size()) {
      const char* digits = reference.data() + i + 1;
      if (std::from_chars(digits, digits + 2, byte, 16).ptr != digits + 2) return nullptr;
      i += 2;
    }
    pointer += static_cast<char>(byte);
  }
  return &schema.at(Json::json_pointer(pointer));
} catch (const Json::exception&) {
  return nullptr;
}

}  // namespace weft
