#pragma once

// Where a chat template's Jinja comes from, and how it is written back.

#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "text/tokenizer.h"

namespace weft {

struct TemplateSource {
  std::string text;
  std::string name;    // For messages.
  int first_line = 1;  // Less than 1 where weft has put lines before the template's own.

  TemplateSource with_preamble(const std::string& lines) const;
};

TemplateSource read_template(const Path& file);
// `name` is "default" or "tool_use", and `config` is the folder's tokenizer_config.json.
std::optional<TemplateSource> find_template(const Path& folder, const SortedJson& config,
                                            const std::string& name);
// For a model that has none.
TemplateSource default_template(const Path& folder, const Tokenizer& tokenizer);

// Rewrites a template so that it renders the same when it is nested in a block of another.
std::string embeddable(std::string_view source);
// One template that is `for_tools` when it is given tools, and otherwise `plain`.
std::string join_templates(const std::string& plain, const std::string& for_tools);

// Parses the KEY=JSON values of --template-arg into one object.
Json parse_template_arguments(const std::vector<std::string>& given);
// Refuses a name that isn't a valid variable name, or that the conversation itself sets.
void check_template_argument(const std::string& name);
// Jinja that gives each of `arguments` its value, unless the caller gives another.
std::string defaults_preamble(const Json& arguments);

}  // namespace weft
