#pragma once

#include <string>
#include <vector>

#include "text/jinja/operators.h"

namespace weft::jinja {

// A template's tree. The comments give a node's children; an absent one is an undefined kConstant.
struct Node {
  enum Kind {
    kConstant,
    kVariable,
    kList,       // items...
    kTuple,      // items...
    kDict,       // key, value, key, value...
    kAttribute,  // object
    kItem,       // object, key
    kSlice,      // object, start, stop, step
    kFunction,   // arguments...
    kMethod,     // object, arguments...
    kFilter,     // value, arguments...
    kTest,       // value, arguments...
    kNamed,      // value: an argument with a name, or a parameter with its default
    kUnpacked,   // mapping: the arguments of `**mapping`
    kBinary,     // left, right
    kChain,      // comparison, right: the second half of `a < b < c`
    kNot,        // value
    kAnd,        // left, right
    kOr,         // left, right
    kChoice,     // condition, then, otherwise
    kCapture,    // body: its output, as a value

    kBlock,       // statements...
    kOutput,      // value
    kIf,          // condition, body, condition, body...
    kFor,         // target, values, condition, body, body when empty
    kSet,         // target, value
    kMacro,       // parameters..., body
    kGeneration,  // body
    kBreak,
    kContinue,
  };

  Kind kind = kConstant;
  int line = 0;
  int depth = 0;
  std::vector<Node> children;
  std::string name;
  Value constant;
  Operator op = Operator::kAdd;

  bool is_absent() const { return kind == kConstant && constant.is<Undefined>(); }
};

// `line` is kept up to date, for error messages.
Node parse(std::string_view source, int& line);

}  // namespace weft::jinja
