#include "grammar/reply_grammar.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "grammar/regex.h"
#include "grammar/schema_grammar.h"
#include "text/call_format.h"
#include "text/literal_reader.h"

namespace weft::grammar {
namespace {

using Calls = ReplyRules::Calls;

constexpr int64_t kStepsToCompile = 24'000'000;

std::vector<Tool> tools_of(const ReplyFormat& format) {
  return format.tools && !format.calls.empty() ? Tool::list(*format.tools) : std::vector<Tool>();
}

class ReplyCompiler {
 public:
  ReplyCompiler(const ReplyRules& rules, const ReplyFormat& format, const Vocabulary& vocabulary)
      : rules_(rules), format_(format), vocabulary_(vocabulary), tools_(tools_of(format)) {}

  Grammar compile() && {
    // gpt-oss's format has a tag before the answer, and no whitespace between messages.
    const std::string_view header = format_.reasoning != nullptr ? format_.reasoning->answer : "";
    const NodeId gap = header.empty() ? b_.repeat(b_.one_of(" \n"), 0, 2) : kNothing;
    const NodeId call_list = calls();
    std::vector<NodeId> answers = {b_.sequence({gap, call_list})};
    if (rules_.calls != Calls::kRequired && rules_.schema) {
      const NodeId json =
          compile_schema(rules_.schema_name, rules_.schema.get(), {}, values_.json());
      answers.push_back(b_.sequence({gap, tag(header), json}));
    } else if (rules_.calls != Calls::kRequired) {
      const NodeId text = free_text(call_openings());
      answers.push_back(b_.sequence({tag(header), text}));
      const NodeId line_end = format_.calls[0]->is_bare ? b_.literal("\n") : kNothing;
      if (header.empty()) answers.push_back(b_.sequence({text, line_end, call_list}));
    }
    const NodeId root = b_.sequence({reasoning(gap), b_.choice(std::move(answers))});

    const std::vector<bool> productive = b_.find_productive();
    for (const auto& [name, node] : schema_nodes_) {
      if (!productive[node]) refuse("{}: no value fits it.", name);
    }
    return std::move(b_).finish(root);
  }

 private:
  using Style = CallFormat::Style;
  static constexpr NodeId kNothing = GrammarBuilder::kEmpty;

  NodeId tag(std::string_view text) {
    const auto [entry, is_new] = tags_.try_emplace(text);
    if (is_new) entry->second = b_.literal(vocabulary_.marked(text));
    return entry->second;
  }

  NodeId free_text(const std::vector<std::string>& without) {
    return b_.text(text_without(without, budget_));
  }

  NodeId compile_schema(const std::string& name, const Json* schema, Schemas also,
                        const Notation& notation) try {
    if (schema != nullptr) also.push_back(&reader_.read(*schema));
    return schema_nodes_.emplace_back(name, values_.compile(also, notation)).second;
  } catch (const InputError& error) {
    refuse("{}: {}", name, error.what());
  }

  NodeId reasoning(NodeId gap) {
    if (!format_.starts_in_reasoning && !format_.may_reason) return kNothing;
    const ReasoningTags& tags = *format_.reasoning;
    const NodeId rest = b_.sequence({free_text({std::string(tags.close)}), tag(tags.close)});
    return format_.starts_in_reasoning ? rest
                                       : b_.optional(b_.sequence({gap, tag(tags.open), rest}));
  }

  // The words that begin a call, which other text therefore can't have.
  std::vector<std::string> call_openings() const {
    std::vector<std::string> openings;
    for (const CallFormat* format : format_.calls) {
      if (!format->is_bare) {
        openings.emplace_back(stripped(format->open));
        continue;
      }
      for (const Tool& tool : tools_) {
        openings.emplace_back(stripped(fmt::format("{}{}{}{}{{", format->open, format->before_name,
                                                   tool.name, format->after_name)));
      }
    }
    return openings;
  }

  NodeId calls() {
    if (rules_.calls == Calls::kRequired && tools_.empty())
      refuse("a tool call is required, and there are no tools.");
    if (rules_.calls == Calls::kNone || tools_.empty()) return GrammarBuilder::kNever;
    // A family may have several forms, which have the same signs and the same style.
    const CallFormat& own = *format_.calls[0];
    const Notation& notation = argument_notation(own);
    std::vector<NodeId> forms;
    for (const CallFormat* format : format_.calls) {
      if (format->signs == own.signs) forms.push_back(calls(*format, notation));
    }
    return b_.choice(std::move(forms));
  }

