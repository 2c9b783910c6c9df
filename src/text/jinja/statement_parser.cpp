#include <algorithm>

#include "core/error.h"
#include "text/jinja/expression_parser.h"

namespace weft::jinja {
namespace {

class StatementParser : ExpressionParser {
 public:
  StatementParser(std::vector<Token> tokens, int& line)
      : ExpressionParser(std::move(tokens), line) {}

  // The statements before a tag that starts with one of `ends`, which is left as the next word.
  // With no `ends`, all that remain.
  Node block(std::initializer_list<std::string_view> ends) {
    const Descent descent(depth_);
    Node node = make(Node::kBlock, "");
    while (true) {
      const Token& token = take();
      if (token.kind == Token::kEnd) {
        if (ends.size() == 0) return node;
        refuse("{{% {} %}} is missing", *std::rbegin(ends));
      }
      if (token.kind == Token::kData) {
        adopt(node, make(Node::kOutput, "", constant(Text(token.text))));
        continue;
      }
      const bool is_output = token.kind == Token::kOpenOutput;
      if (!is_output && std::ranges::any_of(ends, [&](auto end) { return sees(end); })) return node;
      adopt(node, is_output ? make(Node::kOutput, "", expression_or_tuple()) : statement());
      close();
    }
  }

 private:
  void close() { expect(Token::kClose, "the end of the tag"); }

  // The rest of a tag, and then a block.
  Node body(std::initializer_list<std::string_view> ends) {
    accept(":");
    close();
    return block(ends);
  }

  // A body with variables of its own, and its end word. `break` can't leave it.
  Node inner_body(std::string_view end) {
    const Context outer = std::exchange(context_, {.in_scope = true});
    Node node = body({end});
    context_ = outer;
    take();
    return node;
  }

  // Parses one statement, up to the end of its last tag.
  Node statement() {
    const std::string& word = expect(Token::kName, "a statement");
    if (word == "if") return conditional();
    if (word == "for") return loop();
    if (word == "set") return assignment();
    if (word == "macro") return macro();
    if (word == "generation") return make(Node::kGeneration, "", inner_body("endgeneration"));
    if (word == "break" || word == "continue") {
      if (!context_.in_loop) refuse("'{}' stands outside a loop", word);
      return make(word == "break" ? Node::kBreak : Node::kContinue, "");
    }
    const bool is_stray = word.starts_with("end") || word.starts_with("el");
    refuse("{{% {} %}} is {}", word, is_stray ? "out of place" : "not implemented");
  }

  Node conditional() {
    Node node = make(Node::kIf, "");
    do {
      adopt(node, expression_or_tuple());
      adopt(node, body({"elif", "else", "endif"}));
    } while (accept("elif"));
    if (accept("else")) {
      adopt(node, constant(true));
      adopt(node, body({"endif"}));
    }
    take();
    return node;
  }

  // A name, `namespace.name`, or several to unpack into.
  Node target() {
    const Descent descent(depth_);
    Node tuple = make(Node::kTuple, "");
    do {
      Node part;
      if (accept("(")) {
        part = target();
        expect(")");
      } else {
        part = make(Node::kVariable, expect(Token::kName, "a name"));
        if (accept("."))
          part = make(Node::kAttribute, expect(Token::kName, "a name"), std::move(part));
      }
      if (tuple.children.empty() && !sees(",")) return part;
      adopt(tuple, std::move(part));
    } while (accept(","));
    return tuple;
  }

  Node loop() {
    Node node = make(Node::kFor, "", target());
    expect("in");
    adopt(node, disjunction());
    adopt(node, accept("if") ? expression() : Node());
    const Context outer = std::exchange(context_, {.in_loop = true, .in_scope = true});
    adopt(node, body({"else", "endfor"}));
    context_.in_loop = outer.in_loop;
    adopt(node, accept("else") ? body({"endfor"}) : make(Node::kBlock, ""));
    context_ = outer;
    take();
    return node;
  }

  Node assignment() {
    Node node = make(Node::kSet, "", target());
    adopt(node,
          accept("=") ? expression_or_tuple() : make(Node::kCapture, "", inner_body("endset")));
    return node;
  }

  Node macro() {
    if (context_.in_scope) refuse("a macro inside a loop or another macro is not implemented");
    Node node = make(Node::kMacro, expect(Token::kName, "a name"));
    expect("(");
    while (!sees(")")) {
      const std::string& name = expect(Token::kName, "a name");
      adopt(node, make(Node::kNamed, name, accept("=") ? expression() : Node()));
      if (!accept(",")) break;
    }
    expect(")");
    adopt(node, inner_body("endmacro"));
    return node;
  }

  struct Context {
    bool in_loop = false;
    bool in_scope = false;
  };
  Context context_;
};

}  // namespace

Node parse(std::string_view source, int& line) {
  return StatementParser(lex(source, line), line).block({});
}

}  // namespace weft::jinja
