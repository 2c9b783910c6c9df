#include "text/jinja/template.h"

#include <algorithm>
#include <deque>

#include "core/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/expression_parser.h"
#include "text/jinja/printing.h"
#include "text/utf8.h"

namespace weft::jinja {
namespace {

constexpr size_t kMaxSourceBytes = 1 << 20;

// One rendering. A refusal abandons it, so nothing is restored on the way out.
class Interpreter {
 public:
  Interpreter(Variables variables, const RenderOptions& options, int& line)
      : options_(options), line_(line), globals_(std::move(variables)) {}

  Text capture(const Node& body) {
    Text outer = std::exchange(out_, {});
    run(body);
    return std::exchange(out_, std::move(outer));
  }

 private:
  enum class Flow { kOn, kBreak, kContinue };

  // Variables that `work` sets are discarded afterwards.
  template <class Work>
  auto in_scope(const Work& work) {
    const size_t size = locals_.size();
    const std::optional<size_t> outer = std::exchange(scope_, size);
    auto result = work();
    locals_.resize(size);
    scope_ = outer;
    return result;
  }

  static Value* find_in(Variables& variables, size_t first, std::string_view name) {
    Budget::spend_on_bytes((variables.size() - first) * (1 + name.size() / 16));
    for (size_t i = variables.size(); i-- > first;) {
      if (variables[i].first == name) return &variables[i].second;
    }
    return nullptr;
  }

  Value look_up(std::string_view name) {
    if (const Value* local = find_in(locals_, frame_, name)) return *local;
    if (const Value* global = find_in(globals_, 0, name)) return *global;
    return is_function(name) ? Value(Callable{}) : Undefined{name};
  }

  void define(std::string_view name, Value value) {
    Variables& variables = scope_ ? locals_ : globals_;
    if (Value* old = find_in(variables, scope_.value_or(0), name)) {
      *old = std::move(value);
    } else {
      variables.emplace_back(name, std::move(value));
    }
  }

  void bind(const Node& target, Value value) {
    if (target.kind == Node::kVariable) return define(target.name, std::move(value));
    if (target.kind == Node::kAttribute) {
      const Value owner = evaluate(target.children[0]);
      if (!owner.is<Namespace>()) owner.refuse_as("a namespace");
      return assign(*owner.get<Namespace>()->entries, Text(target.name), std::move(value));
    }
    const auto list = value.sequence();
    if (list->items.size() != target.children.size()) {
      refuse("it unpacks {} values into {} names", list->items.size(), target.children.size());
    }
    for (size_t i = 0; i < list->items.size(); ++i) bind(target.children[i], list->items[i]);
  }

  // `set ns.list = ns.list + [item]` is how a template builds a list, which would take quadratic
  // time if each step made a copy.
  static bool adds_to(const Node& target, const Node& value) {
    if (target.kind != Node::kAttribute || value.kind != Node::kBinary ||
        value.op != Operator::kAdd)
      return false;
    const Node& left = value.children[0];
    return value.children[1].kind == Node::kList && left.kind == Node::kAttribute &&
           left.name == target.name && left.children[0].kind == Node::kVariable &&
           left.children[0].name == target.children[0].name;
  }

  Value extended(const Node& target, const Node& items) {
    Value list = evaluate(target);
    const Value more = evaluate(items);
    bind(target, None{});  // The namespace lets go of the list, until it is set again.
    return list.extend_in_place(more) ? list : apply(Operator::kAdd, list, more);
  }