  NodeId calls(const CallFormat& format, const Notation& notation) {
    const bool is_required = rules_.calls == Calls::kRequired;
    std::vector<NodeId> options;
    for (const Tool& tool : tools_) {
      if (is_required && !rules_.tool.empty() && tool.name != rules_.tool) continue;
      const bool is_checked = is_required || tool.is_strict;
      const NodeId arguments = compile_schema(
          fmt::format("the parameters of the tool {}", json_quoted(tool.name)),
          is_checked ? tool.parameters : nullptr,
          {is_checked && tool.parameters == nullptr ? &empty_object_ : &any_object_}, notation);
      std::string name(tool.name);
      if (format.style == Style::kObject) {
        name = json_quoted(name);
        name = name.substr(1, name.size() - 2);
      }
      options.push_back(b_.sequence({b_.literal(name), tag(format.after_name), arguments}));
    }
    if (options.empty()) refuse("there is no tool named {}.", json_quoted(rules_.tool));

    const auto tagged = [&](NodeId inside) {
      return b_.sequence({tag(format.open), inside, tag(format.close)});
    };
    NodeId call = b_.sequence(
        {tag(format.before_name), b_.choice(std::move(options)), tag(format.after_arguments)});
    if (!format.shares_tags) call = tagged(call);
    const int32_t more = rules_.parallel_calls && !format.is_single ? kMany : 0;
    const NodeId list =
        b_.sequence({call, b_.repeat(b_.sequence({tag(format.separator), call}), 0, more)});
    return format.shares_tags ? tagged(list) : list;
  }

  const Notation& argument_notation(const CallFormat& format) {
    const auto keep = [&](const Notation& notation) -> const Notation& {
      return notations_.emplace_back(notation);
    };
    const auto raw_until = [&](std::string_view end) {
      raw_text_ = text_without(std::vector{std::string(end)}, budget_);
      return &raw_text_;
    };
    Notation python = values_.json();
    python.has_python_words = true;
    switch (format.style) {
      case Style::kGemma:
        return keep({.open = tag("{"),
                     .close = tag("}"),
                     .separator = tag(","),
                     .key_close = tag(":"),
                     .has_bare_keys = true,
                     .quote = tag(kGemmaQuote),
                     .raw_text = raw_until(kGemmaQuote)});
      case Style::kPython:
        return keep({.separator = tag(", "),
                     .key_close = tag("="),
                     .has_bare_keys = true,
                     .inner = &keep(python)});
      case Style::kTagged: {
        Notation argument = python;
        argument.quote = kNothing;
        argument.raw_text = raw_until(stripped(format.value_close));
        argument.inner = &keep(python);
        return keep({.key_open = tag(format.key_open),
                     .key_close = tag(format.key_close),
                     .value_close = tag(format.value_close),
                     .has_bare_keys = true,
                     .inner = &keep(argument)});
      }
      default:
        return values_.json();
    }
  }

  const ReplyRules& rules_;
  const ReplyFormat& format_;
  const Vocabulary& vocabulary_;
  const std::vector<Tool> tools_;
  const Schema any_object_{.types = kObject};
  const Schema empty_object_{.types = kObject, .lists_properties = true};

  Budget budget_{kStepsToCompile};
  GrammarBuilder b_{budget_};
  SchemaReader reader_{budget_};
  SchemaGrammar values_{b_};
  std::deque<Notation> notations_;
  Automaton raw_text_;
  std::map<std::string_view, NodeId> tags_;
  std::vector<std::pair<std::string, NodeId>> schema_nodes_;  // With their names, for messages.
};

}  // namespace

bool restricts(const ReplyRules& rules, const ReplyFormat& format) {
  if (rules.schema || rules.calls == Calls::kRequired) return true;
  const std::vector<Tool> tools = tools_of(format);
  return !tools.empty() && (rules.calls == Calls::kNone || !rules.parallel_calls ||
                            std::ranges::any_of(tools, &Tool::is_strict));
}

Grammar reply_grammar(const ReplyRules& rules, const ReplyFormat& format,
                      const Vocabulary& vocabulary) {
  return ReplyCompiler(rules, format, vocabulary).compile();
}

}  // namespace weft::grammar
