#pragma once

#include <ctime>
#include <functional>

#include "text/jinja/syntax.h"

namespace weft::jinja {

using Variables = std::vector<std::pair<std::string_view, Value>>;

struct RenderOptions {
  Limits limits;
  // Chooses the loop items whose passes get kInMarkedPass and kStartsMarkedPass.
  std::function<bool(const Value& item)> marks_pass;
  std::tm now{};  // What strftime_now formats.
};

// The part of Jinja that chat templates use, as Transformers sets it up. Safe to share among
// threads. Errors give `name` and the line.
class Template {
 public:
  // `first_line` is the number that messages give the first line of `source`.
  Template(std::string_view source, std::string name, int first_line = 1);

  Text render(Variables variables, const RenderOptions& options = {}) const;

 private:
  std::string name_;
  Node root_;
};

}  // namespace weft::jinja