  Flow run(const Node& node) {
    const Descent descent(depth_);
    Budget::spend(1);
    line_ = node.line;
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Node::kBlock:
        for (const Node& part : parts) {
          if (const Flow flow = run(part); flow != Flow::kOn) return flow;
        }
        break;
      case Node::kIf:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i])) return run(parts[i + 1]);
        }
        break;
      case Node::kGeneration: {
        const size_t begin = out_.size();
        in_scope([&] { return run(parts[0]); });
        out_.add_tags(kGenerated, begin, out_.size());
        break;
      }
      case Node::kOutput:
        print(evaluate(parts[0]), out_);
        break;
      case Node::kSet:
        bind(parts[0], adds_to(parts[0], parts[1]) ? extended(parts[0], parts[1].children[1])
                                                   : evaluate(parts[1]));
        break;
      case Node::kMacro:
        define(node.name, Callable{&node});
        break;
      case Node::kFor:
        return run_loop(node);
      default:
        return node.kind == Node::kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kOn;
  }

  Flow run_loop(const Node& node) {
    const Node& target = node.children[0];
    std::shared_ptr<const List> list = evaluate(node.children[1]).sequence();
    if (const Node& condition = node.children[2]; !condition.is_absent()) {
      Items kept;
      std::ranges::copy_if(list->items, std::back_inserter(kept), [&](const Value& item) {
        return in_scope([&] {
          bind(target, item);
          return bool(evaluate(condition));
        });
      });
      list = Value(std::move(kept)).sequence();
    }
    if (list->items.empty()) return in_scope([&] { return run(node.children[4]); });

    Flow flow = Flow::kOn;
    for (int64_t i = 0; i < std::ssize(list->items) && flow != Flow::kBreak; ++i) {
      const size_t begin = out_.size();
      flow = in_scope([&] {
        define("loop", Loop{list, i});
        bind(target, list->items[i]);
        return run(node.children[3]);
      });
      if (out_.size() > begin && options_.marks_pass && options_.marks_pass(list->items[i])) {
        out_.add_tags(kInMarkedPass, begin, out_.size());
        out_.add_tags(kStartsMarkedPass, begin, begin + 1);
      }
    }
    return Flow::kOn;
  }

  Arguments arguments_of(const Node& call, size_t first) {
    Arguments arguments;
    for (const Node& part : std::span(call.children).subspan(first)) {
      if (part.kind == Node::kNamed) {
        arguments.named.emplace_back(part.name, evaluate(part.children[0]));
      } else if (part.kind == Node::kUnpacked) {
        // The names are views, so the mapping has to outlive the call.
        const Value& mapping = unpacked_.emplace_back(evaluate(part.children[0]));
        Budget::spend(mapping.entries().size());
        for (const auto& [name, value] : mapping.entries())
          arguments.named.emplace_back(name.text().bytes(), value);
      } else {
        arguments.positional.push_back(evaluate(part));
      }
    }
    return arguments;
  }

  // A macro sees its parameters and the template's top level.
  Value call_macro(const Node& macro, const Arguments& arguments) {
    const auto parameters = std::span(macro.children).first(macro.children.size() - 1);
    if (arguments.positional.size() + arguments.named.size() > parameters.size()) {
      refuse("the macro '{}' takes {} arguments", macro.name, parameters.size());
    }
    const size_t outer = std::exchange(frame_, locals_.size());
    Text text = in_scope([&] {
      for (size_t i = 0; i < parameters.size(); ++i) {
        const Node& parameter = parameters[i];
        Budget::spend(arguments.named.size());
        const Value& given = arguments(i, parameter.name);
        const bool is_given = i < arguments.positional.size() || !given.is<Undefined>();
        define(parameter.name, is_given ? given : evaluate(parameter.children[0]));
      }
      return capture(macro.children.back());
    });
    frame_ = outer;
    return text;
  }

  Value call(const Node& node) {
    if (node.kind != Node::kFunction) {
      const Value self = evaluate(node.children[0]);
      const Arguments arguments = arguments_of(node, 1);
      if (node.kind == Node::kTest) return passes_test(node.name, self, arguments);
      return (node.kind == Node::kFilter ? apply_filter : call_method)(node.name, self, arguments);
    }
    const Arguments arguments = arguments_of(node, 0);
    const Value callee = look_up(node.name);
    if (const auto* callable = callee.get<Callable>(); callable && callable->macro != nullptr) {
      return call_macro(*callable->macro, arguments);
    }
    if (node.name != "namespace") return call_function(node.name, arguments, options_.now);
    return Namespace{
        &namespaces_.emplace_back(call_function("dict", arguments, options_.now).entries())};
  }

  Value collect(const Node& node) {
    Items items = arguments_of(node, 0).positional;
    if (node.kind != Node::kDict) return {std::move(items), node.kind == Node::kTuple};
    Entries entries;
    for (size_t i = 0; i < items.size(); i += 2) assign(entries, items[i], items[i + 1]);
    return entries;
  }

  Value subscript(const Node& node) {
    const Value object = evaluate(node.children[0]);
    if (node.kind == Node::kSlice) {
      const Arguments bounds = arguments_of(node, 1);
      return slice_of(object, bounds(0), bounds(1), bounds(2));
    }
    const Value item = item_of(object, evaluate(node.children[1]));
    const auto* key = node.children[1].constant.get<Text>();
    return item.is<Undefined>() && key != nullptr ? Undefined{key->bytes()} : item;
  }

  // Leaves the right operand in `right`, for the next link of a chain of comparisons.
  Value binary(const Node& node, Value& right) {
    const Descent descent(depth_);
    Value left;
    if (node.kind != Node::kChain) {
      left = evaluate(node.children[0]);
    } else if (!binary(node.children[0], left)) {
      return false;
    }
    right = evaluate(node.children[1]);
    return apply(node.op, left, right);
  }

  Value evaluate(const Node& node) {
    Budget::spend(1);
    if (node.kind == Node::kBinary || node.kind == Node::kChain) {
      Value right;
      return binary(node, right);
    }
    const Descent descent(depth_);
    const std::vector<Node>& parts = node.children;
    switch (node.kind) {
      case Node::kConstant:
        return node.constant.borrow();
      case Node::kVariable:
        return look_up(node.name);
      case Node::kAttribute:
        return attribute_of(evaluate(parts[0]), node.name);
      case Node::kItem:
      case Node::kSlice:
        return subscript(node);
      case Node::kList:
      case Node::kTuple:
      case Node::kDict:
        return collect(node);
      case Node::kNot:
        return !evaluate(parts[0]);
      case Node::kAnd:
      case Node::kOr: {
        Value left = evaluate(parts[0]);
        return bool(left) == (node.kind == Node::kOr) ? std::move(left) : evaluate(parts[1]);
      }
      case Node::kChoice:
        return evaluate(parts[evaluate(parts[0]) ? 1 : 2]);
      case Node::kCapture:
        return in_scope([&] { return capture(parts[0]); });
      default:
        return call(node);
    }
  }

  const RenderOptions& options_;
  int& line_;
  int depth_ = 0;
  Text out_;
  Variables globals_;
  Variables locals_;
  size_t frame_ = 0;             // The first local that the running macro can see.
  std::optional<size_t> scope_;  // The first local of the innermost scope; none at the top level.
  std::deque<Entries> namespaces_;
  std::deque<Value> unpacked_;
};

}  // namespace

Template::Template(std::string_view source, std::string name, int first_line)
    : name_(std::move(name)) {
  if (source.size() > kMaxSourceBytes)
    refuse("{} is longer than {} bytes.", name_, kMaxSourceBytes);
  if (utf8::valid_size(source) < source.size()) refuse("{} is not UTF-8. Save it as UTF-8.", name_);
  int line = first_line;
  try {
    root_ = parse(source, line);
  } catch (const InputError& error) {
    refuse("{}, line {}: {}.", name_, line, error.what());
  }
}

Text Template::render(Variables variables, const RenderOptions& options) const {
  int line = 1;
  try {
    const Budget budget(options.limits);
    return Interpreter(std::move(variables), options, line).capture(root_);
  } catch (const InputError& error) {
    refuse("{} stops at its line {}: {}.", name_, line, error.what());
  }
}

}  // namespace weft::jinja
