#include "text/template_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/input.h"
#include "core/units.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

// A preamble sets `start` and `end`. The header ends before the reply's leading space, so that a
// prompt has the same tokens alone as it has before a reply.
constexpr std::string_view kDefaultTemplate = R"({{- start }}
{%- if tools %}
  {{- 'Tools: ' + tools | tojson + '\n\n' }}
{%- endif %}
{%- for message in messages %}
  {{- message.role | capitalize + ':' }}
  {%- if message.role == 'assistant' %}
    {%- generation %}
      {%- if message.content %}{{ ' ' + message.content }}{% endif %}
      {%- for call in message.tool_calls or [] %}
        {{- '\nCall: ' + (call.function or call) | tojson }}
      {%- endfor %}
      {{- end }}
    {%- endgeneration %}
  {%- else %}
    {{- ' ' + message.content }}
  {%- endif %}
  {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}
)";

// JSON is valid Jinja, except for null. A string stays inside its quotes, whatever it holds.
std::string jinja_literal(const Json& value) {
  if (value.is_null()) return "none";
  if (!value.is_structured()) return to_json_line(value);
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items())
    items.push_back((value.is_object() ? to_json_line(key) + ": " : "") + jinja_literal(item));
  return value.is_object() ? fmt::format("{{{} }}", fmt::join(items, ", "))
                           : fmt::format("[{}]", fmt::join(items, ", "));
}

}  // namespace

TemplateSource TemplateSource::with_preamble(const std::string& lines) const {
  return {lines + text, name, first_line - static_cast<int>(std::ranges::count(lines, '\n'))};
}

TemplateSource default_template(const Path& folder, const Tokenizer& tokenizer) {
  const std::optional<int32_t> end = tokenizer.eos();
  if (!end) {
    refuse("{} has no chat template and no end token. Set eos_token in its tokenizer_config.json.",
           folder.string());
  }
  const std::vector<int32_t> around = tokenizer.encode("", {.add_special = true});
  const bool has_start = !around.empty() && around[0] == tokenizer.bos();
  return {fmt::format("{{%- set start, end = {}, {} %}}\n{}",
                      to_json_line(has_start ? tokenizer.token(around[0]) : ""),
                      to_json_line(tokenizer.token(*end)), kDefaultTemplate),
          "the default chat template"};
}

TemplateSource read_template(const Path& file) {
  std::string text = read_text(file, kMiB);
  if (text.empty()) refuse("{} is empty, and should hold a chat template.", file.string());
  return {std::move(text), file.string()};
}

// As in Transformers, template files hide those in the config.
std::optional<TemplateSource> find_template(const Path& folder, const SortedJson& config,
                                            const std::string& name) {
  const Path main_file = folder / "chat_template.jinja";
  const Path file =
      name == "default" ? main_file : folder / "additional_chat_templates" / (name + ".jinja");
  if (std::filesystem::exists(file)) return read_template(file);
  if (std::filesystem::exists(main_file)) return std::nullopt;
  SortedJson listed = config.value("chat_template", SortedJson());
  Path holder = folder / "tokenizer_config.json";
  // Some multimodal models have only their processor's.
  if (listed.is_null() && std::filesystem::exists(folder / "chat_template.json")) {
    holder = folder / "chat_template.json";
    listed = read_tokenizer_object(holder).value("chat_template", SortedJson());
  }
  if (listed.is_null()) return std::nullopt;

  const std::string place = "the chat template in " + holder.string();
  const auto source = [&](const SortedJson& text) {
    if (!text.is_string()) refuse("{} should be a string.", place);
    return TemplateSource{text, place};
  };
  if (!listed.is_array()) return name == "default" ? std::optional(source(listed)) : std::nullopt;
  for (const SortedJson& entry : listed) {
    if (entry.is_object() && entry.value("name", SortedJson()) == name) {
      return source(entry.value("template", SortedJson()));
    }
  }
  if (name == "default") refuse("{} is a list in which none is named \"default\".", place);
  return std::nullopt;
}

// Jinja drops the line end that closes a file, and the spaces before a tag that opens a line.
std::string embeddable(std::string_view source) {
  if (source.ends_with('\n')) source.remove_suffix(1);
  if (source.ends_with('\r')) source.remove_suffix(1);
  return std::string(source) + "{{ '' }}";
}

std::string join_templates(const std::string& plain, const std::string& for_tools) {
  return "{% if tools %}\n" + embeddable(for_tools) + "{% else %}\n" + embeddable(plain) +
         "{% endif %}";
}

void check_template_argument(const std::string& name) {
  static const std::set<std::string> kTaken = {"messages", "tools", "add_generation_prompt",
                                               "true",     "false", "none",
                                               "True",     "False", "None",
                                               "not",      "self"};
  const auto fits = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  if (name.empty() || !std::ranges::all_of(name, fits) || (name[0] >= '0' && name[0] <= '9') ||
      kTaken.contains(name)) {
    refuse("{} can't be an argument of a chat template. Use a name such as enable_thinking.",
           to_json_line(name.substr(0, 40)));
  }
}

Json parse_template_arguments(const std::vector<std::string>& given) {
  Json arguments = Json::object();
  for (const std::string& pair : given) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos || !Json::accept(pair.substr(equals + 1))) {
      refuse(
          "--template-arg {}: write KEY=JSON, as in enable_thinking=false. Text needs its double "
          "quotes, as in 'date_string=\"1 May 2025\"'.",
          pair);
    }
    check_template_argument(pair.substr(0, equals));
    arguments[pair.substr(0, equals)] = parse_json(pair.substr(equals + 1), "--template-arg");
  }
  return arguments;
}

std::string defaults_preamble(const Json& arguments) {
  std::string lines;
  for (const auto& [name, value] : arguments.items()) {
    // Transformers sets `documents` to none when it is given none.
    lines += fmt::format("{{%- if {0} is {1} %}}{{%- set {0} = {2} %}}{{%- endif %}}\n", name,
                         name == "documents" ? "none" : "not defined", jinja_literal(value));
  }
  return lines;
}

}  // namespace weft
