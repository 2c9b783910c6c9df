#include "text/chat_renderer.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/replies.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

using jinja::Text;
using jinja::Value;

bool is_assistant_message(const Value& item) {
  const Value* role = item.is<jinja::Dict>() ? find(item.entries(), "role") : nullptr;
  return role != nullptr && role->is<Text>() && role->text().bytes() == "assistant";
}

}  // namespace

Value to_jinja(const Json& json, jinja::Tags tags) {
  if (json.is_string()) return Text(json.get_ref<const std::string&>(), tags);
  if (json.is_boolean()) return json.get<bool>();
  if (json.is_array()) {
    jinja::Items items;
    for (const Json& item : json) items.push_back(to_jinja(item, tags));
    return items;
  }
  if (json.is_object()) {
    jinja::Entries entries;
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(Text(key, tags), to_jinja(item, tags));
    }
    return entries;
  }
  if (!json.is_number()) return jinja::None{};
  const bool is_huge = json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX;
  return json.is_number_float() || is_huge ? Value(json.get<double>()) : json.get<int64_t>();
}

// A plain role counts as the template's own text, since some build a special token around it.
Value message_value(const Json& message) {
  const auto found = message.find("role");
  if (found == message.end() || !found->is_string()) {
    refuse("each message should be an object with a \"role\".");
  }
  const auto& role = found->get_ref<const std::string&>();
  const bool is_plain = role.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
  const jinja::Tags tags = role == "assistant" ? kFromReply : kFromPrompt;
  jinja::Entries entries;
  for (const auto& [key, item] : message.get_ref<const Json::object_t&>()) {
    entries.emplace_back(Text(key, tags), to_jinja(item, is_plain && key == "role" ? 0 : tags));
  }
  return entries;
}

ChatRenderer::ChatRenderer(const TemplateSource& source, const SortedJson& config,
                           const std::tm& now)
    : program_(source.text, source.name, source.first_line), now_(now) {
  for (auto& [name, text] : named_tokens(config)) tokens_.emplace_back(name, Text(text));
}

Text ChatRenderer::render(const Json& messages, const Json& tools, const Json& arguments,
                          bool add_generation_prompt) const {
  jinja::Items items;
  for (const Json& message : messages) items.push_back(message_value(message));
  return render_values(std::move(items), tools, arguments, add_generation_prompt);
}

Text ChatRenderer::render_values(jinja::Items messages, const Json& tools, const Json& arguments,
                                 bool add_generation_prompt) const {
  jinja::Variables variables = {{"messages", std::move(messages)},
                                {"tools", to_jinja(tools, kFromPrompt)},
                                {"documents", jinja::None{}},
                                {"add_generation_prompt", add_generation_prompt}};
  for (const auto& [name, text] : tokens_) variables.emplace_back(name, text.borrow());
  if (arguments.is_object()) {
    // If two variables have the same name, the later one wins.
    for (const auto& [name, value] : arguments.get_ref<const Json::object_t&>())
      variables.emplace_back(name, to_jinja(value, kFromPrompt));
  }
  return program_.render(std::move(variables), {.marks_pass = is_assistant_message, .now = now_});
}

Text ChatRenderer::attempt(const Json& messages, const Json& tools,
                           bool add_generation_prompt) const {
  try {
    return render(messages, tools, {}, add_generation_prompt);
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace weft
