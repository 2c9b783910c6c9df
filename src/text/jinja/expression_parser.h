#pragma once

#include <span>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace weft::jinja {

// Counts one level of recursion while it lives, and refuses past kMaxDepth.
class Descent {
 public:
  explicit Descent(int& depth);
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent() { --depth_; }

 private:
  int& depth_;
};

// Recursive descent with Jinja's precedence. The parser of statements builds on it.
class ExpressionParser {
 protected:
  ExpressionParser(std::vector<Token> tokens, int& line)
      : tokens_(std::move(tokens)), line_(line) {}

  const Token& peek(size_t ahead = 0) const;
  const Token& take();
  // A word is a name or a symbol.
  bool sees(std::string_view word, size_t ahead = 0) const;
  bool accept(std::string_view word);
  void expect(std::string_view word);
  const std::string& expect(Token::Kind kind, std::string_view description);

  template <class... Children>
  Node make(Node::Kind kind, std::string name, Children... children) const {
    Node node{.kind = kind, .line = line_, .name = std::move(name)};
    (adopt(node, std::move(children)), ...);
    return node;
  }
  static void adopt(Node& parent, Node child);
  Node constant(Value value) const;

  Node expression();
  Node expression_or_tuple();
  Node disjunction();  // An expression with no `if` at its top.
  Node filter(Node value);

  int depth_ = 0;

 private:
  using Operators = std::span<const std::pair<std::string_view, Operator>>;

  std::optional<Operator> accept_one_of(Operators operators);
  Node binary(Operator op, Node left, Node right) const;
  Node conjunction();
  Node negation();
  Node comparison();
  Node arithmetic(size_t level);
  Node unary();
  Node filters_and_tests(Node value);
  Node test(Node value);
  Node postfix(Node value);
  Node subscript(Node object);
  Node with_arguments(Node call);
  Node primary();
  Node number(const std::string& text) const;
  Node collection(Node node, std::string_view end);

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int& line_;
};

}  // namespace weft::jinja
